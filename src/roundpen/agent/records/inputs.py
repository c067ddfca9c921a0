"""A recorded run's inputs, found again. A path in a bundle is used only if its file has the recorded contents."""

import os
from collections.abc import Iterable, Sequence

import anyio

from roundpen.agent.exchange import HostExchange
from roundpen.core.errors import SetupError
from roundpen.runs.bundle import sha256_of
from roundpen.runs.manifest import InputFile, is_relative
from roundpen.sandbox.places import Entry
from roundpen.sandbox.plans import Plan
from roundpen.sandbox.provider import CodeExecToolProvider
from roundpen.sandbox.sandbox import StrPath


class SameInputs(HostExchange):
    """The recorded files and no others. `input_files` says where they are now, if they have moved."""

    def __init__(
        self,
        provider: CodeExecToolProvider | None,
        recorded: Sequence[InputFile],
        input_files: StrPath | Iterable[StrPath] | None,
        output_dir: StrPath | None,
    ) -> None:
        super().__init__(provider, input_files, output_dir, is_recorded=True)
        self._recorded = recorded

    async def plan(self) -> Plan:
        given = {entry.path: source for source, entry in (await super().plan()).items}
        return Plan(await anyio.to_thread.run_sync(_verified, self._recorded, given))


class NewInputs(SameInputs):
    """Each given file or folder stands in for the recorded one of its name, or else the only one of its kind."""

    async def plan(self) -> Plan:
        given = await HostExchange.plan(self)
        old = {_top(file.path) for file in self._recorded}
        new = {_top(entry.path) for _, entry in given.items}
        names = {name: _stands_in_for(name, old - new, new - old) for name in new - old}
        items = [
            (source, entry._replace(path=names.get(top := _top(entry.path), top) + entry.path[len(top) :]))
            for source, entry in given.items
        ]
        kept = [file for file in self._recorded if _top(file.path) not in {*new, *names.values()}]
        return Plan(items + await anyio.to_thread.run_sync(_verified, kept, {}), given.omitted)


def _stands_in_for(name: str, unclaimed: set[str], unplaced: set[str]) -> str:
    suffix = os.path.splitext(name)[1].lower()
    old, new = (
        [each for each in names if os.path.splitext(each)[1].lower() == suffix]
        for names in (unclaimed, unplaced)
    )
    if len(old) == len(new) == 1 and is_relative(old[0]):
        return old[0]
    if unclaimed:
        candidates = ", ".join(map(repr, sorted(old or unclaimed)[:10]))
        raise SetupError(
            f"The recorded code reads {candidates}, and it is not clear which of those {name!r} stands in for. "
            "Give it that name."
        )
    return name


def _top(path: str) -> str:
    return path.partition("/")[0]


def _verified(recorded: Sequence[InputFile], moved: dict[str, str]) -> list[tuple[str, Entry]]:
    items = []
    for file in recorded:
        source = moved.get(file.path) or file.source
        if not (source and is_relative(file.path) and os.path.isfile(source)):
            where = f" at {source!r}" if source else ""
            raise SetupError(
                f"The input {file.path!r} is not found{where}. Say where it is, with -i or input_files."
            )
        status = os.stat(source)
        if status.st_size != file.size or sha256_of(source) != file.sha256:
            raise SetupError(
                f"The input {source!r} has changed since the run. Put it back, or redo the analysis on the new "
                "data: roundpen replay RUN -i PATH"
            )
        items.append(
            (source, Entry(file.path, "file", file.size, status.st_mode & 0o777, status.st_mtime_ns))
        )
    return items
