import pytest

from roundpen.guest.tree import expand
from roundpen.testing.conformance.support import make_tree


def expanded(pattern, base):
    return [path.removeprefix(f"{base}/") for path in expand(pattern, str(base))]


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("**/*.csv", ["a/b/y.csv", "a/x.csv", "top.csv"]),
        ("a/**/*.csv", ["a/b/y.csv", "a/x.csv"]),
        ("a/**", ["a"]),
        ("**/b/**/*.csv", ["a/b/y.csv"]),
        ("*/**//y.csv", ["a/b/y.csv"]),
    ],
)
def test_two_stars_stand_for_any_folders_but_hidden_ones(tmp_path, pattern, found):
    base = make_tree(tmp_path / "[1]", dict.fromkeys(["top.csv", "a/x.csv", "a/b/y.csv", ".c/z.csv"], b""))
    assert expanded(pattern, base) == found


def test_two_stars_find_each_file_once_however_links_go_in_circles(tmp_path):
    make_tree(tmp_path, dict.fromkeys(["data/sub/x.csv", "elsewhere/y.csv", "unrelated.csv"], b""))
    links = {"data/alias": "sub", "data/up": "..", "data/more": "../elsewhere", "elsewhere/back": "../data"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    assert expanded("data/**/*.csv", tmp_path) == ["data/more/y.csv", "data/sub/x.csv"]
