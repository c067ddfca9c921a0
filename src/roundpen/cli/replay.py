"""`roundpen replay`."""

import difflib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import anyio
import typer

import roundpen
from roundpen.agent.sessions import build_repair
from roundpen.backends.profiles import load_sandbox
from roundpen.cli import options
from roundpen.cli.agent_flags import NO_AGENT_FLAGS, AgentFlags
from roundpen.cli.execute import execute, live_view, print_result, say_how_to_go_on, until_interrupted
from roundpen.cli.launch import Launch
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags
from roundpen.cli.options import with_flag_groups
from roundpen.cli.questions import Questions
from roundpen.cli.session_flags import NO_SESSION_FLAGS, SessionFlags
from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED, INTERRUPTED
from roundpen.core.errors import SetupError
from roundpen.core.text import clip, printable
from roundpen.report.console import ConsoleView
from roundpen.runs.bundle import RunBundle
from roundpen.session.settings import SessionOptions

if TYPE_CHECKING:
    from roundpen.recording.replay import Replay
    from roundpen.recording.rerun import Redone

DIFF_LINES = 20
CALLS_NAMED = 10


@with_flag_groups
def replay(
    context: typer.Context,
    run: options.Run,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Make a new run, in which a model mends what fails or is stale."),
    ] = False,
    call_tools: Annotated[
        bool, typer.Option("--call-tools", help="Really make the calls of cells that are not on record.")
    ] = False,
    given: SessionFlags = NO_SESSION_FLAGS,
    flags: AgentFlags = NO_AGENT_FLAGS,
    model_flags: ModelFlags = NO_FLAGS,
    as_json: options.Json = False,
) -> None:
    """Run a run's code again with no model, and say what differs. With -i, redo it on new data.

    The exit status is 1 if anything differs; with -i, if a call now fails, or a call or an output is stale or missing.

    The flags for a model and an agent, but for --sandbox and --image, are for --repair and --call-tools.
    """
    run = options.find_run(run, given.runs_dir)
    given = replace(given, output_dir=given.output_dir or (Path("replay-output") if given.inputs else None))
    if repair and call_tools:
        raise SetupError("Give --repair or --call-tools, not both. In a repair, the model calls the tools.")
    if repair:
        raise typer.Exit(_repair(context, run, given, flags, model_flags, as_json=as_json))
    launch = Launch.resuming(run, context, flags, model_flags, given) if call_tools else None
    model = flags.model if options.is_from_environment(context, "model") else None
    own_flags = AgentFlags(sandbox=flags.sandbox, image=flags.image, model=model)
    if launch is None and (flags, model_flags) != (own_flags, NO_FLAGS):
        raise SetupError(
            "A replay has no model or agent to take these flags. Add --repair, or leave them out."
        )
    saved = roundpen.load_run(run)
    results: list[Replay] = []
    with live_view() as view:
        is_chosen = flags.sandbox or flags.image
        provider = load_sandbox(flags.sandbox or {}, image=flags.image) if is_chosen else None
        agent = launch.agent(Questions(view)) if launch else None

        async def work() -> None:
            result = await saved.replay(
                input_files=given.inputs,
                output_dir=given.output_dir,
                sandbox=provider,
                trust=given.trust,
                on_call=_progress(view),
                call_tools=agent,
            )
            results.append(result)

        if anyio.run(until_interrupted, work, view):
            raise typer.Exit(INTERRUPTED)
    result = results[0]
    print(json.dumps(_summary(result)) if as_json else printable(_describe(result, may_call=call_tools)))
    are_outputs_fresh = not result.stale_outputs and "missing" not in result.outputs.values()
    is_wrong = result.first_failure or result.problems or result.stale_calls or not are_outputs_fresh
    raise typer.Exit(DID_NOT_FINISH if (is_wrong if given.inputs else not result.is_identical) else FINISHED)


