import pytest

from roundpen.runs.claims import find_claims
from roundpen.runs.evidence import Shown
from roundpen.runs.figures import figures_in
from roundpen.runs.numbers import literals_in


def is_shown(answer, output):
    return [bool(claim.source) for claim in find_claims(answer, {}, [Shown("analyst", "output", output)])]


@pytest.mark.parametrize(
    ("text", "figures"),
    [
        ("It is 41.5%, or $1.2 million, in all 1,234.", ["41.5%", "$1.2 million", "1,234"]),
        ("**97.3**, _4.5_, `6.5`, 12kg, 5 m and 3.5x", ["97.3", "4.5", "6.5", "12", "5", "3.5"]),
        ("42.", ["42"]),
        ("From 10-20% to -3.5 (\u22124.5), or -$6", ["10", "20%", "-3.5", "\u22124.5", "-$6"]),
        ("@mean[1.5] @low[-2.25]", ["1.5", "-2.25"]),
        ('{"counts":[120,450],"note":"1,234"}', ["120", "450", "1,234"]),
        ("USD1,234 and 12,34,567 and 1 234 567", ["USD1,234", "12,34,567", "1 234 567"]),
        ("2013 rows, a total of $2013, n = 1999", ["2013", "$2013", "1999"]),
        ("Sales per day 350, and in March 1,234", ["350", "1,234"]),
        ("| ID | Year | Count | Sales per year |\n|-|-|-|-|\n| 7 | 1850 | 2013 | 350 |", ["2013", "350"]),
        ('```python\nx = 1.5\n```\n```json\n{"x": 2.5}\n```', ["2.5"]),
    ],
)
def test_figures_are_found_as_written(text, figures):
    found = figures_in(text)
    assert [each.text for each in found] == [text[each.start : each.end] for each in found] == figures


@pytest.mark.parametrize(
    "text",
    [
        "On 2024-03-15, 15/03/2024, 15.03.2024, March 15, 2024, 15 March and 2024-03, at 09:30 or 5 pm",
        "In 2023, 2019-2021, 2023/24, the 1990s and since 1850",
        "1. First\n2) Second\n- **3.** Third\n## 4.1 Fourth\n(5) fifth[^1]",
        "Q1, H2, COVID-19, gpt-4, v1.2.3, 1.2.3, float64, col_2, R^2, the 95th percentile, a 7-day mean",
        "Step 3, Figure 2, Store 12, order 10234, #55, ID: 8841, 00123, 555-123-4567, the top 5",
        "out/2.csv, [it](charts/3), https://example.com/4/5, 10.0.0.1, 3fa9c2",
        "123e4567-e89b-12d3-a456-426614174000",
        "A 95% confidence interval, with p < 0.05",
    ],
)
def test_dates_years_list_numbers_names_and_identifiers_are_no_figures(text):
    assert figures_in(text) == []


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ("41.5", "mean 41.4987"),
        ("2.68", "2.675"),
        ("100.0, 0.0 and 40.0", "99.96 -0.001 4e1"),
        ("$1,200.00", "1200.0"),
        ("1,235,000", "1234567.89"),
        ("1,234,568", "1.234568e+06"),
        ("41.5%", "np.float64(0.41523)"),
        ("41.5 percent", "41.52"),
        ("41.5 per cent, 2.5 percentage points or 25 basis points", "0.415 0.025 0.0025"),
        ("▼ 3.25%", "-0.0325"),
        ("It tumbled 3.25%.", "-0.0325"),
        ("a 1.23-million-dollar firm", "1234567"),
        ("0.415", "41.5%"),
        ("1.23 million", "1,234,567"),
        ("$1.2bn", "1.21B"),
        ("1.2 to 1.5 million", "1210000 1490000"),
        ("1.234,56 €", "1234.56"),
        ("41,5 %", "0.415"),
        ("41.5", "a;41,5;b"),
        ("It fell by 3.25%.", "-0.0325"),
        ("(1,234)", "-1234"),
        ("3.2 \xd7 10⁻⁵ or 3.2e-5 or 3.2 \\times 10^{-5}", "0.0000321"),
        ("over 41% and nearly 53%", "41.8 52.3"),
        ("| Share (%) | Sales ($M) |\n|-|-|\n| 41.5 | 1.23 |", "0.415 1234567"),
        ("120 and 450", "North,120,450"),
        ("234.5", "group,mean\n1,234.5"),
        ("2.5", "1.5,2.5,3fa9"),
    ],
)
def test_a_figure_is_the_same_in_any_form(answer, output):
    assert set(is_shown(answer, output)) == {True}


@pytest.mark.parametrize(
    ("answer", "output"),
    [
        ("50", "1500 50.6 150"),
        ("500", "1,500"),
        ("41.5", "41.56 41.44"),
        ("41.52", "41.5"),
        ("41.5", "0.415"),
        ("150", "147"),
        ("12.3 million", "1234567"),
        ("r = 0.452", "-0.452"),
        ("It increased by 3.25%.", "-0.0325"),
        ("-0.452", "0.452"),
        ("15, 30 and 64", "2024-03-15 09:30 float64"),
        ("1e999 and " + "9" * 400, "1 2 3"),
    ],
)
def test_another_number_does_not_show_a_figure(answer, output):
    assert set(is_shown(answer, output)) == {False}


def test_a_literal_in_code_stands_for_the_values_that_round_to_it():
    (literal,) = literals_in("limit = x2 - 41.5")
    assert [literal.matches(value) for value in (41.46, -41.5, 41.6)] == [True, True, False]
