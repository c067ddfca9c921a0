"""A lead splits a table among analysts that work at once, and merges their charts.

    python examples/parallel_analysts.py sales.csv openai/gpt-6.1-sol

Each analyst is a fork of the lead, so the table is loaded and cleaned once.
"""

import sys

from roundpen import Agent, Budget, LLMClient, LocalCodeExecToolProvider, create_client

TASK = """\
Load and clean the table. Then, in one turn, give each region to an analyst of its own. Put their charts side by \
side in overview.png, and hand that over with a line on each region."""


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
    table, model = sys.argv[1:]
    client = create_client(model)
    result = build(client, client).run_sync(TASK, input_files=table, output_dir="out")
    print(result.answer, *result.files, sep="\n")
    for agent, usage in result.usage_by_agent.items():
        print(f"{agent}: {usage.total_tokens:,} tokens")
