"""A user's program: `python program.py MODEL_URL`, in a folder that holds sales.csv and questions.csv."""

import asyncio
import sys

from pydantic import BaseModel

from roundpen import (
    Agent,
    Budget,
    ChatCompletionsClient,
    LocalCodeExecToolProvider,
    ModelError,
    ToolError,
    Usage,
    tool,
)
from roundpen.bench import CommandAgent, load_tasks, run_job
from roundpen.testing import ScriptedClient, call

TASK = "Add the amounts up."
BILL = Usage(input_tokens=80, output_tokens=20, calls=1, cost=0.25)
LOAD = """\
import csv, numpy as np
rows = list(csv.DictReader(open('sales.csv')))
table = {'rows': rows}
amounts = np.array([int(row['amount']) for row in rows])
token = np.random.default_rng().bytes(8).hex()
print(token, file=open('token.txt', 'w'), flush=True)
"""
USE = """\
assert table['rows'] is rows and token == open('token.txt').read().strip()
print(amounts.sum(), len(rows), file=open('total.txt', 'w'), flush=True)
"""


class Total(BaseModel):
    total: int


@tool
def rate(currency: str) -> float:
    """The price of a currency in euros."""
    if currency != "USD":
        raise ToolError("Only USD is known.")
    return 0.5


@tool
def submit(result: Total) -> str:
    """Hand in the total."""
    return str(result.total)


def analyst(stop_at=None):
    """An agent that forks a child. The model fails once the agent `stop_at` has had its first turns."""

    def client(name, first, rest):
        return ScriptedClient(first + ([ModelError("Down.")] if stop_at == name else rest), usage=BILL)

    double = call("python", code="amounts = amounts * 2")
    save = call("python", code="print(amounts.sum(), file=open('double.txt', 'w'), flush=True)")
    checker = Agent(
        client("checker", [double], [save, call("finish", answer="20", paths=["double.txt"])]), "checker"
    )
    first = [call("python", code=LOAD), call("shell", command="mkdir notes; cd notes; export WORD=kept")]
    rest = [
        [call("rate", currency="USD"), call("checker", task="Double it.")],
        [call("python", code=USE), call("shell", command="echo $WORD > word.txt")],
        call("submit", result={"total": 10}),
    ]
    return Agent(
        client("analyst", first, rest),
        "analyst",
        tools=[LocalCodeExecToolProvider(timeout=60), rate, checker.to_tool(sandbox="fork")],
        system_prompt="You analyse tables.",
        finish_tool=submit,
        budget=Budget(cost=10),
        approve=lambda call: True,
    )


def job_agents(url):
    client = ChatCompletionsClient(
        "mock", base_url=url, temperature=0.2, max_tokens=500, extra_body={"seed": 7}
    )
    helper = Agent(client, "helper").to_tool(sandbox="fork")
    agent = Agent(
        client, "object", tools=[LocalCodeExecToolProvider(), rate, helper], finish_tool=submit, max_turns=1
    )
    return [agent, "configs/team.yaml", CommandAgent("echo 10", name="command"), "oracle"]


async def main(url):
    events = []
    options = {"input_files": "sales.csv", "output_dir": "out", "runs_dir": "runs", "on_event": events.append}
    async with analyst().session(**options) as session:
        result = await session.run(TASK)
        print((await session.sandbox.run_python("int(amounts.sum())")).value)
    params, history, metadata = result
    print(
        result.status, params.result.total, len(history), metadata["rate"], result.usage.cost, events[-1].type
    )
    print(*sorted(path.name for path in result.files))
    job = await run_job(load_tasks("questions.csv"), job_agents(url), "job")
    print(job.summary("oracle").mean_reward, job.missing)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
