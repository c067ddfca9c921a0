"""A lead splits a table among analysts that work at once, and merges their charts.

    python examples/parallel_analysts.py              # needs no key: stored turns stand in for the model
    python examples/parallel_analysts.py examples/sales.csv openai/gpt-6.1-sol

Each analyst is a fork of the lead, so the table is loaded and cleaned once.
"""

import sys
from pathlib import Path

from roundpen import Agent, Budget, LLMClient, LocalCodeExecToolProvider, Usage, create_client
from roundpen.testing import ScriptedClient, call

TASK = """\
Load and clean the table. Then, in one turn, give each region to an analyst of its own. Put their charts side by \
side in overview.png, and hand that over with a line on each region."""

CHART = "sales[sales.region == {0!r}].plot(x='month', title={0!r}).figure.savefig('chart.png')"
MERGE = """\
import matplotlib.pyplot as plt, numpy as np
plt.imsave("overview.png", np.hstack([plt.imread(f"analyst-{n}/chart.png") for n in (1, 2, 3)]))"""
LEAD_TURNS = [
    call("python", code="import pandas as pd; sales = pd.read_csv('sales.csv')"),
    [call("analyst", task=region) for region in ("North", "South", "West")],
    call("python", code=MERGE),
    call("finish", answer="North and South grew, and West shrank.", paths=["overview.png"]),
]
ANALYST_TURNS = [lambda request: call("python", code=CHART.format(request.messages[-1].content)), "Drawn."]


def build(lead_model: LLMClient, analyst_model: LLMClient) -> Agent:
    sandbox = LocalCodeExecToolProvider(preload=["pandas", "matplotlib.pyplot"])
    analyst = Agent(
        analyst_model,
        "analyst",
        tools=[sandbox],
        system_prompt="Chart your region's monthly revenue in chart.png, and answer with its total.",
        max_turns=8,
    )
    delegate = analyst.to_tool(
        description="Analyses one region. Name it and the variable to use.", sandbox="fork"
    )
    return Agent(lead_model, "lead", tools=[sandbox, delegate], budget=Budget(tokens=500_000, seconds=900))


if __name__ == "__main__":
    if sys.argv[1:]:
        table, model = sys.argv[1:]
        client = create_client(model)
        lead = build(client, client)
    else:
        table = Path(__file__).with_name("sales.csv")
        usage = Usage(calls=1, input_tokens=80, output_tokens=20)
        lead = build(ScriptedClient(LEAD_TURNS, usage=usage), ScriptedClient(ANALYST_TURNS, usage=usage))
    result = lead.run_sync(TASK, input_files=table, output_dir="out")
    print(result.answer, *result.files, sep="\n")
    for agent, usage in result.usage_by_agent.items():
        print(f"{agent}: {usage.total_tokens:,} tokens")
