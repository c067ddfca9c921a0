"""The model behind the manual's examples. Its replies are written here, and the code in them really runs."""

import json

from tests.support.model_server import Say, call, usage

GROWTH = """\
import pandas as pd
sales = pd.read_csv("sales.csv").pivot(index="month", columns="region", values="revenue")
print((sales.iloc[-1] / sales.iloc[0] - 1).round(2).to_dict())"""
CHART = 'sales.plot(title="Revenue by region").figure.savefig("growth.png")'
TOTALS = """\
sales.sum().rename("revenue").to_csv("totals.csv")
print(sales.sum().to_dict())"""
LOAD = 'import pandas as pd\nsales = pd.read_csv("sales.csv")'
REVIEWS = """\
task = "Is revenue in `rows` rising?"
jobs = [{"task": task, "variables": {"rows": rows}} for _, rows in sales.groupby("region")]
print([each.output for each in tools.map(tools.reviewer, jobs)])"""
FASTEST = "South grew fastest: 68% from January to June."


def finish(answer, *paths):
    return call("finish", answer=answer, paths=paths)


#: For each task in the manual, the model's reply in each turn.
SCRIPTS = {
    "Which region grew fastest?": [call("python", code=GROWTH), finish(FASTEST)],
    "Which region grew fastest? Chart it.": [
        call("python", code=f"{GROWTH}\n{CHART}"),
        finish(FASTEST, "growth.png"),
    ],
    "Columns that are gone": [
        call("python", code=f"{GROWTH}\n{CHART}".replace('"revenue"', '"turnover"')),
        finish(FASTEST, "growth.png"),
    ],
    "Which earned most? Save the totals.": [
        call("python", code=TOTALS),
        finish("North earned most: 261,000.", "totals.csv"),
    ],
    "What did each region earn?": [
        call("python", code=f"{LOAD}\nprint(sales.groupby('region').revenue.sum().to_dict())"),
        "North earned 261,000, which is 41.5% of the total.",
    ],
    "Name the region that grew fastest.": [
        call("python", code=GROWTH),
        call("submit", region="South", growth=0.68),
    ],
    "Give the region that grew fastest.": [
        call("python", code=GROWTH),
        call("finish", output={"region": "South", "growth": 0.68}),
    ],
    "Keep only the South.": [
        call("python", code="sales = sales[sales.region == 'South']"),
        "Six rows are left.",
    ],
    "Total the revenue by region.": [
        call("python", code="totals = sales.groupby('region')[['revenue']].sum()"),
        call("finish", variable="totals"),
    ],
    "Have the growth by region charted.": [
        call("python", code=GROWTH),
        call("plotter", task="Chart `sales`."),
        finish(FASTEST, "plotter-1/growth.png"),
    ],
    "Chart `sales`.": [call("python", code=CHART), finish("Drawn.", "growth.png")],
    "What does a saddle cost?": [call("price", product="saddle"), "A saddle costs 450 euros."],
    "Total the revenue in francs.": [
        call(
            "python", code=f"{LOAD}\nprint(round(sales.revenue.sum() * tools.exchange_rate(currency='CHF')))"
        ),
        "The revenue is 647,660 francs.",
    ],
    "Have each region's trend reviewed.": [
        call("python", code=f"{LOAD}\n{REVIEWS}"),
        "All three regions were reviewed.",
    ],
    "Is revenue in `rows` rising?": [
        call("python", code="rising = bool(rows.revenue.iloc[-1] > rows.revenue.iloc[0])"),
        call("finish", variable="rising"),
    ],
    "Name a prime.": ["7"],
    "Rate this title from 1 to 5, as JSON with a score: Sales": ['I would say {"score": 2}.'],
    "What is 6 times 7?": ["It is 42."],
    "What is 6 times 8?": ["It is 48."],
    "7 stones are left. Reply 'take N', with N from 1 to 3.": ["take 3"],
    "4 stones are left. Reply 'take N', with N from 1 to 3.": ["take 3"],
    "1 stones are left. Reply 'take N', with N from 1 to 3.": ["take 1"],
}


def reply_to(request):
    """Play the script of the conversation's last task. A task with no script is answered with "Done."."""
    script, turn = ["Done."], 0
    for message in request["messages"]:
        if (
            message["role"] == "user"
            and isinstance(message["content"], str)
            and message["content"] in SCRIPTS
        ):
            script, turn = SCRIPTS[message["content"]], 0
        elif message["role"] == "user" and "Columns that are gone" in str(message["content"]):  # a repair
            script, turn = SCRIPTS["Columns that are gone"], 0
        turn += message["role"] == "assistant"
    line = script[min(turn, len(script) - 1)]
    texts = [each["content"] for each in request["messages"] if isinstance(each["content"], str)]
    billed = usage(len(json.dumps([texts, request.get("tools")])) // 4, len(str(line)) // 4)
    return Say(line, usage=billed) if isinstance(line, str) else Say(calls=[line], usage=billed)
