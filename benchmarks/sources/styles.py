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
        ("> **Result** \u2192 {} (sheet 2, cell B14)", grouped),
        ("* mean={}\n* source: sales_2024_q1.xlsx", plain),
        ("On 3rd June it stood at £{}; by 12/06/2023 little had changed.", grouped),
        ("This is a {} business.", scaled("-thousand-dollar", "-million-dollar", "-billion-dollar")),
        ("Il valore medio è {}.", with_marks(".", ",")),
        ("\\(\\mu \\approx {}\\)", scientific("{mantissa} \\times 10^{{{power}}}")),
        ("1) Load the file\n2) Take the mean, which gives {}", plain),
        ("Metric | Value\n--- | ---\nMean | {}", grouped),
        ("mean: {}\nunit: EUR\nperiod: 2022-Q4", plain),
        ("It averages {} °C at station 7.", plain),
        ("The figure is ~{}!", scaled(" Thousand", " Million", " Billion")),
        ("Value: {}", scientific("{mantissa}E{power:+03}")),
    ],
    "count": [
        ("There are {} rows in data_v2.csv.", whole(",")),
        ("Step 2 left {} records.", whole("d")),
        ("n = {}", whole("d")),
        ("Of the rows, {} remain after the 2nd pass.", whole(",")),
        ("We found {} matches between 2018 and 2021.", whole("d")),
        ("Es sind {} Zeilen.", whole(",", ".")),
        ("Count\t{}", whole(",", " ")),
        ("The table (v3, Jan 2024) has {} lines.", whole(",")),
        ("- **{}** customers", whole(",")),
        ("The largest group has N={}.", whole("d")),
        ("Il y a {} lignes.", whole(",", "\xa0")),
    ],
    "share": [
        ("{}% of them are in the top 10.", percent()),
        ("The share is {} percent.", percent()),
        ("The proportion is {}.", plain),
        ("| Year | Share (%) |\n|-|-|\n| 2019 | {} |", percent()),
        ("El {} % de los casos.", percent(with_marks(".", ","))),
        ("It makes up {} per cent of the COVID-19 sample.", percent()),
        ("$\\boxed{{{}\\%}}$", percent()),
        ('{{"share_pct": {}}}', percent()),
        ("Its share ({}%) was the same in FY21.", percent()),
        ("| Segment | % of rows |\n|:-|-:|\n| B2B | {} |", percent()),
        ("The rate is {} pct.", percent()),
        ("Der Anteil liegt bei {} Prozent.", percent(with_marks(".", ","))),
    ],
    "change": [
        ("It {} from H1 to H2.", in_words(percent(), "fell by {}%", "rose by {}%")),
        ("Change since 2020: {}%", signed(percent(), "\u2212", "+")),
        ("Result: {}", in_words(plain, "({})", "{}")),
        ("We saw {} year on year.", in_words(percent(), "a {}% drop", "a {}% gain")),
        ("The second half is {} the first.", in_words(percent(), "{}% below", "{}% above")),
        ("Trend: {}", in_words(percent(), "▼ {}%", "▲ {}%")),
        ("The mean {} against H1.", in_words(percent(), "is down {}%", "is up {}%")),
        ("| Period | Change |\n|-|-|\n| H2 | {} |", in_words(percent(), "({}%)", "{}%")),
        ("It {} over the period.", in_words(percent(), "tumbled {}%", "climbed {}%")),
        ("Δ = {}", signed(plain, "-", "+")),
    ],
    "correlation": [
        ("Pearson's r = {} (p < 0.05).", plain),
        ("There is a {}.", in_words(plain, "negative correlation of {}", "positive correlation of {}")),
        ("(a) The coefficient is {}; (b) see Fig. 4.", signed(plain, "\u2013")),
        ("@correlation_coefficient[{}], @relationship[linear]", plain),
        ("The two move together, with \u03c1={} at the 5% level.", plain),
        ("It is {}.", in_words(plain, "minus {}", "{}")),
    ],
}

HELD_OUT = {
    "amount": [
        ("### Summary\n\n**Average:** {} (data of 31 December 2022)", grouped),
        ("Across the 2020/21 season it was US${}, excluding VAT.", grouped),
        ("I get {}; the code is in analysis_03.py.", plain),
        ("Spending reached ₹{} in week 14.", grouped),
        ("That amounts to {} dollars.", scaled(" thousand", "m", " bn")),
        ("A média é de R$ {}.", with_marks(".", ",")),
        ("| # | Statistic | Result |\n|--:|---|--:|\n| 3 | mean | **{}** |", grouped),
        ("Answer: [{}]", plain),
        ('It is "{}", to be exact.', plain),
        ("A request takes {}ms on node eu-west-1.", plain),
        ("Medelvärdet är {} kr.", with_marks(" ", ",")),
        ("mean ≈ {}", scientific("{mantissa}*10^{power}")),
    ],
    "count": [
        ("After cleaning, {} entries are left (see Appendix 2).", whole(",")),
        ("@row_count[{}]", whole("d")),
        ("The biggest category has {} members.", whole(",")),
        ("Hay {} filas.", whole(",", ".")),
    ],
    "share": [
        ("They account for **{}%** of all orders since Sept. 2021.", percent()),
        ("The fraction is {} (Q4 only).", plain),
        ("Percentage of rows: {}", percent()),
        ("占比为{}%。", percent()),
    ],
    "change": [
        ("It {} between the halves.", in_words(percent(), "weakened by {} %", "strengthened by {} %")),
        ("That is {} on the first half.", in_words(percent(), "a decrease of {}%", "an increase of {}%")),
        ("Der Wert {}.", in_words(percent(with_marks(".", ",")), "sank um {} %", "stieg um {} %")),
        ('{{"relative_change": {}}}', plain),
    ],
    "correlation": [
        ("Correlation: {} (Pearson, 2023 data)", signed(plain, "\u2212")),
        ("They are {}.", in_words(plain, "inversely related, at {}", "related, at {}")),
    ],
}
