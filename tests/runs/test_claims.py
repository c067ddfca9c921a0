"""The rules of the search for sources, with no session."""

import pytest

from roundpen.core.text import clip
from roundpen.runs.claims import PIECE, find_claims
from roundpen.runs.evidence import Place, Shown, Typed
from roundpen.testing import call


def entries_of(*steps):
    """A text is the result of the call before it, and its place in the list is its turn."""
    return [
        Shown("a", "output", step, Place(1, turn, "python", "id"))
        if isinstance(step, str)
        else Typed("a", step)
        for turn, step in enumerate(steps)
    ]


def cell(code):
    return call("python", code=code)


def turns(answer, *steps):
    return [claim.source and claim.source.turn for claim in find_claims(answer, {}, entries_of(*steps))]


@pytest.mark.parametrize(
    ("code", "output", "answer"),
    [
        ("print(42)", "42", "42"),
        ("x = -7", "-7", "-7"),
        ("print('mean:\\n97.3')", "mean:\n97.3", "97.3"),
        ("print(1_234_567)", "1234567", "1.23 million"),
        ("print(120,450)", "120 450", "450"),
        ("print(round(97.345, 1))", "97.3", "97.3"),
        ("print(0.973 * 100)", "97.30000000000001", "97.3%"),
        ("print(f'{0.42:.0%}')", "42%", "42%"),
        ("print(f'{97.3:.3f}')", "97.300", "97.3"),
        ("float(np.float32(97.3))", "97.30000305175781", "97.3"),
        ("print(dict(total=1200))", "{'total': 1200}", "1,200"),
        ("print(f'Total: {1200:,}')", "Total: 1,200", "1,200"),
        ("json.dumps({'a':42})", '{"a": 42}', "42"),
        ("pd.DataFrame({'v': [250, 300]})", "0 250\n1 300", "300"),
        ("a = b.head(250)", 'File "<cell>", line 1\n    a = b.head(250)\nNameError', "250 and 1"),
    ],
)
def test_an_echo_is_no_source(code, output, answer):
    assert set(turns(answer, cell(code), output)) == {None}


@pytest.mark.parametrize(
    "code",
    [
        "df.head(4)",
        "round(df.x.mean(), 4)",
        "plt.subplots(figsize=(8, 4))",
        "df[df.x > 4]",
        "names[:4]",
        "share = count / 4",
        "print(f'{name:>4}')",
        "# 4. Count the regions",
    ],
)
def test_a_round_parameter_does_not_hide_a_computed_number(code):
    assert turns("4 regions", cell(code), cell("df.region.nunique()"), "4") == [2]


def test_a_figure_that_was_computed_and_then_typed_keeps_its_source():
    assert turns("41.5", "41.4987", cell("print(41.5)"), "41.5") == [0]


def test_a_figure_in_a_report_gets_a_source_once_it_is_computed_but_not_by_being_read():
    report = call("write_file", path="out/report.md", content="It has 144 rows.")
    assert turns("144", report, cell("len(df)"), "144") == [2]
    assert turns("144", report, cell("open('out/report.md').read()"), "'It has 144 rows.'") == [None]


def test_the_latest_result_is_preferred():
    assert turns("41.5", "41.52", "41.47", "12") == [1]


def test_notes_and_numbers_that_a_cut_has_split_are_no_source():
    cut = clip("it 97.351" + " " * 4567 + "81234.5 is", 14)
    assert turns("97.3, 34.5, 4,572, 120", f"{cut}\n[Timed out: the timeout was 120 s.]") == [None] * 4


def test_the_name_of_a_saved_chart_is_no_source():
    assert turns("1", "[Figures saved: figures/figure-1.png]") == [None]


def test_a_match_on_few_digits_is_weak():
    claims = find_claims(
        "41, 41.2, 0.041, 4,800, 1,200, about 50, 77", {}, entries_of("41.2 .041 4812 1200 47")
    )
    assert [claim.text for claim in claims if claim.is_weak] == ["41", "0.041", "4,800", "50"]
    assert [claim.text for claim in claims if not claim.source] == ["77"]


@pytest.mark.parametrize("filler", ["x\n", "xx"])
def test_a_number_is_found_where_two_pieces_of_a_long_result_meet(filler):
    (claim,) = find_claims(
        "1234.567", {}, entries_of(filler * (PIECE // 2 - 2) + " 1234.567 " + filler * 999)
    )
    assert "1234.567" in claim.source.line
    assert len(claim.source.line) <= 400


@pytest.mark.parametrize(
    ("typed", "name", "content", "figures"),
    [
        (call("write_file", path="a.txt", content="97.3"), "a.txt", "97.3", ["97.3"]),
        (call("shell", command="cat >r.md <<E\nIt is 97.3%.\nE"), "r.md", "It is 97.3%.\n", ["97.3%"]),
        (cell("t = f'Mean {m}\\nIt grew by 97.3%'"), "r.md", "Mean 41.5\nIt grew by 97.3%", ["97.3%"]),
        (cell("w('t.csv', 'id,a,b\\n7,120,450')"), "t.csv", "id,a,b\n7,120,450", ["120", "450"]),
        (
            cell("h = '<p style=\"top:12px\">It is 97.3</p>'"),
            "r.html",
            '<p style="top:12px">It is 97.3</p>',
            ["97.3"],
        ),
        (cell("df[[1, 2, 3]].to_csv('t.csv')"), "t.csv", "x,y,z\n1,2,3\n4,5,6", []),
    ],
)
def test_only_the_typed_figures_of_a_file_are_claims(typed, name, content, figures):
    claims = find_claims("", {name: content.encode()}, entries_of(typed))
    assert [(claim.text, claim.file) for claim in claims] == [(figure, name) for figure in figures]
