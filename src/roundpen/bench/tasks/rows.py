"""Reads the rows of a JSON Lines or CSV file, with their line numbers for error messages."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundpen.core.documents import read_text
from roundpen.core.errors import SetupError

MAX_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"
TABLE_SUFFIXES = (".csv", ".tsv")
LINES_SUFFIXES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Row:
    """One row. Empty cells are left out, column names are in lower case, and numbers are kept as text."""

    path: Path
    line: int
    cells: dict[str, Any]

    def error(self, cause: object) -> SetupError:
        return _error(self.path, self.line, cause)

    def text(self, name: str, default: str | None = None) -> str:
        value = self.cells.get(name, default)
        if value is None:
            raise self.error(f"{name!r} is missing or empty.")
        if isinstance(value, list | dict):
            raise self.error(f"{name!r} must be text or a number.")
        return json.dumps(value) if isinstance(value, bool) else value.replace("\r\n", "\n").strip()


def read_rows(path: Path, *, header_has: Collection[str] = ()) -> list[Row]:
    """Read a file's rows. A table's header is its first line with one of the names in `header_has`."""
    text = read_text(path, f"file {path}", MAX_BYTES)
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    rows = _table(path, text, header_has) if is_table else _json_lines(path, text)
    return [row for row in rows if row.cells]


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    for line, source in enumerate(text.split("\n"), 1):
        if not source.strip():
            continue
        try:
            value = json.loads(source, parse_int=str, parse_float=str, parse_constant=str)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deep")
            raise _error(path, line, f"not valid JSON ({cause}). Write one object on each line.") from None
        if not isinstance(value, dict):
            raise _error(path, line, "not a JSON object. Write one object on each line.")
        yield _row(path, line, value.items())


def _table(path: Path, text: str, header_has: Collection[str]) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter = _find_header(path, lines, header_has)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        names = [_name(cell) for cell in next(reader)]
        line = start + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"Put quotes around a cell that holds {delimiter!r}."
                raise _error(path, line, f"{len(cells)} cells under {len(names)} headers. {advice}")
            if [_name(cell) for cell in cells] != names:  # files that were joined repeat their header
                yield _row(path, line, zip(names, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _error(path, line, f"not valid CSV ({error}).") from None


def _find_header(path: Path, lines: list[str], header_has: Collection[str]) -> tuple[int, str]:
    for index, line in enumerate(lines[:100]):
        for delimiter in DELIMITERS:
            if any(_name(cell.strip().strip('"')) in header_has for cell in line.split(delimiter)):
                return index, delimiter
    raise _error(path, 1, f"no header has a column {' or '.join(map(repr, header_has))}.")


def _row(path: Path, line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
    cells: dict[str, Any] = {}
    for key, value in pairs:
        if (name := _name(key)) and value is not None and str(value).strip():
            if name in cells:
                raise _error(path, line, f"{name!r} is given twice.")
            cells[name] = value
    return Row(path, line, cells)


def _name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().casefold())


def _error(path: Path, line: int, cause: object) -> SetupError:
    return SetupError(f"{path}, line {line}: {cause}")
