"""The first rows of a table, read from a CSV, TSV or Excel file."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice

MAX_ROWS = 20
MAX_COLUMNS = 30
MAX_CELL = 120
MAX_SHEETS = 4
MAX_UNZIPPED = 32 * 1024**2
ROWS_READ = 60
#: The characters that fit across a printed table, and the width that a column of long texts is given in it.
PRINTED_WIDTH, WRAPS_AT = 90, 30
DELIMITERS = "\t;,|"
NUMBER = re.compile(r"[-+−(]?[$€£]?\d[\d.,' ]*([eE][-+]?\d+)? ?[%€)]?")  # noqa: RUF001

Rows = list[list[str]]


@dataclass(frozen=True)
class Table:
    """`title` is what stands above the header. `is_cut` says that there are more rows or columns."""

    title: str
    header: list[str]
    rows: Rows
    is_cut: bool

    @property
    def numeric(self) -> list[bool]:
        columns = ([row[index] for row in self.rows if row[index]] for index in range(len(self.header)))
        return [2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > len(cells) for cells in columns]

    @property
    def printed_columns(self) -> list[list[int]]:
        """The columns in groups that each fit across a sheet of paper. The first column starts every group."""
        lines = zip(self.header, *self.rows, strict=True)
        widths = [min(max(map(len, cells)), WRAPS_AT) + 2 for cells in lines]
        groups = [[0]]
        for index, width in enumerate(widths[1:], 1):
            if sum(widths[each] for each in groups[-1]) + width > PRINTED_WIDTH:
                groups.append([0])
            groups[-1].append(index)
        return groups


def read_delimited(text: str) -> list[Table]:
    """The delimiter is the one that splits the most rows alike, unless the file names it, as Excel allows."""
    named = re.match(r"sep=([\t;,|])\r?\n", text)
    body, delimiters = (text[named.end() :], named[1]) if named else (text, DELIMITERS)
    rows = max((_split(body, delimiter) for delimiter in delimiters), key=_regularity)
    return [_table(rows)] if rows else []


def read_workbook(data: bytes) -> list[Table]:
    """Nothing, if the file is damaged or too large, or the `data` extra is not installed."""
    try:
        import openpyxl

        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNZIPPED:
            return []
        with warnings.catch_warnings(action="ignore"):  # about features that a preview does not need
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = {
                sheet.title: [
                    [_cell_text(value) for value in row]
                    for row in sheet.iter_rows(max_row=ROWS_READ, max_col=MAX_COLUMNS + 1, values_only=True)
                ]
                for sheet in book.worksheets[:MAX_SHEETS]
            }
    except Exception:  # openpyxl has no error of its own for a damaged file
        return []
    filled = {name: [row for row in rows if any(row)] for name, rows in sheets.items()}
    return [_table(rows, name) for name, rows in filled.items() if rows]


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def _split(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader)
    try:
        return list(islice(filter(any, rows), ROWS_READ))
    except csv.Error:
        return []


def _regularity(rows: Rows) -> tuple[int, int]:
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths.values()) if 3 * widths.total() > len(rows) else 0, len(rows)


def _table(rows: Rows, name: str = "") -> Table:
    used = [max(index for index, cell in enumerate(row, 1) if cell) for row in rows]
    # A title has one cell, and the header under it has more.
    top = next((index for index, width in enumerate(used[:-1][:6]) if width > 1), 0)
    width = min(max(used), MAX_COLUMNS)
    header, *body = (
        [_shorten(cell) for cell in (row + [""] * width)[:width]] for row in rows[top : top + MAX_ROWS + 1]
    )
    title = " · ".join(filter(None, [name, *(_shorten(row[0]) for row in rows[:top])]))
    return Table(title, header, body, is_cut=len(rows) > top + MAX_ROWS + 1 or max(used) > width)


def _shorten(cell: str) -> str:
    return cell if len(cell) <= MAX_CELL else cell[:MAX_CELL] + "…"
