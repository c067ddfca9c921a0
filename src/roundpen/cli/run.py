"""`roundpen run`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from roundpen.agent.agent import Agent
from roundpen.agent.config import build_agent, load_config
from roundpen.agent.config.headers import without_header_values
from roundpen.agent.sessions import recorder_of
from roundpen.cli import options
from roundpen.cli.execute import execute, live_view, print_result, say_how_to_go_on
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags, how_to_name_a_model, with_model_flags
from roundpen.cli.questions import Questions
from roundpen.core.errors import SetupError

FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]{1,200}\.\w{1,8}")


@with_model_flags
def run(
    context: typer.Context,
    task: Annotated[str, typer.Argument(help="What the agent should do.")],
    inputs: options.Inputs = None,
    output_dir: options.OutputDir = None,
    config_file: options.Config = None,
    model: options.Model = None,
    model_flags: ModelFlags = NO_FLAGS,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    network: options.Network = None,
    allow_host: options.AllowHost = None,
    max_turns: options.MaxTurns = None,
    budget_tokens: options.BudgetTokens = None,
    budget_cost: options.BudgetCost = None,
    budget_seconds: options.BudgetSeconds = None,
    budget_tool_calls: options.BudgetToolCalls = None,
    confirm: options.Confirm = False,
    runs_dir: options.RunsDir = Path("runs"),
    record: options.Record = True,
    checkpoints: options.Checkpoints = True,
    redaction: options.Redaction = None,
    as_json: options.Json = False,
) -> None:
    """Give an agent a task and files, and get its answer and its files."""
    if context.args:
        raise SetupError(
            f"{context.args[0]!r} belongs to no option. Put the task in quotes, and a glob too: "
            "-i 'data/*.csv'. Each other input needs its own -i."
        )
    if not task.strip():
        raise SetupError("The task is empty. Say what the agent should do.")
    config = load_config(config_file or {})
    if config.model.name and options.is_from_environment(context, "model"):
        model = None
    config = load_config(
        config,
        model={"name": model, **model_flags.given()},
        sandbox={"profile": sandbox, **options.sandbox_overrides(image, network, allow_host)},
        budget=options.budget_from(budget_tokens, budget_cost, budget_seconds, budget_tool_calls),
        max_turns=max_turns,
    )
    if not config.model.name:
        advice = how_to_name_a_model("run", config.model.given())
        raise SetupError(f"Name a model with --model or ROUNDPEN_MODEL, or try `roundpen demo`. {advice}")
    with live_view() as view:
        if not inputs and (forgotten := next(filter(os.path.isfile, FILE_NAME.findall(task)), None)):
            view.note(f"The task names {forgotten}, but the agent sees only what you pass with -i.")
        questions = Questions(view)
        agent = build_agent(Agent, config, ask=questions.ask, approve=questions.confirm if confirm else None)
        session = agent.session(
            input_files=inputs,
            output_dir=output_dir,
            runs_dir=runs_dir if record else None,
            redaction=redaction,
            checkpoints=checkpoints,
            on_event=view,
        )
        recorder_of(session).request |= {
            "task": task,
            "config": without_header_values(config),
            "confirm": confirm,
        }
        status = execute(session, lambda: session.run(task), view)
        if record and recorder_of(session).redactor.mode == "none":
            say_how_to_go_on(session.result, ["resume", str(session.run_dir)], agent.max_turns, view)
    print_result(session.result, as_json=as_json)
    raise typer.Exit(status)
