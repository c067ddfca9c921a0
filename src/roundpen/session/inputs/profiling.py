"""Runs the profiler in the sandbox, and validates its reply, since a model may have changed what runs there."""

import io
import json
import math
import secrets
import shlex
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import anyio
from pydantic import ValidationError

from roundpen.core.errors import SandboxError
from roundpen.core.record import Record
from roundpen.sandbox.files.text_files import read_start
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.sandbox import Sandbox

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
MEMORY_FOR_TWO_IMPORTS = 1024  # MB
_MAIN = "import os\nfrom profiler.main import main\nmain()\nos._exit(0)\n"  # pandas is slow to unload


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


async def profile_tables(files: Sequence[CopiedFile], sandbox: Sandbox, shows_values: bool) -> Profile:
    """Profile those files that may hold tables. If the sandbox cannot, the profile holds only the reason."""
    paths = [file.path for file in files if file.size and _suffix(file.path) in (*FORMATS, *ARCHIVES)]
    encodings, has_text_tables = {}, False
    for path in [path for path in paths if FORMATS.get(_suffix(path)) == "delimited"][:MAX_ENCODINGS_FOUND]:
        with suppress(OSError):
            text, encoding = await read_start(sandbox.files, path)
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
    async with anyio.create_task_group() as group:
        # The model's first cell will load a table, and the kernel is idle until then.
        if (sandbox.settings.memory_mb or math.inf) >= MEMORY_FOR_TWO_IMPORTS:
            group.start_soon(sandbox.kernel.import_ahead, "pandas")
        try:
            return await _run_profiler(request, paths, sandbox)
        except SandboxError as error:  # raised from in here, it would be wrapped in a group
            lost = error
    raise lost


async def _run_profiler(request: Mapping[str, object], paths: Sequence[str], sandbox: Sandbox) -> Profile:
    program = f"{sandbox.scratch}/profiler-{secrets.token_hex(4)}.zip"
    reason = "the profiler failed, as it does without pandas"
    with suppress(OSError, ValidationError):
        await sandbox.write_file_bytes(program, _program())
        # The zip file, not the workspace, is on the module path, so no input can pass for a module.
        result = await sandbox.run_command(
            "python3 -B -Xutf8 {0}; rm -f {0}".format(shlex.quote(program)),
            input=json.dumps(request),
            cwd=sandbox.workspace,
            env={"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            timeout=TIMEOUT,
        )
        if result.timed_out:
            reason = "the time for profiling ran out"
        return Profile.model_validate_json(result.stdout)
    return Profile(problems=[Problem(path=path, name=path, part="", reason=reason) for path in paths])


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def _has_separators(text: str) -> bool:
    lines = text[:8192].splitlines()[:20]
    return any(sum(sign in line for line in lines) > max(len(lines) / 2, 1) for sign in "\t;|,")


@cache
def _program() -> bytes:
    """The profiler as a zip file that Python can run."""
    folder, data = Path(__file__).parent, io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("__main__.py", _MAIN)
        for path in folder.glob("profiler/**/*.py"):
            archive.writestr(path.relative_to(folder).as_posix(), path.read_bytes())
    return data.getvalue()
