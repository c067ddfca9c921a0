"""Answering a cell's calls from the record, when a resume, a branch or a replay runs that cell again.

A call is known by its tool and its arguments, so threads may come in another order. Calls that are the same get
their recorded results in turn.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio

from roundpen.core.events import Stub
from roundpen.runs.bundle import RunBundle
from roundpen.runs.stored_values import BY_HASH, load_files, load_value
from roundpen.runs.transcript import Call
from roundpen.sandbox.bridge import Answer, Bridge, Job, Request
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.cell_calls import INTERRUPTED, CellCalls

WHY_NOT_STORED = "An API key was in it, it was too large, or the record is damaged."


class RecordedCalls(Bridge):
    """The recorded `calls` of one cell. Another call is an error, unless there is `live` to run it.

    `redo_child` runs the code of a sub-agent again, for one that changed the cell's own files. `problems` has a
    sentence on each way in which the record fell short.
    """

    def __init__(
        self,
        bundle: RunBundle,
        calls: Sequence[Call],
        stubs: Sequence[Stub],
        sandbox: Sandbox,
        redo_child: Callable[[Call], Awaitable[None]],
        live: CellCalls | None = None,
    ) -> None:
        super().__init__(live.stubs if live else stubs)
        self.problems: list[str] = []
        self._bundle, self._sandbox, self._redo_child, self._live = bundle, sandbox, redo_child, live
        self._one_child_at_a_time = anyio.Lock()
        self._unused: dict[str | None, deque[Call]] = defaultdict(deque)
        #: For each tool, how many calls that ran the cell has yet to make again.
        self._not_repeated = Counter(call.request.name for call in calls if call.has_run)
        for call in calls:
            self._unused[call.start.fingerprint if call.start else None].append(call)

    def accept(self, requests: Sequence[Request]) -> list[Job]:
        found = [self._take(request) for request in requests]
        return [
            partial(self._repeat, call) if call and call.has_ended else self._job_for_new(request, call)
            for request, call in zip(requests, found, strict=True)
        ]

    def notes(self, *, has_failed: bool) -> list[str]:
        names = ", ".join(sorted(+self._not_repeated))
        unused = f"This cell had made calls of {names} that it did not make this time. They have had their effects."
        return [unused * bool(names), *super().notes(has_failed=has_failed)]

    def _take(self, request: Request) -> Call | None:
        if not (same := self._unused.get(request.fingerprint)):
            return None
        self._not_repeated[same[0].request.name] -= same[0].has_run
        return same.popleft()

    def _job_for_new(self, request: Request, unfinished: Call | None) -> Job:
        if self._live:
            return self._live.job_for(request)
        if unfinished:
            return partial(_error, INTERRUPTED)
        return self._refusal(
            f"A call of {request.name} was not made, because the record has no result for it: its arguments or "
            "its inputs differ from those of the recorded calls."
        )

    def _note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def _refusal(self, problem: str) -> Job:
        self._note(problem)
        return partial(_error, problem)

    async def _repeat(self, call: Call) -> Answer:
        end = call.end
        assert end
        if call.child and call.child.start.handoff == "shared":
            async with self._one_child_at_a_time:
                await self._redo_child(call)
        elif call.child and call.child.end and call.child.end.files:
            self.problems += await put_files_back(self._bundle, call, self._sandbox)
        elif end.used_sandbox:
            self._note(
                f"{call.request.name} was not called again, so what it did in the sandbox may be missing."
            )
        if (data := await self._load(end.stored_value)) is not None:
            return Answer.value([data], has_failed=end.outcome != "ok")
        if end.outcome != "ok" and end.stored_value is None:
            return Answer.error(end.result.content, is_invalid=end.outcome == "invalid")
        name = call.request.name
        return await self._refusal(
            f"A call of {name} is not repeated, and its result is not on record. {WHY_NOT_STORED}"
        )()

    async def _load(self, stored: str | None) -> bytes | None:
        load = partial(load_value, self._bundle, stored)
        return await anyio.to_thread.run_sync(load) if stored and stored.startswith(BY_HASH) else load()


class InterruptedCalls(RecordedCalls):
    """For a cell that was cut short. A call that was under way goes on under its id, and later ones are run."""

    def notes(self, *, has_failed: bool) -> list[str]:
        return [*self.problems, *super().notes(has_failed=has_failed)]

    def _job_for_new(self, request: Request, unfinished: Call | None) -> Job:
        if self._live is None:
            return super()._job_for_new(request, unfinished)
        # Threads may overtake each other, but one thread has to make its finished calls before any new one.
        if not unfinished and request.is_main_thread and self._not_repeated[self._live.tool_name(request)]:
            return self._refusal(
                f"A call of {request.name} was not made. The cell was interrupted and is being run again, and "
                "before that it had called this tool with other arguments, so this might do the same thing twice."
            )
        return self._live.job_for(request, unfinished.request.id if unfinished else None)


async def put_files_back(bundle: RunBundle, call: Call, sandbox: Sandbox) -> list[str]:
    """Write the recorded files of a call to the sandbox. Returns a sentence if that fails."""
    name = call.child.name if call.child else call.request.name
    files = await anyio.to_thread.run_sync(load_files, bundle, call.end.stored_files if call.end else None)
    if files is None:
        return [f"The files of {name} are not on record. {WHY_NOT_STORED}"]
    try:
        for path, content in files.items():
            await sandbox.write_file_bytes(path, content)
    except (OSError, ValueError) as error:
        return [f"The files of {name} could not be put back: {error}."]
    return []


async def _error(text: str) -> Answer:
    return Answer.error(text)
