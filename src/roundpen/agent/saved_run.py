"""A recorded run from Python: all that `roundpen report`, `export` and `replay` do."""

import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path

import anyio

from roundpen.agent.agent import Agent
from roundpen.agent.config import build_sandbox, load_config
from roundpen.agent.sessions import build_repair
from roundpen.backends.profiles import load_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.claims import Claim
from roundpen.core.errors import RoundpenWarning, SetupError
from roundpen.core.events import Event, RunStarted
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.recording.replay import Replay, replay, transcript_to_replay
from roundpen.recording.rerun import Redone
from roundpen.recording.undo import undo_last_task
from roundpen.report.export import Export, ExportFormat, export
from roundpen.report.saving import PAGE, save_page
from roundpen.runs.bundle import JOURNAL, MANIFEST, RunBundle
from roundpen.runs.recorded_claims import events_with_claims
from roundpen.runs.redaction import Redactor
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.runs.trust import refuse, sandbox_concerns
from roundpen.runs.writer import BundleWriter
from roundpen.session.settings import SessionOptions

#: Of these settings, only the names of the variables are on record.
NOT_RECORDED = ("env", "build_args")


class Run:
    """A recorded run, as `load_run` returns it. To go on with it, pass its `path` to `Agent.session(resume=...)`.

    Attributes:
        path: The run's folder.
        run_id: The run's id.
        status: The status of its last task, or "running", or "interrupted" if its process died.
        usage: Tokens and cost of all its tasks, including sub-agents.
        updated_at: When its record was last added to.
        parent: The id of the run that it was branched from or repairs, if there is one.
        at_turn: For a branch, how many turns it took over from its parent. They are not in its `usage`.
    """

    def __init__(self, bundle: RunBundle) -> None:
        self._bundle, manifest = bundle, bundle.manifest
        self.path: Path = bundle.path
        self.run_id: str = manifest.run_id
        self.status: str = manifest.status
        self.usage: Usage = manifest.usage
        self.parent: str | None = manifest.parent
        self.at_turn: int | None = manifest.at_turn
        journal = bundle.file(JOURNAL)
        self.updated_at: datetime = (
            datetime.fromtimestamp(journal.stat().st_mtime, UTC) if journal else manifest.started_at
        )

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.status!r})"

    @cached_property
    def task(self) -> str | None:
        """Its first task, or None if it has had none."""
        return next((event.task for event in self.events() if isinstance(event, RunStarted)), None)

    @property
    def answer(self) -> str | None:
        """The answer to its last task, or None if that has none."""
        root = read_transcript(self.events())
        return root.end.answer if root and root.end else None

    @property
    def claims(self) -> list[Claim]:
        """The figures of its last task, with their sources, as in `RunResult`. A redacted record has none."""
        root = read_transcript(events_with_claims(self._bundle))
        return list(root.end.claims or ()) if root and root.end else []

    @property
    def files(self) -> list[Path]:
        """The latest version of each output, in the run's folder."""
        return list(self._bundle.artifacts.values())

    def events(self) -> Iterator[Event]:
        """Read the run's events.

        Returns:
            Every event but streamed text, in order.

        Raises:
            SetupError: The record is damaged.
        """
        return self._bundle.events()

    def write_report(self, output: StrPath | None = None, *, brief: bool = False) -> Path:
        """Write the run as one HTML page.

        Args:
            output: The file, or a folder for it. The default is `report.html` in the run's folder, or `brief.html`.
            brief: Write the page for the person who asked: the question, the answer, the outputs and the data that
                they came from, with no code.

        Returns:
            The page's path.

        Raises:
            SetupError: The record is damaged, the page cannot be written there, or a brief's run was redacted.
        """
        from roundpen.report.brief import BRIEF, render_brief
        from roundpen.report.html import render_report

        render, name = (render_brief, BRIEF) if brief else (render_report, PAGE)
        return save_page(render(self._bundle), self.path, Path(output) if output else None, name)

    def export(
        self,
        format: ExportFormat = "notebook",
        output: StrPath | None = None,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        sandbox: CodeExecToolProvider | None = None,
        trust: bool = False,
    ) -> Path:
        """Write the run in another program's format. It needs no `await`, and works in Jupyter.

        A script is first run in a fresh sandbox. What you should know of it comes as a `RoundpenWarning`.

        Args:
            format: "notebook" for Jupyter, "script" for plain Python with only the steps that the outputs need, or
                "atif" for a trajectory that Harbor reads.
            output: The file, or a folder for it. The default is the run's name, in the current folder.
            input_files: For a script: where the run's inputs are, if they have moved.
            sandbox: For a script: the sandbox to run it in. The default is one with the recorded settings.
            trust: For a script: as for `replay`.

        Returns:
            The file's path.

        Raises:
            SetupError: The run was redacted or never started a task, or the file cannot be written there. For a
                script, also as for `replay`.
            RoundpenError: The script's outputs are not the recorded ones. It is written all the same.
        """

        def render_script(bundle: RunBundle, root: Transcript, path: Path) -> Export:
            from roundpen.recording.script.export import ScriptExport

            script = ScriptExport(bundle, root, path.name)
            provider = sandbox or self._recorded_sandboxes(root, trust or bundle.is_own)[root.path]
            with anyio.from_thread.start_blocking_portal() as portal:
                return portal.call(script.make, provider, input_files)

        return export(self._bundle, format, Path(output) if output else None, render_script)

    async def replay(
        self,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        output_dir: StrPath | None = None,
        sandbox: CodeExecToolProvider | None = None,
        trust: bool = False,
        on_call: Callable[[Redone], object] | None = None,
        call_tools: Agent | None = None,
        repair: Agent | None = None,
        runs_dir: StrPath | None = None,
    ) -> Replay:
        """Run the recorded code again in a fresh sandbox, with no model, and compare what comes out.

        Args:
            input_files: New data. Each file stands in for the recorded input of the same name, or else for the
                only one with its suffix.
            output_dir: The folder for the outputs. Without one, they are compared and then dropped.
            sandbox: The sandbox to use. The default is one with the recorded settings.
            trust: Allow the settings of a run that was copied or edited, even if they reach beyond the sandbox.
            on_call: A function that gets each call once it has run again.
            call_tools: An agent whose tools are really called, where a cell makes a call that is not on record.
            repair: An agent, whose model then mends the first step that fails, and rewrites what is stale and the
                answer. The steps run in its sandbox, and are recorded as a new run.
            runs_dir: The folder for that new run. The default is the one that holds this run.

        Returns:
            How each call and each output compares with the record.

        Raises:
            SetupError: The run was redacted or ran no code, an input is missing or has changed, or the run's
                settings need `trust`.
        """
        if repair is not None:
            if sandbox or call_tools or not isinstance(repair, Agent):
                raise SetupError(
                    "repair takes an Agent, and uses its sandbox and tools. Pass no sandbox or call_tools."
                )
            options = SessionOptions(input_files=input_files, output_dir=output_dir, runs_dir=runs_dir)
            session, recorder = await anyio.to_thread.run_sync(
                build_repair, repair, options, self._bundle, on_call
            )
            async with session:
                await recorder.repair(session)
            return recorder.result
        root = await anyio.to_thread.run_sync(transcript_to_replay, self._bundle)
        recorded = {} if sandbox else self._recorded_sandboxes(root, trust or self._bundle.is_own)
        return await replay(
            self._bundle,
            root,
            lambda agent: sandbox or recorded[agent.path],
            input_files=input_files,
            output_dir=output_dir,
            on_call=on_call,
            call_tools=call_tools,
        )

    def replay_sync(
        self,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        output_dir: StrPath | None = None,
        sandbox: CodeExecToolProvider | None = None,
        trust: bool = False,
        call_tools: Agent | None = None,
        repair: Agent | None = None,
        runs_dir: StrPath | None = None,
    ) -> Replay:
        """Do `replay` with no `await`. It works in a script and in Jupyter.

        Args:
            input_files: As for `replay`.
            output_dir: As for `replay`.
            sandbox: As for `replay`.
            trust: As for `replay`.
            call_tools: As for `replay`.
            repair: As for `replay`.
            runs_dir: As for `replay`.

        Returns:
            How each call and each output compares with the record.

        Raises:
            SetupError: As for `replay`.
        """
        work = partial(
            self.replay,
            input_files=input_files,
            output_dir=output_dir,
            sandbox=sandbox,
            trust=trust,
            call_tools=call_tools,
            repair=repair,
            runs_dir=runs_dir,
        )
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(work)

    def undo(self) -> str:
        """Take back the last task. A resume then has the conversation, files and variables from before it.

        Cells that you ran since are undone too. The outputs are moved aside in the output folder, and
        the versions before them come back. Files that you added are kept,
        and what the task spent still counts. The record keeps the task and its outputs.

        Returns:
            The task that was undone.

        Raises:
            SetupError: The run has no task, was redacted, or is open in a session.
        """
        task = undo_last_task(self.path)
        self._bundle = RunBundle.open(self.path)
        self.status = self._bundle.manifest.status
        return task

    def delete(self) -> None:
        """Remove the run's folder, with the outputs in it. Copies in an output folder stay.

        Raises:
            SetupError: The run is open in a session.
        """
        with closing(BundleWriter(self.path, Redactor("none"))) as writer:
            writer.reopen()
            shutil.rmtree(self.path)

    def _recorded_sandboxes(self, root: Transcript, is_trusted: bool) -> dict[str, CodeExecToolProvider]:
        tables = {
            each.path: {**each.start.settings, "backend": each.start.backend}
            for each in root.walk()
            if each.start.sandbox is not None
        }
        if not is_trusted:
            concerns = {key: value for table in tables.values() for key, value in sandbox_concerns(table)}
            refuse(concerns, "To allow that, add --trust. Or choose a sandbox with --sandbox.")
        config = (self._bundle.manifest.request or {}).get("config")
        configured = build_sandbox(load_config(config)) if is_trusted and isinstance(config, dict) else None

        def provider(table: dict[str, object]) -> CodeExecToolProvider:
            if configured and table == tables[root.path]:
                return configured
            if table.keys() & NOT_RECORDED:
                text = "The values of the sandbox's variables are not on record. To set them, pass a --sandbox profile."
                warnings.warn(text, RoundpenWarning, stacklevel=2)
            return load_sandbox({key: value for key, value in table.items() if key not in NOT_RECORDED})

        return {path: provider(table) for path, table in tables.items()}


def load_run(path: StrPath) -> Run:
    """Open a recorded run, which may have finished, been killed or still be running.

    Args:
        path: The run's folder, such as `result.run_dir`.

    Returns:
        The run.

    Raises:
        SetupError: The folder holds no run, or a damaged one, or one from a newer version of Roundpen.

    Example:
        ```python
        from roundpen import load_run

        result = agent.run_sync("Total the sales.", input_files="sales.csv", runs_dir="runs")
        run = load_run(result.run_dir)
        print(run.status, run.write_report())
        ```
    """
    return Run(RunBundle.open(path))


def list_runs(runs_dir: StrPath = "runs") -> list[Run]:
    """List the recorded runs in a folder. One that cannot be opened gives a `RoundpenWarning`, and is left out.

    Args:
        runs_dir: The folder.

    Returns:
        The runs, with the one that was last worked on first.
    """
    runs = []
    for manifest in Path(runs_dir).expanduser().glob(f"[!.]*/{MANIFEST}"):
        try:
            runs.append(load_run(manifest.parent))
        except SetupError as error:
            warnings.warn(str(error), RoundpenWarning, stacklevel=2)
    return sorted(runs, key=lambda run: (run.updated_at, run.run_id), reverse=True)
