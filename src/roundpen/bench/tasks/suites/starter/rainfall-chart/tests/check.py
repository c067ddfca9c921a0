from xml.etree import ElementTree

TOTALS = {
    "2024-01": 36.2,
    "2024-02": 73.5,
    "2024-03": 37.2,
    "2024-04": 23.9,
    "2024-05": 48.0,
    "2024-06": 89.8,
}

chart = ElementTree.parse("/app/rain.svg")
shapes = {rect.get("id"): rect for rect in chart.iterfind(".//{*}rect")}
lefts, tops, heights = ([float(shapes[month].get(name)) for month in TOTALS] for name in ("x", "y", "height"))
assert lefts == sorted(set(lefts)), "the bars are out of order"
slack = max(heights) / 100
for month, top, height in zip(TOTALS, tops, heights, strict=True):
    assert abs(height - max(heights) * TOTALS[month] / max(TOTALS.values())) < slack, (
        f"{month} is out of scale"
    )
    assert abs(top + height - tops[0] - heights[0]) < slack, f"{month} is off the baseline"
    assert any(month in "".join(text.itertext()) for text in chart.iterfind(".//{*}text")), (
        f"{month} has no label"
    )
