"""`roundpen demo`."""

from importlib.resources import files
from pathlib import Path

import typer

from roundpen.agent.agent import Agent
from roundpen.agent.config.build import client_from
from roundpen.backends.local.provider import LocalCodeExecToolProvider
from roundpen.backends.profiles import load_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.cli import options
from roundpen.cli.execute import execute, live_view, print_result
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags
from roundpen.cli.options import with_flag_groups
from roundpen.cli.report import write_report
from roundpen.core.client import Request
from roundpen.core.errors import SetupError
from roundpen.core.messages import ToolCall
from roundpen.core.text import printable
from roundpen.core.usage import Usage
from roundpen.report.console import ConsoleView
from roundpen.testing.scripted import Line, ScriptedClient, call

DATA = files("roundpen.cli") / "demo_data"
TASK = (
    "Which region's revenue grew fastest from the first half of the year to the second? "
    "Save a chart of the monthly revenue by region, and write your findings to report.md."
)
#: The end of the stored answer. Its last figure is one that no code computes, so that the demo shows the mark.
OUTLOOK = "That is from 144 rows, in 4 regions. Its revenue should rise another 12.5% next year."


@with_flag_groups
def demo(
    output_dir: options.OutputDir = Path("demo-output"),
    runs_dir: options.RunsDir = Path("runs"),
    model: options.Model = None,
    model_flags: ModelFlags = NO_FLAGS,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    as_json: options.Json = False,
) -> None:
    """Analyse a small table of made-up sales. It needs no key: with no model, stored turns are played."""
    if model_flags.base_url and not model:
        raise SetupError("--base-url needs --model: the name of the model at that server.")
    if model_flags.fallbacks and not model:
        raise SetupError("--fallback-model needs --model: the model to ask first.")
    with live_view() as view:
        if model:
            client = client_from({"name": model, **model_flags.given()})
        else:
            view.note(
                "No model is set, so stored model turns are played. Their code really runs. One figure in their "
                "answer is a guess, to show how that is marked. Try --model."
            )
            client = ScriptedClient(_stored_turns(), model_slug="stored turns", usage=Usage(calls=1, cost=0))
        provider = _sandbox(sandbox, image, view, code_is_ours=not model)
        agent = Agent(client, "analyst", tools=[provider])
        session = agent.session(
            input_files=str(DATA / "sales.csv"), output_dir=output_dir, runs_dir=runs_dir, on_event=view
        )
        status = execute(session, lambda: session.run(TASK), view)
    print_result(session.result, as_json=as_json)
    if session.run_dir and session.result:
        page = printable(str(write_report(session.run_dir)))
        typer.echo(
            f"To see each figure's source and the whole run, open this page in a browser: {page}", err=True
        )
    raise typer.Exit(status)


def _sandbox(
    name: str | None, image: str | None, view: ConsoleView, *, code_is_ours: bool
) -> CodeExecToolProvider:
    try:
        return load_sandbox(name or {}, image=image)
    except SetupError as error:
        if name or image or not code_is_ours:
            raise
        view.note(
            f"{error}\nThe stored turns are Roundpen's own code, so this demo alone runs without isolation."
        )
        return LocalCodeExecToolProvider(isolation="none")


def _stored_turns() -> list[Line]:
    def cell(name: str) -> ToolCall:
        return call("python", code=(DATA / f"{name}.txt").read_text(encoding="utf-8"))

    def chart(request: Request) -> Line:
        has_matplotlib = "matplotlib" in request.messages[0].content
        return ["A line for each region will show it.", cell("plot" if has_matplotlib else "draw")]

    def finish(request: Request) -> Line:
        results = [message for message in request.messages if message.role == "tool"]
        if failed := [result for result in results if result.is_error]:
            return RuntimeError(f"A stored turn failed: {failed[0].content}")
        return call("finish", answer=f"{results[-1].content} {OUTLOOK}", paths=["chart.*", "report.md"])

    return [
        ["First, the table and its flaws.", cell("load")],
        ["Now each region's two halves.", cell("growth")],
        chart,
        ["Last, the report.", cell("report")],
        finish,
    ]