def _repair(
    context: typer.Context,
    run: Path,
    given: SessionFlags,
    flags: AgentFlags,
    model_flags: ModelFlags,
    *,
    as_json: bool,
) -> int:
    """Returns the exit status."""
    from roundpen.agent.saved_run import NOT_RECORDED
    from roundpen.recording.replay import transcript_to_replay

    bundle = RunBundle.open(run)
    root = transcript_to_replay(bundle)
    # A run that a program started has no config, but its record has the instructions and the sandbox.
    sandbox = {name: value for name, value in root.start.settings.items() if name not in NOT_RECORDED}
    default = {
        "system_prompt": root.instructions or None,
        "sandbox": sandbox | {"backend": root.start.backend},
    }
    launch = Launch.resuming(run, context, flags, model_flags, given, default)
    if not launch.config.model.name:
        raise SetupError("Name the model for the repair, with --model or ROUNDPEN_MODEL.")
    with live_view() as view:
        agent = launch.agent(Questions(view))
        settings = SessionOptions(
            input_files=given.inputs,
            output_dir=given.output_dir,
            runs_dir=given.runs_dir,
            checkpoints=given.checkpoints,
            on_event=view,
        )
        session, recorder = build_repair(agent, settings, bundle)
        recorder.request |= launch.stored
        status, result = execute(session, lambda: recorder.repair(session), view), recorder.result
        for line in (*result.input_changes, *_verdicts(result)):
            view.note(line, "")
        say_how_to_go_on(session.result, ["resume", str(session.run_dir)], agent.max_turns, view)
    whole = session.result and replace(session.result, usage=session.usage)
    print_result(whole, as_json=as_json, more=_summary(result))
    return DID_NOT_FINISH if status == FINISHED and "missing" in result.outputs.values() else status


def _progress(view: ConsoleView) -> Callable[["Redone"], None]:
    numbers = itertools.count(1)

    def show(call: "Redone") -> None:
        verdict = "stale" if call.is_stale else "same" if call.is_same else "differs"
        view.note(f"{next(numbers)}. {_where(call)}: {verdict}", "dim" if verdict == "same" else "yellow")

    return show


def _where(call: "Redone") -> str:
    return f"{call.agent}, turn {call.turn}, {call.call.name}"


def _verdicts(result: "Replay") -> list[str]:
    verdicts = {**result.outputs, **dict.fromkeys(result.stale_outputs, "stale")}
    return [f"{verdict:<10} {path}" for path, verdict in verdicts.items()]


def _describe(result: "Replay", *, may_call: bool = False) -> str:
    lines = [*result.input_changes, *_verdicts(result)]
    lines += [f"Saved {path}" for path in result.files] + result.problems
    lines += [
        f"A different {path} was in the output folder. It is now at {new}"
        for path, new in result.moved_aside.items()
    ]
    if any("the record has no result for it" in problem for problem in result.problems):
        lines.append("To really make the calls that are not on record, add --call-tools.")
    if result.not_run:
        how = "Called only where the record had no result" if may_call else "Not called again"
        lines.append(f"{how}, as they act outside the sandbox: {', '.join(result.not_run)}")
    if call := result.first_difference:
        then, now = call.recorded.content.splitlines(), call.result.text.splitlines()
        diff = list(difflib.unified_diff(then, now, "recorded", "now", n=1, lineterm=""))
        lines += [f"First difference: {_where(call)}", *(f"  {line[:200]}" for line in diff[:DIFF_LINES])]
    else:
        are_same = {*result.outputs.values()} <= {"identical"}
        but = "" if are_same else ", but the outputs are not the same"
        lines.append(f"All {len(result.calls)} calls gave the recorded results{but}.")
    if (failure := result.first_failure) and failure is not call:
        lines += [f"First failure: {_where(failure)}", clip(failure.result.text, 1000)]
    return "\n".join([*lines, *_about_stale(result)])


def _about_stale(result: "Replay") -> Iterator[str]:
    """These lines come last, so that they are the ones that stay on the screen."""
    for call in result.stale_calls[:CALLS_NAMED]:
        yield f"The call of {_where(call)} is stale: it uses a result that the model copied from the old data."
    if (more := len(result.stale_calls) - CALLS_NAMED) > 0:
        yield f"{more:,} more calls are stale."
    for path, verdict in result.outputs.items():
        if verdict == "typed":
            yield f"{path} holds text that the model typed from the old data. That text was not computed again."
        elif verdict == "stale":
            yield f"{path} was written by a stale call, so it mixes old results with new ones."
    if result.is_answer_stale:
        yield "The recorded answer is stale: it is about the old data. Add --repair to have a model rewrite it."


def _summary(result: "Replay") -> dict[str, Any]:
    def place(call: "Redone") -> dict[str, Any]:
        return {"agent": call.agent, "turn": call.turn, "tool": call.call.name, "call_id": call.call.id}

    def facts(call: "Redone | None") -> dict[str, Any] | None:
        return place(call) | {"recorded": call.recorded.content, "now": call.result.text} if call else None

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
        "input_changes": result.input_changes,
        "stale_calls": list(map(place, result.stale_calls)),
        "stale_outputs": result.stale_outputs,
        "is_answer_stale": result.is_answer_stale,
    }
