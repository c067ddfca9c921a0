"""The inputs of a recorded run: listed for its manifest, and found again for a resume or a replay.

A path in a bundle is used only if its file has the recorded contents.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import anyio

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath
from roundpen.runs.bundle import RunBundle, sha256_of
from roundpen.runs.manifest import InputFile, is_relative
from roundpen.sandbox.files.plans import TransferPlan, plan_for_host
from roundpen.sandbox.files.systems import Entry, HostFiles, Snapshot
from roundpen.sandbox.files.transfer import copy, upload
from roundpen.sandbox.results import Transfer
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.io import HostIO, PreparedSandbox

#: An input's path on the host, and its entry in the workspace.
Item = tuple[str, Entry]


class RecordedInputs(HostIO):
    """The IO of a recorded session, which remembers the inputs that it has planned.

    `by_turn` holds them by the number of turns that the root agent had taken when it was given them. Those
    under 0 are uploaded when the sandbox opens, and the others by `upload_later`.
    """

    def __init__(
        self,
        provider: CodeExecToolProvider | None,
        input_files: StrPath | Iterable[StrPath] | None,
        output_dir: StrPath | None,
    ) -> None:
        super().__init__(provider, input_files, output_dir, is_recorded=True)
        self.by_turn: dict[int, list[Item]] = defaultdict(list)

    async def given(self) -> TransferPlan:
        """The inputs that this session was given."""
        return await super().plan()

    async def plan(self) -> TransferPlan:
        given = await self.given()
        for turns, item in await anyio.to_thread.run_sync(lambda: list(self._schedule(given.items))):
            self.by_turn[turns].append(item)
        return replace(given, items=self.by_turn[0])

    async def upload_later(self, turns: int, sandbox: Sandbox, *, skip: Collection[str] = ()) -> None:
        """Upload the inputs that were added after this many turns, if there are any, other than those in `skip`."""
        if turns and (items := [item for item in self.by_turn.get(turns, ()) if item[1].path not in skip]):
            await upload(TransferPlan(items), HostFiles(), sandbox.files)

    def unchanged_in(self, workspace: Snapshot) -> Snapshot:
        """The entries of the later inputs that are still as they were uploaded, and so are no outputs."""
        return {
            entry.path: now
            for _, (_, entry) in self._later()
            if (now := workspace.get(entry.path)) and is_same_version(now, entry)
        }

    def for_manifest(self, opened: PreparedSandbox) -> dict[str, tuple[InputFile, ...]]:
        """The manifest's fields for the inputs. This blocks, since it reads those that were added later."""
        later = [
            file for turns, items in self.by_turn.items() if turns for file in list_added(items, turns)[0]
        ]
        empty = [folder for turns, items in self.by_turn.items() for folder in _empty_folders(items, turns)]
        return {"inputs": (*list_inputs(opened, self._digests), *later), "empty_input_folders": tuple(empty)}

    def _schedule(self, given: list[Item]) -> Iterator[tuple[int, Item]]:
        return ((0, item) for item in given)

    def _later(self) -> Iterator[tuple[int, Item]]:
        return ((turns, item) for turns, items in self.by_turn.items() if turns for item in items)


class SameInputs(RecordedInputs):
    """The inputs that a bundle lists. `input_files` says where they are now, if they have moved.

    Any other given file is added after `turns_so_far` turns, and is listed in `added`.
    """

    def __init__(
        self,
        provider: CodeExecToolProvider | None,
        bundle: RunBundle,
        input_files: StrPath | Iterable[StrPath] | None,
        output_dir: StrPath | None,
    ) -> None:
        super().__init__(provider, input_files, output_dir)
        self.manifest, self.turns_so_far = bundle.manifest, 0
        self.added: list[Entry] = []
        self._is_own = bundle.is_own

    @property
    def recorded(self) -> tuple[InputFile, ...]:
        return (*self.manifest.inputs, *self.manifest.empty_input_folders)

    def not_on_record(self, given: list[Item]) -> list[Item]:
        """The given items that are neither recorded inputs nor the run's own outputs. This blocks."""
        known = {path for file in self.recorded for path in _with_parents(file.path)}
        outputs = {file.path: file.sha256 for file in self.manifest.outputs}

        def is_output(source: str, entry: Entry) -> bool:
            return entry.kind == "file" and entry.path in outputs and sha256_of(source) == outputs[entry.path]

        return [item for item in given if item[1].path not in known and not is_output(*item)]

    def differ_from_record(self) -> bool:
        """Whether the planned files have other names or contents than the recorded ones. This blocks."""
        items = (item for items in self.by_turn.values() for item in items)
        planned = {entry.path: sha256_of(source) for source, entry in items if entry.kind == "file"}
        return planned != {file.path: file.sha256 for file in self.manifest.inputs}

    async def hand_over_recorded(self, outputs: TransferPlan, given: TransferPlan) -> Transfer | None:
        """Copy files of the host to the output folder, as a sandbox's are. None if there is no such folder."""
        if self._output_dir is None:
            return None
        inputs = [file.source for file in self.manifest.inputs if file.source]
        inputs += [source for source, _ in given.items]
        mounts = map(str, self._provider.resolved_mounts().values()) if self._provider else ()
        plan = await anyio.to_thread.run_sync(plan_for_host, outputs, self._output_dir, inputs, mounts, True)
        return await copy(plan, HostFiles(), HostFiles())

    def _may_wait(self, plan: TransferPlan) -> TransferPlan:
        """None may, as recorded code is about to run on them."""
        return TransferPlan()

    def _schedule(self, given: list[Item]) -> Iterator[tuple[int, Item]]:
        moved = {entry.path: source for source, entry in given}
        yield from self._folders()
        for file in self.manifest.inputs:
            yield file.after_turns, verified(file, moved.get(file.path) or self._source_of(file))
        for source, entry in self.not_on_record(given):
            self.added.append(entry)
            yield self.turns_so_far, (source, entry)

    def _source_of(self, file: InputFile) -> str | None:
        """Only a hash shows that whoever made the bundle had the file. A size and a time can be guessed."""
        return file.source if file.sha256 or self._is_own else None

    def _folders(self) -> Iterator[tuple[int, Item]]:
        for folder in self.manifest.empty_input_folders:
            if is_relative(folder.path):
                yield folder.after_turns, ("", Entry(folder.path, "folder"))


