"""Runs the profiler in the sandbox, and validates its reply, since a model may have changed what runs there."""

import io
import secrets
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from roundpen.core.record import Record
from roundpen.sandbox.guest_code import bytecode_of
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.inputs.originals import read_start_of_input, serving_originals

#: The profiler's module for each suffix.
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt", ".dat"), "delimited"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "records"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".sqlite", ".sqlite3", ".db"), "sqlite"),
}
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")
#: Files with these suffixes are usually not tables.
PLAIN_TEXT = (".txt", ".dat")
MAX_FILES = 5000
MAX_ENCODINGS_FOUND = 12
PROCESSOR_SECONDS = 1.2
TIMEOUT = 15.0
#: The header of a .pyc file that is not compared with its source (PEP 552).
_UNCHECKED_BYTECODE = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)


class TableProfile(Record):
    """One table, or several with the same columns. `paths` are inputs, and `names` may be members of those."""

    paths: list[str]
    names: list[str]
    unread: list[str]
    part: str
    rows: int | None
    is_estimate: bool
    sampled_rows: int | None
    width: int
    columns: list[tuple[str, str, str]]  # name, type and facts
    notes: list[str]
    line: str


class Problem(Record):
    path: str
    name: str
    part: str
    reason: str


class Profile(Record):
    tables: Sequence[TableProfile] = ()
    problems: Sequence[Problem] = ()
    joins: Sequence[str] = ()
    other_members: Sequence[str] = ()
    #: The profiler gave up, as it cannot read an input that has yet to be copied.
    needs_copies: bool = False


async def profile_tables(files: Sequence[CopiedFile], sandbox: Sandbox, shows_values: bool) -> Profile:
    """Profile those files that may hold tables. If the sandbox cannot, the profile holds only the reason."""
    paths = [file.path for file in files if file.size and _suffix(file.path) in (*FORMATS, *ARCHIVES)]
    encodings, has_text_tables = {}, False
    for path in [path for path in paths if FORMATS.get(_suffix(path)) == "delimited"][:MAX_ENCODINGS_FOUND]:
        with suppress(OSError):
            text, encoding = await read_start_of_input(path, sandbox)
            encodings[path] = encoding.name
            has_text_tables |= _suffix(path) in PLAIN_TEXT and _has_separators(text)
    paths = [path for path in paths if has_text_tables or _suffix(path) not in PLAIN_TEXT]
    if not paths:
        return Profile()
    request = {
        "paths": paths[:MAX_FILES],
        "encodings": encodings,
        "formats": FORMATS,
        "shows_values": shows_values,
        "seconds": PROCESSOR_SECONDS,
    }
    await sandbox.without_waiting().kernel.import_ahead("pandas")
    profile = await _run_profiler(request, paths, sandbox)
    if profile.needs_copies:
        await sandbox.wait_for_inputs()
        profile = await _run_profiler(request, paths, sandbox)
    return profile


async def expect_tables(paths: Iterable[str], sandbox: Sandbox) -> None:
    """If any of these inputs is a table, start to import pandas, once for both the profiler and the first cell."""
    if any(_suffix(path) in FORMATS and _suffix(path) not in PLAIN_TEXT for path in paths):
        await sandbox.kernel.import_ahead("pandas")


async def _run_profiler(request: Mapping[str, object], paths: Sequence[str], sandbox: Sandbox) -> Profile:
    folder = f"{sandbox.scratch}/profiler-{secrets.token_hex(4)}"
    program = f"{folder}/profiler.zip"
    reason = "the profiler failed, as it does without pandas"
    at_once = sandbox.without_waiting()
    try:
        await at_once.write_file_bytes(program, _program())
        async with serving_originals(sandbox, folder) as host_files:
            request = {**request, "host_files": host_files}
            found = await at_once.kernel.call_apart(program, "profiler.main.profile", request, TIMEOUT)
        return Profile.model_validate(found)
    except TimeoutError:
        reason = "the time for profiling ran out"
    except (OSError, ValidationError):
        pass
    finally:
        await at_once.files.remove(folder)
    return Profile(problems=[Problem(path=path, name=path, part="", reason=reason) for path in paths])


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def _has_separators(text: str) -> bool:
    lines = text[:8192].splitlines()[:20]
    return any(sum(sign in line for line in lines) > max(len(lines) / 2, 1) for sign in "\t;|,")


@cache
def _program() -> bytes:
    """The profiler as a zip file that Python can import. A Python that cannot use the bytecode takes the source."""
    folder, data = Path(__file__).parent, io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for path in folder.glob("profiler/**/*.py"):
            name = path.relative_to(folder).as_posix()
            archive.writestr(name, path.read_bytes())
            archive.writestr(f"{name}c", _UNCHECKED_BYTECODE + bytecode_of(name, path))
    return data.getvalue()
