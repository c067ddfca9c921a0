"""Finding out which call wrote which file."""

import os
from contextlib import suppress

from roundpen.agent.result import RunResult
from roundpen.agent.state import State
from roundpen.core.errors import SandboxError
from roundpen.core.events import FilesWritten
from roundpen.core.messages import ToolCall
from roundpen.core.tools import ToolResult
from roundpen.runs.allowance import Allowance
from roundpen.runs.manifest import Writer
from roundpen.sandbox.places import SandboxFiles, Snapshot


class Provenance:
    """Lists the root's workspace after each call. `writers` has the last to write each path, where it is known."""

    def __init__(self) -> None:
        self.writers: dict[str, Writer] = {}
        self.seen: Snapshot | None = None
        self._allowance = Allowance()

    def take_in(self, event: FilesWritten) -> None:
        writer = Writer(agent=event.agent, turn=event.turn, tool=event.tool, call_id=event.call_id)
        self.writers.update(dict.fromkeys(event.paths, writer))

    async def after_call(self, root: State, call: ToolCall, result: ToolResult) -> None:
        if root.sandbox is None or call.name in ("read_file", "view_image"):
            return
        if not self._allowance.has_room:
            # This call may have written anything, and no answer beats a wrong one.
            self.writers, self.seen = {}, None
            return
        with self._allowance.waiting(), suppress(SandboxError, OSError):
            now = await SandboxFiles(root.sandbox.seat).snapshot()
            before, self.seen = now if self.seen is None else self.seen, now
            paths = {
                path for path, entry in now.items() if entry.kind == "file" and entry != before.get(path)
            }
            if isinstance(result.metadata, RunResult):  # a call beside this one may have seen them first
                paths.update(map(os.fspath, result.metadata.files))
            if paths:
                root.emit(
                    FilesWritten, turn=root.run.turn, tool=call.name, call_id=call.id, paths=sorted(paths)
                )
