"""A data analysis that ends in files.

    python examples/analysis.py                       # needs no key: stored turns stand in for the model
    python examples/analysis.py openai/gpt-6.1-sol

The chart and the table are saved in out/, and the run's record in runs/.
"""

import sys
from pathlib import Path

from roundpen import Agent, ConsoleView, create_client, load_run
from roundpen.testing import ScriptedClient, call

SALES = Path(__file__).with_name("sales.csv")
TASK = "Which region grew fastest? Save a chart of the revenue and a table of the growth."

CODE = """\
import pandas as pd
sales = pd.read_csv("sales.csv").pivot(index="month", columns="region", values="revenue")
sales.plot(title="Revenue by region").figure.savefig("revenue.png")
(sales.iloc[-1] / sales.iloc[0] - 1).round(2).rename("growth").to_csv("growth.csv")"""
STORED_TURNS = [
    call("python", code=CODE),
    call("finish", answer="South grew fastest, by 68%.", paths=["revenue.png", "growth.csv"]),
]

client = create_client(sys.argv[1]) if sys.argv[1:] else ScriptedClient(STORED_TURNS)
agent = Agent(client, "analyst")
result = agent.run_sync(TASK, input_files=SALES, output_dir="out", runs_dir="runs", on_event=ConsoleView())

if result.status != "finished":
    sys.exit(result.error or result.status)
print(result.answer, *result.files, sep="\n")
print("Report:", load_run(result.run_dir).write_report())
