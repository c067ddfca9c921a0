"""`roundpen replay`."""

import difflib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import typer

import roundpen
from roundpen.backends.profiles import load_sandbox
from roundpen.cli import options
from roundpen.cli.execute import DID_NOT_FINISH, FINISHED, INTERRUPTED, live_view, until_interrupted
from roundpen.core.text import clip, printable
from roundpen.report.console import ConsoleView

if TYPE_CHECKING:
    from roundpen.recording.replay import Replay
    from roundpen.recording.rerun import Redone

DIFF_LINES = 20


def replay(
    run: options.Run,
    inputs: options.Inputs = None,
    output_dir: options.OutputDir = None,
    sandbox: options.SandboxName = None,
    image: options.ImageName = None,
    runs_dir: options.RunsDir = Path("runs"),
    trust: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Run a run's code again with no model, and say what differs. With -i, redo it on new data.

    The exit status is 1 if anything differs; with -i, only if a call now fails or an output is missing.
    """
    saved = roundpen.load_run(options.find_run(run, runs_dir))
    output_dir = output_dir or (Path("replay-output") if inputs else None)
    results: list[Replay] = []
    with live_view() as view:
        provider = load_sandbox(sandbox or {}, image=image) if sandbox or image else None

        async def work() -> None:
            result = await saved.replay(
                input_files=inputs,
                output_dir=output_dir,
                sandbox=provider,
                trust=trust,
                on_call=_progress(view),
            )
            results.append(result)

        if anyio.run(until_interrupted, work, view):
            raise typer.Exit(INTERRUPTED)
    result = results[0]
    print(json.dumps(_summary(result)) if as_json else printable(_describe(result)))
    has_failed = result.first_failure or result.problems or "missing" in result.outputs.values()
    raise typer.Exit(DID_NOT_FINISH if (has_failed if inputs else not result.is_identical) else FINISHED)


def _progress(view: ConsoleView) -> Callable[["Redone"], None]:
    numbers = itertools.count(1)
    return lambda call: view.note(
        f"{next(numbers)}. {_where(call)}: {'same' if call.is_same else 'differs'}",
        "dim" if call.is_same else "yellow",
    )


def _where(call: "Redone") -> str:
    return f"{call.agent}, turn {call.turn}, {call.call.name}"


def _describe(result: "Replay") -> str:
    lines = [f"{verdict:<10} {path}" for path, verdict in result.outputs.items()]
    lines += [f"Saved {path}" for path in result.files] + result.problems
    lines += [
        f"A different {path} was in the output folder. It is now at {new}"
        for path, new in result.moved_aside.items()
    ]
    lines += [
        f"{path} holds text that the model typed from the old data. That text was not computed again."
        for path, verdict in result.outputs.items()
        if verdict == "typed"
    ]
    if result.not_run:
        lines.append(f"Not called again, as they act outside the sandbox: {', '.join(result.not_run)}")
    if call := result.first_difference:
        then, now = call.recorded.content.splitlines(), call.result.text.splitlines()
        diff = list(difflib.unified_diff(then, now, "recorded", "now", n=1, lineterm=""))
        lines += [f"First difference: {_where(call)}", *(f"  {line[:200]}" for line in diff[:DIFF_LINES])]
    else:
        are_same = {*result.outputs.values()} <= {"identical", "typed"}
        but = "" if are_same else ", but the outputs are not the same"
        lines.append(f"All {len(result.calls)} calls gave the recorded results{but}.")
    if (failure := result.first_failure) and failure is not call:
        lines += [f"First failure: {_where(failure)}", clip(failure.result.text, 1000)]
    return "\n".join(lines)


def _summary(result: "Replay") -> dict[str, Any]:
    def facts(call: "Redone | None") -> dict[str, Any] | None:
        if call is None:
            return None
        place = {"agent": call.agent, "turn": call.turn, "tool": call.call.name, "call_id": call.call.id}
        return place | {"recorded": call.recorded.content, "now": call.result.text}

    return {
        "identical": result.is_identical,
        "outputs": result.outputs,
        "files": [str(path) for path in result.files],
        "calls": len(result.calls),
        "first_difference": facts(result.first_difference),
        "first_failure": facts(result.first_failure),
        "not_run": result.not_run,
        "problems": result.problems,
        "moved_aside": result.moved_aside,
    }
