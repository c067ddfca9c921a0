"""`roundpen run`."""

from typing import Annotated

import typer

from roundpen.agent.agent import Agent
from roundpen.cli import options
from roundpen.cli.execute import execute, live_view, print_result
from roundpen.clients.registry import create_client
from roundpen.core.errors import SetupError
from roundpen.sandbox.profiles import load_sandbox


def run(
    task: Annotated[str, typer.Argument(help="What the agent should do.")],
    inputs: options.Inputs = None,
    output_dir: options.OutputDir = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    api_key_env: options.ApiKeyEnv = None,
    tool_calling: options.ToolCalling = None,
    context_window: options.ContextWindow = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    network: options.Network = None,
    allow_host: options.AllowHost = None,
    max_turns: options.MaxTurns = None,
    budget_tokens: options.BudgetTokens = None,
    budget_cost: options.BudgetCost = None,
    budget_seconds: options.BudgetSeconds = None,
    budget_tool_calls: options.BudgetToolCalls = None,
    as_json: options.Json = False,
) -> None:
    """Give an agent a task and files, and get its answer and its files."""
    if not task.strip():
        raise SetupError("The task is empty. Say what the agent should do.")
    if not model:
        raise SetupError(
            "Name a model with --model or ROUNDPEN_MODEL, such as openai/gpt-5. Or try: roundpen demo"
        )
    with live_view() as view:
        client = create_client(
            model,
            base_url=base_url,
            api_key_env=api_key_env,
            tool_calling=tool_calling,
            context_window=context_window,
        )
        provider = load_sandbox(sandbox or {}, **options.sandbox_overrides(image, network, allow_host))
        budget = options.budget_from(budget_tokens, budget_cost, budget_seconds, budget_tool_calls)
        agent = Agent(client, "agent", tools=[provider], max_turns=max_turns or 30, budget=budget)
        session = agent.session(input_files=inputs, output_dir=output_dir, on_event=view)
        status = execute(session, lambda: session.run(task), view)
    print_result(session.result, as_json=as_json)
    raise typer.Exit(status)
