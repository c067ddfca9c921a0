"""Which files of a replay on new data still hold results from the old."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import deepcopy

from roundpen.core.messages import ToolCall
from roundpen.recording.comparison import Verdict
from roundpen.recording.stale.effects import names_any
from roundpen.recording.stale.tracker import Dependencies, OldResults
from roundpen.runs.transcript import Transcript
from roundpen.sandbox.sandbox import Sandbox


class StaleFiles:
    """A call is stale if it holds a copied result, or uses a variable or a file that is stale.

    So is all that it writes, and any file that a call types.
    """

    def __init__(self, old: OldResults) -> None:
        self.old = old
        #: By their paths in the sandbox that they were written in.
        self._verdicts: dict[str, Verdict] = {}
        #: The files whose text a call has typed. It may be a later call that writes them.
        self._typed: set[str] = set()
        self._kernels: dict[str, Dependencies] = {}

    def verdict_of(self, output: str) -> Verdict | None:
        """A sub-agent's file arrives in a folder of its caller's workspace."""
        found = (verdict for path, verdict in self._verdicts.items() if f"/{output}".endswith(f"/{path}"))
        return next(found, None)

    @asynccontextmanager
    async def watching(self, agent: Transcript, call: ToolCall, sandbox: Sandbox) -> AsyncIterator[bool]:
        """Run a call in this block. Yields whether it is stale."""
        stale, old = self._kernel_of(agent), self.old.held_by(call)
        stale.files, effects = set(self._verdicts), stale.effects_of(call)
        is_stale = bool(old.copied) or stale.are_used_by(effects)
        stale.note_run(effects)
        if is_stale:
            stale.add(effects, ())
        self._typed.update(old.typed)
        if not (is_stale or self._typed or self._verdicts):
            yield False
            return
        before = await sandbox.files.snapshot()
        yield is_stale
        written = set[str]()
        for path, entry in (await sandbox.files.snapshot()).items():
            if entry.kind == "file" and entry != before.get(path):
                name = path.rpartition("/")[2]
                if typed := {each for each in self._typed if names_any([each], [name])}:
                    self._verdicts[path] = "typed"
                    written |= typed
                elif is_stale:
                    self._verdicts[path] = "stale"
                elif names_any(effects.saves, [name]):
                    self._verdicts.pop(path, None)
        self._typed -= written

    def _kernel_of(self, agent: Transcript) -> Dependencies:
        if agent.path not in self._kernels:
            parent = self._kernels.get(agent.path.rpartition("/")[0])
            self._kernels[agent.path] = (
                deepcopy(parent) if parent and agent.start.handoff != "own" else Dependencies()
            )
        return self._kernels[agent.path]
