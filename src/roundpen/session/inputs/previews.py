"""The first lines of an input that has no profile. They are read in the sandbox, as the file may be a model's."""

import shlex

import anyio

from roundpen.core.text import printable
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.inputs.originals import read_start_of_input

LINE_WIDTH = 400
TEXT_LINES = 3
TEXT_SEARCHED = 8192
WORKBOOK_LINES = 60
MAX_WORKBOOK = 5 * 1024**2
WORKBOOK_TIME = 10.0


async def preview(file: CopiedFile, sandbox: Sandbox) -> list[str]:
    is_workbook = file.path.lower().endswith((".xlsx", ".xlsm"))
    lines = await (_workbook if is_workbook else _text)(file, sandbox)
    return [f"    {printable(line)[:LINE_WIDTH]}{'...' * (len(line) > LINE_WIDTH)}" for line in lines]


async def _text(file: CopiedFile, sandbox: Sandbox) -> list[str]:
    try:
        text, encoding = await read_start_of_input(file.path, sandbox)
    except OSError:
        return []
    start = text[:TEXT_SEARCHED]
    if "\0" in start or start.startswith("%PDF"):
        return []
    lines = [line for line in start.splitlines() if line.strip()][:TEXT_LINES]
    return lines if encoding.name == "utf-8" else [*lines, f"[The file's encoding is {encoding}.]"]


async def _workbook(file: CopiedFile, sandbox: Sandbox) -> list[str]:
    """Nothing, if it is large or damaged, or openpyxl is missing. Under -I no other input can pass for a module."""
    if file.size > MAX_WORKBOOK:
        return []
    program = await anyio.Path(__file__).with_name("print_sheets.py").read_bytes()
    command = shlex.join(["python3", "-I", "-Xutf8", "-", file.path])
    result = await sandbox.without_waiting().run_command(
        command, input=program, cwd=".", timeout=WORKBOOK_TIME
    )
    return [] if result.exit_code else result.stdout.splitlines()[:WORKBOOK_LINES]
