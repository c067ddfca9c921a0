"""Running a recorded session's calls again in a fresh sandbox, and comparing what comes out."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.events import RunFinished
from roundpen.core.messages import ToolCall, ToolMessage
from roundpen.core.validation import StrPath
from roundpen.recording.comparison import Verdict, compare_outputs
from roundpen.recording.input_changes import compare_inputs
from roundpen.recording.inputs import NewInputs, SameInputs
from roundpen.recording.live_calls import LiveCalls
from roundpen.recording.rerun import CallReplayer, Redone, hand_over
from roundpen.recording.stale.files import StaleFiles
from roundpen.recording.stale.tracker import OldResults
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.sandbox.files.systems import Snapshot
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.result import RunResult
from roundpen.session.settings import AgentSettings


@dataclass
class Replay:
    """What came of running a recorded run's code again.

    Attributes:
        calls: Each call that ran again, with its `agent`, `turn`, `call`, `recorded` result and new `result`.
        outputs: For each output, "identical", "different", "missing" or "new". With new inputs it can also be
            "typed", if the model typed the file's text, or "stale", if one of `stale_calls` wrote it. Both kinds
            are in `stale_outputs`.
        files: The outputs on the host, if there was an `output_dir`.
        not_run: The tools that were not called again, since they act outside the sandbox.
        problems: A sentence on each part of the run that could not be repeated.
        moved_aside: Where each of your files went, if an output took its name.
        input_changes: Sentences on how the new inputs' tables, columns and types differ from the recorded ones.
        is_answer_stale: Whether the inputs have changed, so that the recorded answer is about other data.
        repaired: After a repair, the result of the new run's last task. Its `run_dir` is the new run.
    """

    calls: list[Redone] = field(default_factory=list)
    outputs: dict[str, Verdict] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    moved_aside: dict[str, str] = field(default_factory=dict)
    input_changes: list[str] = field(default_factory=list)
    is_answer_stale: bool = False
    repaired: RunResult | None = None

    @property
    def stale_calls(self) -> list[Redone]:
        """The calls that hold a result copied from the old data's outputs, or use what such a call made."""
        return [call for call in self.calls if call.is_stale]

    @property
    def stale_outputs(self) -> list[str]:
        """The outputs that the new inputs did not bring up to date."""
        return [name for name, verdict in self.outputs.items() if verdict in ("stale", "typed")]

    @property
    def first_difference(self) -> Redone | None:
        """The first call whose result differs from the recorded one."""
        return next((call for call in self.calls if not call.is_same), None)

    @property
    def first_failure(self) -> Redone | None:
        """The first call that fails now, and did not in the recorded run."""
        return next(
            (call for call in self.calls if call.result.is_error and not call.recorded.is_error), None
        )

    @property
    def is_identical(self) -> bool:
        """Whether every call and every output came out as recorded."""
        are_calls_same = not (self.first_difference or self.problems or self.stale_calls)
        return are_calls_same and {*self.outputs.values()} <= {"identical"}


def transcript_to_replay(bundle: RunBundle) -> Transcript:
    bundle.check_is_complete("replayed")
    root = read_transcript(bundle.events())
    if root is None or not root.turns or root.start.sandbox is None:
        raise SetupError("This run never ran anything in a sandbox, so there is nothing to replay.")
    return root


async def replay(
    bundle: RunBundle,
    root: Transcript,
    provider_for: Callable[[Transcript], CodeExecToolProvider],
    *,
    input_files: StrPath | Iterable[StrPath] | None = None,
    output_dir: StrPath | None = None,
    on_call: Callable[[Redone], object] | None = None,
    call_tools: AgentSettings | None = None,
) -> Replay:
    """No model is called and the bundle is only read. Without `output_dir` the outputs are compared and dropped."""
    replayer = _Replayer(provider_for, on_call)
    replayer.live_calls = None if call_tools is None else LiveCalls(call_tools)
    with ExitStack() as stack:
        folder = output_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="roundpen-replay-"))
        kind = NewInputs if input_files else SameInputs
        io = kind(provider_for(root), bundle, input_files, folder)
        async with io.open() as opened:
            assert opened.sandbox
            # The recorded inputs are as safe from the outputs as the new ones.
            opened.sandbox.files.originals.update(
                file.source for file in bundle.manifest.inputs if file.source
            )
            if kind is NewInputs and await anyio.to_thread.run_sync(io.differ_from_record):
                replayer.stale = StaleFiles(await anyio.to_thread.run_sync(OldResults, bundle, root))
            outputs = await replayer.run(bundle, root, io, opened.sandbox)
        result = replayer.result
        result.outputs = await anyio.to_thread.run_sync(compare_outputs, bundle, outputs)
        if stale := replayer.stale:
            result.outputs |= {name: verdict for name in outputs if (verdict := stale.verdict_of(name))}
            result.is_answer_stale = any(run.end and run.end.answer for run in root.runs)
    result.files = [Path(path) for path in outputs.values()] if output_dir else []
    result.moved_aside = result.moved_aside if output_dir else {}
    return result


