import re

import pytest

from roundpen import SetupError
from roundpen.bench import Question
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
        ("numeric", "1,234.5", "0,05", ["1234.54"], ["1234.6"]),
        ("dabstep", "Not Applicable", None, ["not applicable."], ["not", "Not Applicable or 5"]),
        ("dabstep", "yes", None, ["Yes"], ["yes no", "yes, no"]),
        (
            "dabstep",
            "12.3456",
            None,
            ["12.35", "12.3", "€12.34561", "12.35 EUR"],
            ["12", "12.34", "-12.3456", "12.3456 or 9"],
        ),
        ("dabstep", "0.120132", None, ["0.1201", "0.12"], ["0", "0.1", "0.1203"]),
        ("dabstep", "138236", None, ["138,236", "138236.0", "138240"], ["138260"]),
        ("numeric", "1234", None, [r"\boxed{1,\!234}", r"1234\text{ cm}^2", "USD1,234", "Rs.1234"], []),
        ("numeric", "234", None, [], [r"\boxed{1,\!234}"]),
        ("dabstep", "9, 10, 384", None, ["[384; 10; 9]", "10,9,384"], ["9, 10", "9, 10, 384, 5", "384"]),
        ("dabstep", "E:13.57", None, ["e: 13.571"], ["D:13.57", "13.57"]),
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
        ("numeric", "1 to 5", None, "'1 to 5' is not a plain number"),
        ("choice", "2", None, "not a letter from A to Z"),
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


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1/2", "0.5"),
        ("It is 1 / 2.", "0.5"),
        ("1 1/2", "1.5"),
        ("1½", "1.5"),
        (r"$\boxed{-\frac{3}{4}}$", "-0.75"),
        ("12,4", "12.4"),
        ("0,125", "0.125"),
        ("1 234", "1234"),
        ("1\u202f234,5 €", "1234.5"),
        ("1.234,5", "1234.5"),
        ("1.234.567", "1234567"),
        ("1'234.5", "1234.5"),
        ("1,23,456", "123456"),
        (r"\$1{,}234", "1234"),
        ("\u20135", "-5"),
        ("x=-.5", "-0.5"),
        ("minus 5", "-5"),
        ("1.5 \u00d7 10³", "1500"),
        ("2e-3", "0.002"),
        ("$1.2 million", "1200000"),
        ("50k", "50000"),
        ("5km", "5"),
        ("12 m^2", "12"),
        ("12 m²", "12"),
        (r"90^\circ", "90"),
        ("In 2024 100 left", "100"),
        ("10-3=7", "7"),
        ("**72**", "72"),
        ("3 apples\n- 5", "5"),
        ("答案是5", "5"),
        ("7 by v1.2.3", "7"),
        *(
            (f"7, then {text}", None)
            for text in (
                "3:45",
                "2024-01-05",
                "3\u20135",
                "1.2.3",
                "2^10",
                "10²",
                "1/0",
                "1/2/3",
                "3 + 4",
                "1e9999",
            )
        ),
        *(
            (text, None)
            for text in ("sqrt(2)", r"2\sqrt{3}", "2π", "π/2", "5 ± 0.1", "0x10", "2**3", "x" + "9" * 9)
        ),
        pytest.param("9" * 100_000, None, id="endless"),
    ],
)
def test_a_number_is_read_whole_or_not_at_all(text, value):
    if value:
        assert matcher("numeric", value, None)(text) is True
    pieces = set(re.findall(r"[0-9]{1,9}", text)) - {value}
    assert {matcher("numeric", piece, None)(text) for piece in pieces} <= {False if value else None}


CITIES = ["Rome", "Paris", "A city in Spain", "Both A and B"]


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *((text, "B") for text in ("B", "b", "(B)", "**B.**", "B) Paris", "paris", r"$\boxed{\text{B}}$")),
        ("A look at the map settles it. I choose B", "B"),
        ("A is in Italy, and C is in Spain.\n\n**Answer:** B", "B"),
        ("The answer is B because A is in Italy.", "B"),
        ("The answer is (B). A and C are elsewhere.", "B"),
        ("The answer is B, not A.", "B"),
        ("The answer is Paris.", "B"),
        ('{"answer": "B"}', "B"),
        ("Neither A nor C.\nB", "B"),
        ("The answer is A. No, wait.\nAnswer: B", "B"),
        ("D) Both A and B", "D"),
        ("A city in Spain", "C"),
        ("A is right.", "A"),
        ("The answer is A because of vitamin B.", "A"),
        ("(b) Paris", "B"),
        ("If the answer is A, it is in Italy. If the answer is C, in Spain.\n**Answer: B**\n", "B"),
        ("Answer: D (Both A and B)", "D"),
        *(
            (text, None)
            for text in (
                "A B C D",
                "ABCD",
                "A or B",
                "Answer: A, B, C, D",
                "Answer: A/B",
                "A\nB\nC\nD",
                "E",
                "Not B",
            )
        ),
        ("Answer: A. Or B.", None),
        ("Answer: A. B. C. D.", None),
        ("Answer: A\nAnswer: B\nAnswer: C\nAnswer: D", None),
        ("Answer:\nA\nB\nC\nD", None),
        ("The answer is:\nA) Rome\nB) Paris\nC) A city in Spain\nD) Both A and B", None),
        ("Rome or Paris", None),
    ],
)
def test_an_answer_picks_one_choice_or_none(answer, letter):
    results = {each: matcher("choice", each, None, CITIES)(answer) for each in "ABCD"}
    assert results == {each: letter and each == letter for each in "ABCD"}


@pytest.mark.parametrize(
    ("scorer", "expected", "answer", "cause"),
    [
        ("exact", "Paris", "It is paris.", "wrong_form"),
        ("exact", "Paris", "Rome", "wrong_value"),
        ("exact", "5", "5.0", "wrong_form"),
        ("exact", "5", "-5", "wrong_value"),
        ("numeric", "7", "seven", "wrong_form"),
        ("numeric", "7", "8", "wrong_value"),
        ("dabench", "@a[1]", "1", "wrong_form"),
        ("dabench", "@a[1]", "@a[2]", "wrong_value"),
        ("dabstep", "NL", "NL or BE", "wrong_form"),
        ("dabstep", "NL", "BE", "wrong_value"),
        ("choice", "A", " ", "no_answer"),
    ],
)
async def test_a_miss_says_whether_its_form_or_its_value_is_wrong(tmp_path, scorer, expected, answer, cause):
    grade = await Question("q", "?", expected, scorer=scorer).grade(answer, tmp_path)
    assert (grade.reward, grade.cause) == (0, cause)


@pytest.mark.parametrize("scorer", ["exact", "numeric", lambda answer, expected: answer == expected])
async def test_any_accepted_answer_passes(tmp_path, scorer):
    question = Question("q", "?", 2, alternatives=[-2], scorer=scorer)
    assert [(await question.grade(each, tmp_path)).reward for each in ("2", "-2", "4")] == [1, 1, 0]
