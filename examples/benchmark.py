"""A benchmark: an agent answers questions about a table, each in a fresh sandbox, and is scored.

    python examples/benchmark.py                       # needs no key: stored turns stand in for the model
    python examples/benchmark.py openai/gpt-6.1-sol

The job is saved under jobs/. Running it again repeats only the trials that are missing.
"""

import asyncio
import sys
from pathlib import Path

from roundpen import Agent, create_client
from roundpen.bench import Question, run_job
from roundpen.testing import ScriptedClient, call

SALES = Path(__file__).with_name("sales.csv")
QUESTIONS = [
    Question("total", "What is the total revenue?", 689_000, files=[SALES], scorer="numeric"),
    Question("south", "What is South's total revenue?", 221_000, files=[SALES], scorer="numeric"),
]

# These turns add up the whole table whatever the question is, so they get one of the two right.
STORED_TURNS = [
    call("python", code="import csv; sum(int(row['revenue']) for row in csv.DictReader(open('sales.csv')))"),
    lambda request: request.messages[-1].content,
]

client = create_client(sys.argv[1]) if sys.argv[1:] else ScriptedClient(STORED_TURNS)
job = asyncio.run(run_job(QUESTIONS, [Agent(client, "analyst")], Path("jobs", client.model_slug)))

print("Score:", job.summary("analyst").mean_reward)
print("Report:", job.write_report())