@dataclass
class _Replayer(CallReplayer):
    choose_provider: Callable[[Transcript], CodeExecToolProvider]
    on_call: Callable[[Redone], object] | None
    result: Replay = field(default_factory=Replay)
    #: Set if the inputs are not the recorded ones.
    stale: StaleFiles | None = None
    _is_call_stale: bool = False

    async def run(
        self, bundle: RunBundle, root: Transcript, io: SameInputs, sandbox: Sandbox
    ) -> dict[str, str]:
        """Returns where each output is on the host, by its name in the workspace."""
        self.bundle, self.has_new_inputs = bundle, self.stale is not None
        outputs: dict[str, str] = {}
        baseline, inputs = await sandbox.files.snapshot(), {file.path for file in bundle.manifest.inputs}

        async def save(end: RunFinished | None, since: Snapshot) -> None:
            saved = await hand_over(end, io, sandbox, since)
            outputs.update(
                {file.source.removeprefix(f"{sandbox.workspace}/"): file.path for file in saved.files}
            )
            self.result.moved_aside = saved.moved_aside | self.result.moved_aside

        for number, turn in enumerate([None, *root.turns]):
            if turn:
                try:
                    await self.redo(root, [turn], sandbox)
                except InputNotFoundError as error:
                    self.result.problems.append(f"In turn {turn.number} a sub-agent could not start. {error}")
                if turn.end or turn is root.turns[-1]:
                    # A task that was resumed or branched also handed over the files of earlier ones.
                    saved = {file.path for file in bundle.manifest.outputs_of(turn.task)} - inputs
                    await save(turn.end, {path: each for path, each in baseline.items() if path not in saved})
                    baseline = await sandbox.files.snapshot()
                if io.by_turn.get(number):
                    await io.upload_later(number, sandbox)
                    baseline |= io.unchanged_in(await sandbox.files.snapshot())
            if self.stale and (items := io.by_turn.get(number)):
                changes = await compare_inputs(bundle, root, number, items, sandbox)
                self.result.input_changes += changes.sentences
                self.stale.old.figures.add(changes.then, changes.now)
            for action in (each for each in root.actions if each.after_turns == number):
                before = await sandbox.files.snapshot()
                await self.redo_action(bundle, root, action, sandbox)
                if action.action.kind == "code":
                    await save(None, before)
                    baseline = await sandbox.files.snapshot()
        return outputs

    def provider_for(self, child: Transcript) -> CodeExecToolProvider:
        return self.choose_provider(child)

    async def _run_again(
        self, agent: Transcript, turn: int, call: ToolCall, recorded: ToolMessage, sandbox: Sandbox
    ) -> None:
        async with (
            self.stale.watching(agent, call, sandbox) if self.stale else nullcontext(False) as is_stale
        ):
            self._is_call_stale = is_stale
            await super()._run_again(agent, turn, call, recorded, sandbox)

    def redone(self, call: Redone) -> None:
        if self.stale:
            call = replace(call, is_stale=self._is_call_stale)
            self.stale.old.add(call.recorded, call.result)
            if call.is_stale:  # what it shows again is not current for that
                self.stale.old.add_unrepeated(call.call, call.recorded.content)
        self.result.calls.append(call)
        if self.on_call:
            self.on_call(call)

    def not_repeatable(self, reason: str) -> None:
        self.result.problems.append(reason)

    def passed_over(self, agent: Transcript, call: ToolCall) -> None:
        if call.name not in self.result.not_run:
            self.result.not_run.append(call.name)
