"""The first lines of an input, for the system prompt. They are read in the sandbox, as the file may be a model's."""

import shlex
from collections.abc import Collection
from contextlib import suppress

import anyio

from roundpen.core.text import printable
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.sandbox import Sandbox

LINE_WIDTH = 400
TEXT_LINES = 3
WORKBOOK_LINES = 60
MAX_WORKBOOK = 5 * 1024**2
WORKBOOK_TIME = 10.0


async def preview(file: CopiedFile, sandbox: Sandbox, packages: Collection[str]) -> list[str]:
    is_workbook = file.path.lower().endswith((".xlsx", ".xlsm")) and "openpyxl" in packages
    lines = await (_workbook if is_workbook else _text)(file, sandbox)
    return [f"    {printable(line)[:LINE_WIDTH]}{'...' * (len(line) > LINE_WIDTH)}" for line in lines]


async def _text(file: CopiedFile, sandbox: Sandbox) -> list[str]:
    start = b""
    with suppress(OSError):
        start = await SandboxFiles(sandbox.seat).excerpt(file.path, size=8192)
    if b"\0" in start or start.startswith(b"%PDF"):
        return []
    lines = start.decode("utf-8-sig", errors="replace").splitlines()
    return [line for line in lines if line.strip()][:TEXT_LINES]


async def _workbook(file: CopiedFile, sandbox: Sandbox) -> list[str]:
    """Nothing, if it is large or damaged. Under -I no other input can pass for a module."""
    if file.size > MAX_WORKBOOK:
        return []
    program = await anyio.Path(__file__).with_name("print_sheets.py").read_bytes()
    command = shlex.join(["python3", "-I", "-Xutf8", "-", file.path])
    result = await sandbox.run_command(command, input=program, cwd=".", timeout=WORKBOOK_TIME)
    return [] if result.exit_code else result.stdout.splitlines()[:WORKBOOK_LINES]
