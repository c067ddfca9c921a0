"""How the tables of new inputs differ from those that a run was recorded with. They are read in the sandbox."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import anyio

from roundpen.core.errors import SetupError
from roundpen.core.events import MessageAdded
from roundpen.core.text import clip
from roundpen.recording.inputs import Item, verified
from roundpen.runs.bundle import RunBundle, sha256_of
from roundpen.runs.manifest import InputFile
from roundpen.runs.transcript import Transcript
from roundpen.sandbox.files.plans import TransferPlan
from roundpen.sandbox.files.systems import HostFiles
from roundpen.sandbox.files.transfer import copy
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.inputs.profile import table_label
from roundpen.session.inputs.profiling import Profile, profile_tables
from roundpen.session.inputs.read_back import Table, entries_in, tables_in

MAX_SENTENCES = 30
MAX_LIST = 1000
_SIZE = re.compile(r" \([\d.,]+ \w*B\)")


@dataclass(frozen=True)
class InputChanges:
    """How the inputs differ, in `sentences`.

    `then` is what the recorded run's model was told of the changed files, and `now` has the same figures for today's.
    """

    sentences: list[str]
    then: str
    now: str


async def compare_inputs(
    bundle: RunBundle,
    root: Transcript,
    turns: int,
    items: Sequence[Item],
    sandbox: Sandbox,
    *,
    shows_values: bool = True,
) -> InputChanges:
    """Compare `items`, which are in the sandbox, with the inputs that the run was given after so many turns."""
    recorded = {file.path: file for file in bundle.manifest.inputs if file.after_turns == turns}
    changed = await anyio.to_thread.run_sync(_changed, items, recorded)
    gone = sorted(recorded.keys() - {entry.path for _, entry in items})
    profile = await profile_tables(changed, sandbox, shows_values)
    messages = (each for each in root.timeline if isinstance(each, MessageAdded))
    told = (each.message.content for each in messages if each.action or each.message.role == "system")
    entries = [entry for text in told for entry in entries_in(text)]
    new, old = _tables(profile), tables_in(entries)

    # The record describes the old tables, unless they were many or the model was not told of them.
    described = {file.path for file in changed if _of(file, old) and _of(file, new).keys() <= old.keys()}
    wanted = {path for table in profile.tables for path in table.paths} - described
    old |= await _profile_again([recorded[path] for path in wanted & recorded.keys()], sandbox, shows_values)

    reasons = {problem.path: problem.reason for problem in profile.problems}
    sentences = [
        sentence
        for file in changed
        for sentence in _about_file(file, file.path in recorded, _of(file, old), _of(file, new), reasons)
    ]
    sentences += [f"{table_label(path, '')} is gone." for path in gone]
    if (more := len(sentences) - MAX_SENTENCES) > 0:
        sentences[MAX_SENTENCES:] = [f"{more:,} more tables or files have changed."]
    labels = tuple(f"- {table_label(path, '')}" for path in (*gone, *(file.path for file in changed)))
    is_changed = (
        entry.startswith(labels) or (labels and "with the same columns" in entry) for entry in entries
    )
    then = compress(entries, is_changed)
    now = (f"{table.rows} {table.width} {table.columns}" for table in profile.tables)
    return InputChanges(sentences, _SIZE.sub("", "\n".join(then)), "\n".join(now))


def _changed(items: Sequence[Item], recorded: Mapping[str, InputFile]) -> list[CopiedFile]:
    return [
        CopiedFile(source, entry.path, entry.size)
        for source, entry in items
        if entry.kind == "file"
        and (entry.path not in recorded or recorded[entry.path].sha256 != sha256_of(source))
    ]


def _tables(profile: Profile, folder: str = "") -> dict[str, Table]:
    """Each table by its label. `folder` is taken off the paths."""
    return {
        table_label(name.removeprefix(folder), table.part): Table(
            {column: kind for column, kind, _ in table.columns},
            table.line.replace(folder, "") if name == table.names[0] else None,
        )
        for table in profile.tables
        for name in (*table.names, *table.unread)
    }


def _of(file: CopiedFile, tables: Mapping[str, Table]) -> dict[str, Table]:
    """The tables in a file: itself, its sheets, or the members of an archive."""
    start = re.compile(rf"['\"]?{re.escape(file.path)}(?:$|['\"\[/:])")
    return {label: table for label, table in tables.items() if start.match(label)}


async def _profile_again(
    files: Sequence[InputFile], sandbox: Sandbox, shows_values: bool
) -> dict[str, Table]:
    """Profile those of the recorded inputs that are still on the host, outside the workspace."""
    folder, items = f"{sandbox.scratch}/recorded-{secrets.token_hex(4)}", []
    for file in files:
        with suppress(SetupError):
            source, entry = await anyio.to_thread.run_sync(verified, file, file.source)
            items.append((source, entry._replace(path=f"{folder}/{entry.path}")))
    if not items:
        return {}
    try:
        copied = await copy(TransferPlan(items), HostFiles(), sandbox.files)
        return _tables(await profile_tables(copied.files, sandbox, shows_values), f"{folder}/")
    finally:
        await sandbox.files.remove(folder)


def _about_file(
    file: CopiedFile,
    is_recorded: bool,
    old: Mapping[str, Table],
    new: Mapping[str, Table],
    reasons: Mapping[str, str],
) -> Iterator[str]:
    name = table_label(file.path, "")
    if not is_recorded:
        yield f"{name} is a new file."
    elif not new:
        reason = reasons.get(file.path, "no table was found in it") if old or file.path in reasons else None
        yield f"{name} has changed{f', and its columns could not be read: {reason}' if reason else ''}."
    elif not old:
        yield f"{name} has changed. Its old columns are not on record, and the old file is gone."
    else:
        for label in {**old, **new}:
            if label in old and label in new:
                yield _about_table(label, old[label], new[label])
            else:
                yield f"The table {label} is {'new' if label in new else 'gone'}."


def _about_table(label: str, old: Table, new: Table) -> str:
    before, now = old.columns, new.columns
    both = [name for name in before if name in now]
    lists = {
        "Columns that are gone": [f"{name!r} ({kind})" for name, kind in before.items() if name not in now],
        "New columns": [f"{name!r} ({kind})" for name, kind in now.items() if name not in before],
        "Other types": [
            f"{name!r} was {before[name]} and is {now[name]}" for name in both if before[name] != now[name]
        ],
    }
    facts = [f"{title}: {clip(', '.join(items), MAX_LIST)}." for title, items in lists.items() if items]
    if both != [name for name in now if name in before]:
        facts.append("The columns are in another order.")
    opening = (
        f"{label} has changed." if facts else f"{label} has new contents, with the same columns and types."
    )
    if old.load_line and new.load_line not in (None, old.load_line):
        facts.append(f"It now loads with: {clip(str(new.load_line), MAX_LIST)}")
    return " ".join([opening, *facts])
