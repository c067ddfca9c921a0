import pytest

from roundpen import SetupError
from roundpen.bench.scoring.scorers import matcher


@pytest.mark.parametrize(
    ("scorer", "expected", "tolerance", "right", "wrong"),
    [
        ("exact", "São Paulo", None, [" São  Paulo\n", "Sa\u0303o Paulo"], ["são paulo", "It is São Paulo"]),
        (
            "numeric",
            "1234.5",
            None,
            ["In Q3 of 2024: $1,234.50.", "1.2345e3"],
            ["1234.5 or 7", "-1234.5", "no"],
        ),
        ("numeric", "-5", None, ["\N{MINUS SIGN}5", "down -$5", "(-5.0)"], ["3-5", "5"]),
        ("numeric", "3", None, ["1,2,3", "3 in Q4", "3%"], ["0.3", "1,003", ".3"]),
        ("numeric", "0.3", "0.1", ["0.4", "0.2"], ["0.41"]),
        ("numeric", "-200", "1%", ["-198", "-202"], ["-197.9"]),
        ("regex", r"(?i)\bnorth\b", None, ["The North."], ["northern"]),
        (
            "dabench",
            "@a[1.50] @b[yes]",
            None,
            ["@b[yes], @a[1.5]", "@a[9] no, @a[1.5000001] @b[yes]"],
            ["@a[1.5]", "@a[1.5] @b[yes] @a[9]", "@a[1.51] @b[yes]", "@a[1.5] @b[Yes]", "@a[nan] @b[yes]"],
        ),
    ],
)
def test_a_scorer_tells_right_answers_from_wrong_ones(scorer, expected, tolerance, right, wrong):
    matches = matcher(scorer, expected, tolerance)
    assert [answer for answer in right + wrong if matches(answer)] == right


@pytest.mark.parametrize(
    ("scorer", "expected", "tolerance", "cause"),
    [
        ("numeric", "1,5", None, "'1,5' is not a plain number"),
        ("numeric", "nan", None, "not a plain number"),
        ("numeric", "1", "-1", "below 0"),
        ("exact", "1", "0.1", "takes no tolerance"),
        ("regex", "(", None, "not a regular expression"),
        ("dabench", "34.65", None, "has no @name"),
        ("fuzzy", "x", None, "no scorer 'fuzzy'"),
        ("exact", " ", None, "missing or empty"),
    ],
)
def test_an_expected_answer_that_cannot_be_scored_is_refused(scorer, expected, tolerance, cause):
    with pytest.raises(SetupError, match=cause):
        matcher(scorer, expected, tolerance)