class NewInputs(SameInputs):
    """Each given file or folder stands in for the recorded one of its name, or else the only one of its kind."""

    def _schedule(self, given: list[Item]) -> Iterator[tuple[int, Item]]:
        old = {top_of(file.path) for file in self.recorded}
        new = {top_of(entry.path) for _, entry in given}
        names = {name: _stands_in_for(name, old - new, new - old) for name in new - old}
        turns = {top_of(file.path): file.after_turns for file in reversed(self.manifest.inputs)}
        yield from self._folders()
        for source, entry in given:
            top = top_of(entry.path)
            name = names.get(top, top)
            yield turns.get(name, 0), (source, entry._replace(path=name + entry.path[len(top) :]))
        replaced = {*new, *names.values()}
        for file in self.manifest.inputs:
            if top_of(file.path) not in replaced:
                yield file.after_turns, verified(file, self._source_of(file))


def list_inputs(opened: PreparedSandbox, digests: Mapping[str, str] | None = None) -> tuple[InputFile, ...]:
    """The files that a sandbox starts with. Without the `digests` from their copy, this blocks to read them all."""
    on_host = opened.sandbox.files.originals if opened.sandbox else set()
    copy = opened.sandbox.background_copy if opened.sandbox else None

    def version_of(source: str) -> dict[str, Any]:
        if source not in on_host:
            return {}
        if digests is None:
            return {"source": source, "sha256": sha256_of(source)}
        if copy and source not in digests:
            return {"source": source, "mtime_ns": copy.inputs[source].entry.mtime_ns}
        return {"source": source, "sha256": digests[source]}

    return tuple(
        InputFile(path=file.path, size=file.size, **version_of(file.source)) for file in opened.inputs.files
    )


def list_added(items: Sequence[Item], turns: int) -> tuple[list[InputFile], list[InputFile]]:
    """The files and the empty folders that were added after so many turns. This blocks, since it reads the files."""
    files = [
        InputFile(
            path=entry.path, size=entry.size, sha256=sha256_of(source), source=source, after_turns=turns
        )
        for source, entry in items
        if entry.kind == "file"
    ]
    return files, _empty_folders(items, turns)


def _empty_folders(items: Sequence[Item], turns: int) -> list[InputFile]:
    parents = {os.path.dirname(entry.path) for _, entry in items}
    folders = (entry.path for _, entry in items if entry.kind == "folder")
    return [InputFile(path=path, size=0, after_turns=turns) for path in folders if path not in parents]


def is_same_version(first: Entry, second: Entry) -> bool:
    """A transfer keeps a file's time of modification, so a copy that has not changed since still has it."""
    return (first.size, first.mtime_ns) == (second.size, second.mtime_ns)


def entry_for(source: StrPath, name: str) -> Entry:
    status = os.stat(source)
    return Entry(name, "file", status.st_size, status.st_mode & 0o777, status.st_mtime_ns)


def top_of(path: str) -> str:
    return path.partition("/")[0]


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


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


def verified(file: InputFile, source: str | None) -> Item:
    """A recorded input at `source`, which must have its recorded contents. This blocks."""
    if not (source and is_relative(file.path) and os.path.isfile(source)):
        where = f" at {source!r}" if source else ""
        raise SetupError(
            f"The input {file.path!r} is not found{where}. Say where it is, with -i or input_files."
        )
    entry = entry_for(source, file.path)
    if entry.size != file.size or (
        sha256_of(source) != file.sha256 if file.sha256 else entry.mtime_ns != file.mtime_ns
    ):
        raise SetupError(
            f"The input {source!r} has changed since the run. Put it back, give the new file another name, or "
            "redo the analysis on the new data: roundpen replay RUN -i PATH"
        )
    return source, entry
