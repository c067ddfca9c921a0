"""`roundpen resume`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from roundpen.agent.agent import Agent
from roundpen.agent.config import AgentConfig, build_agent, load_config
from roundpen.agent.config.headers import with_header_values
from roundpen.cli import options
from roundpen.cli.execute import execute, live_view, print_result, say_how_to_go_on
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags, with_model_flags
from roundpen.cli.questions import Questions
from roundpen.core.errors import SetupError
from roundpen.core.events import RunStarted
from roundpen.runs.bundle import RunBundle
from roundpen.runs.trust import config_concerns, refuse


@with_model_flags
def resume(
    context: typer.Context,
    run: options.Run,
    task: Annotated[str | None, typer.Argument(help="A further task. Without one, the last goes on.")] = None,
    inputs: options.Inputs = None,
    output_dir: options.OutputDir = None,
    config_file: options.Config = None,
    model: options.Model = None,
    model_flags: ModelFlags = NO_FLAGS,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    max_turns: options.MaxTurns = None,
    budget_tokens: options.BudgetTokens = None,
    budget_cost: options.BudgetCost = None,
    budget_seconds: options.BudgetSeconds = None,
    budget_tool_calls: options.BudgetToolCalls = None,
    checkpoints: options.Checkpoints = True,
    confirm: options.Confirm = False,
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Go on with a run that was killed, interrupted or stopped, in a new sandbox. Flags replace its settings."""
    if task is not None and not task.strip():
        raise SetupError("The task is empty. Leave it out, or say what the agent should do next.")
    bundle = RunBundle.open(run)
    bundle.check_is_complete("resumed")
    request, is_trusted = bundle.manifest.request or {}, trust or bundle.is_own
    config = load_config(config_file) if config_file else _stored_config(bundle)
    if config.model.name and options.is_from_environment(context, "model"):
        model = None
    model_settings = {"name": model, **model_flags.given()}
    if sandbox:
        config = config.model_copy(update={"sandbox": {}})
    if not (is_trusted or config_file):
        replaced = {f"model.{key}" for key, value in model_settings.items() if value}
        concerns = {key: value for key, value in config_concerns(config.given()) if key not in replaced}
        refuse(concerns, "To allow that, add --trust. Or give your own --config, --sandbox or --base-url.")
    config = load_config(
        config,
        name=bundle.manifest.agent,
        model=model_settings,
        sandbox={"profile": sandbox, "image": image},
        budget=options.budget_from(budget_tokens, budget_cost, budget_seconds, budget_tool_calls),
        max_turns=max_turns,
    )
    if output_dir is None and is_trusted and isinstance(folder := request.get("output_dir"), str):
        output_dir = Path(folder)
    task = task or _first_task(bundle)
    with live_view() as view:
        questions = Questions(view)
        approve = questions.confirm if confirm or request.get("confirm") else None
        agent = build_agent(Agent, with_header_values(config), ask=questions.ask, approve=approve)
        session = agent.session(
            resume=bundle.path,
            input_files=inputs,
            output_dir=output_dir,
            checkpoints=checkpoints,
            on_event=view,
        )
        status = execute(session, lambda: session.run(task), view)
        say_how_to_go_on(session.result, sys.argv[1:], agent.max_turns, view)
    print_result(session.result, as_json=as_json)
    raise typer.Exit(status)


def _stored_config(bundle: RunBundle) -> AgentConfig:
    """Checked against the schema alone, which opens no file that it names."""
    if (stored := (bundle.manifest.request or {}).get("config")) is None:
        raise SetupError(
            "This run was not started by `roundpen run`, so it does not hold its agent. Give one with --config, "
            "or resume it from Python: agent.session(resume=...)."
        )
    try:
        return AgentConfig.model_validate(stored)
    except ValueError:
        raise SetupError(f"The config in {bundle.path} is damaged. Give one with --config.") from None


def _first_task(bundle: RunBundle) -> str | None:
    """A run that died while it was set up starts from the beginning."""
    if any(isinstance(event, RunStarted) for event in bundle.events()):
        return None
    if not isinstance(task := (bundle.manifest.request or {}).get("task"), str):
        raise SetupError("This run stopped before it had a task. Give one: roundpen resume RUN TASK")
    return task
