"""Ways to state one result in an answer. A style is a sentence and a way to write its `{}`.

Any other digits in a sentence are dates, names and the like, which must not be marked. The rules of
`runs/figures.py` were adjusted on `TUNING` only. A style that a rule is changed for has to move there.
"""

from decimal import Decimal


def plain(value, digits):
    return format(Decimal(f"{value:.{digits - 1}e}"), "f")


def grouped(value, digits):
    return format(Decimal(plain(value, digits)), ",f")


def with_marks(thousands, point):
    return lambda value, digits: grouped(value, digits).translate({ord(","): thousands, ord("."): point})


def scaled(*words):
    def write(value, digits):
        power = min(len(str(int(value))) - 1, 9) // 3
        return plain(value / 1000**power, digits) + ("", *words)[power]

    return write


def percent(write=plain):
    return lambda value, digits: write(100 * value, digits)


def signed(write, minus="-", plus=""):
    return lambda value, digits: (minus if value < 0 else plus) + write(abs(value), digits)


def in_words(write, down, up):
    return lambda value, digits: (down if value < 0 else up).format(write(abs(value), digits))


def scientific(form):
    def write(value, digits):
        mantissa, _, power = f"{value:.{digits - 1}e}".partition("e")
        raised = str(int(power)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
        return form.format(mantissa=mantissa, power=int(power), raised=raised)

    return write


def whole(form, thousands=","):
    return lambda value, digits: format(round(value), form).replace(",", thousands)


#: For each kind of result, its styles.
TUNING = {
    "amount": [
        ("The mean is {}.", plain),
        ("1. In 2023 the average was **{}**.\n2. See chart_2.png.", grouped),
        ("Revenue for Q3 came to ${}, as of March 5, 2024.", grouped),
        ("The total is about {}.", scaled(" thousand", " million", " billion")),
        ("Sales: €{} (2021-06-30)", scaled("k", "M", "bn")),
        ("@mean_value[{}]", plain),
        ('{{"mean":{},"year":2020}}', plain),
        ("| Rank | Group | Mean |\n|---|---|--:|\n| 1 | A1 | {} |", grouped),
        ("Der Mittelwert beträgt {} Euro.", with_marks(".", ",")),
        ("The estimate is {}.", scientific("{mantissa}e{power}")),
        ("{}", plain),
    ],
    "count": [
        ("There are {} rows in data_v2.csv.", whole(",")),
        ("Step 2 left {} records.", whole("d")),
        ("n = {}", whole("d")),
    ],
    "share": [
        ("{}% of them are in the top 10.", percent()),
        ("The share is {} percent.", percent()),
        ("The proportion is {}.", plain),
        ("| Year | Share (%) |\n|-|-|\n| 2019 | {} |", percent()),
    ],
    "change": [
        ("It {} from H1 to H2.", in_words(percent(), "fell by {}%", "rose by {}%")),
        ("Change since 2020: {}%", signed(percent(), "\u2212", "+")),
        ("Result: {}", in_words(plain, "({})", "{}")),
    ],
    "correlation": [
        ("Pearson's r = {} (p < 0.05).", plain),
        ("There is a {}.", in_words(plain, "negative correlation of {}", "positive correlation of {}")),
    ],
}

HELD_OUT = {
    "amount": [
        ("## 2. Findings\n\n- Typical value: _{}_\n- Checked on 14 Feb 2025 at 09:30", plain),
        ("La moyenne est de {} €.", with_marks("\u202f", ",")),
        ("Der Betrag ist CHF {}.", with_marks("'", ".")),
        ("We get $\\bar{{x}} = {}$ for FY2022.", plain),
        ("It comes to {} in all.", scientific("{mantissa} \xd7 10{raised}")),
        ("That is roughly USD {} a year (see Table 3).", scaled("K", " mn", "B")),
        ("Each weighs {}kg on average.", plain),
        ('```json\n{{\n  "answer": {},\n  "version": "1.2.0"\n}}\n```', plain),
        ("<answer>{}</answer>", plain),
        ("平均值为{}。", plain),
        ("The value\u2014{}\u2014held through the 1990s.", grouped),
        ("Final Answer: `{}`", plain),
    ],
    "count": [
        ("Of the rows, {} remain after the 2nd pass.", whole(",")),
        ("We found {} matches between 2018 and 2021.", whole("d")),
        ("Es sind {} Zeilen.", whole(",", ".")),
        ("Count\t{}", whole(",", " ")),
    ],
    "share": [
        ("El {} % de los casos.", percent(with_marks(".", ","))),
        ("It makes up {} per cent of the COVID-19 sample.", percent()),
        ("$\\boxed{{{}\\%}}$", percent()),
        ('{{"share_pct": {}}}', percent()),
    ],
    "change": [
        ("We saw {} year on year.", in_words(percent(), "a {}% drop", "a {}% gain")),
        ("The second half is {} the first.", in_words(percent(), "{}% below", "{}% above")),
        ("Trend: {}", in_words(percent(), "▼ {}%", "▲ {}%")),
    ],
    "correlation": [
        ("(a) The coefficient is {}; (b) see Fig. 4.", signed(plain, "\u2013")),
        ("@correlation_coefficient[{}], @relationship[linear]", plain),
    ],
}
