"""The first lines of an input, for the system prompt. They are read in the sandbox, as the file may be a model's."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from roundpen.core.text import printable
from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.results import CopiedFile
from roundpen.sandbox.seat import Seat

TEXT_LINES = 3
LINE_WIDTH = 400
SHEETS = 8
#: More than of a text, since a sheet often has a title and notes above its header.
SHEET_ROWS = 6
MAX_WORKBOOK = 5 * 1024**2
WORKBOOK_TIME = 10.0


async def preview(file: CopiedFile, seat: Seat) -> list[str]:
    read = _workbook if file.path.lower().endswith((".xlsx", ".xlsm")) else _text
    return [
        f"    {printable(line)[:LINE_WIDTH]}{'...' * (len(line) > LINE_WIDTH)}"
        for line in await read(file, seat)
    ]


async def _text(file: CopiedFile, seat: Seat) -> list[str]:
    start = b""
    with suppress(OSError):
        start = await SandboxFiles(seat).excerpt(file.path, size=8192)
    if b"\0" in start or start.startswith(b"%PDF"):
        return []
    return [line for line in start.decode("utf-8-sig", errors="replace").splitlines() if line.strip()][
        :TEXT_LINES
    ]


async def _workbook(file: CopiedFile, seat: Seat) -> list[str]:
    """Nothing, if it is large or damaged, or the sandbox has no openpyxl."""
    if file.size > MAX_WORKBOOK:
        return []
    reply = await seat.ask_between_cells(
        "read_sheets", WORKBOOK_TIME, path=file.path, sheets=SHEETS, rows=SHEET_ROWS
    )
    try:
        return list(_describe(TypeAdapter(dict[str, list[tuple[int, str]]]).validate_python(reply.data)))
    except ValidationError:
        return []


def _describe(sheets: dict[str, list[tuple[int, str]]]) -> Iterator[str]:
    names = list(sheets)
    for name in names[:SHEETS]:
        yield f"Sheet {name!r}:"
        yield from (
            f"  row {number}: {' '.join(cells.split())}" for number, cells in sheets[name][:SHEET_ROWS]
        )
    if names[SHEETS:]:
        yield f"More sheets: {', '.join(map(repr, names[SHEETS:]))}"
