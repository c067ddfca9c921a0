"""Join a PostgreSQL table to a CSV, and have a sub-agent review each of 20 stores. It needs no key.

    psql postgresql://localhost/shop -f examples/stores/orders.sql
    python examples/stores/review.py postgresql://localhost/shop
    python examples/stores/review.py postgresql://localhost/shop runs/RUN     # goes on after a kill

A resumed run takes the query's rows, and each review that had finished, from its record. To use a real model, pass
`create_client(NAME)` in place of each `ScriptedClient`.
"""

import sys
from pathlib import Path

from roundpen import Agent, ConsoleView, Database, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call

TASK = "Join the orders to targets.csv, have each store reviewed, and save the verdicts in stores.csv."

REVIEW_ALL = """\
import pandas as pd
orders = tools.sql(query="select store, amount from orders").merge(pd.read_csv("targets.csv"))
stores = dict(list(orders.groupby("store")))
reviews = tools.map(tools.reviewer, [
    {"task": "Did this store reach its target?", "variables": {"orders": rows.to_dict("list")}}
    for rows in stores.values()
])
verdicts = pd.DataFrame({"store": list(stores), "reached": [review.output for review in reviews]})
verdicts.to_csv("stores.csv", index=False)
print(f"{verdicts.reached.sum()} of {len(verdicts)} stores reached their target.")"""


def finish_with_what_was_printed(request):
    *_, printed = (message.content for message in request.messages if message.role == "tool")
    return call("finish", answer=printed, paths=["stores.csv"])


LEAD_TURNS = [call("python", code=REVIEW_ALL), finish_with_what_was_printed]
REVIEWER_TURNS = [
    call("python", code="reached = sum(orders['amount']) >= orders['target'][0]"),
    call("finish", variable="reached"),
]

if __name__ == "__main__":
    url, *earlier = sys.argv[1:]
    reviewer = Agent(ScriptedClient(REVIEWER_TURNS), "reviewer", output_type=bool)
    tools = [LocalCodeExecToolProvider(), Database(url), reviewer.to_tool()]
    lead = Agent(ScriptedClient(LEAD_TURNS), "lead", tools=tools, call_from_code=True)
    result = lead.run_sync(
        TASK,
        input_files=Path(__file__).with_name("targets.csv"),
        output_dir="out",
        runs_dir="runs",
        resume=earlier[0] if earlier else None,
        max_children=4,
        on_event=ConsoleView(),
    )
    print(result.answer)
