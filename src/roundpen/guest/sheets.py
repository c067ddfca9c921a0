"""The top of each sheet of an Excel workbook, read with the sandbox's own openpyxl."""

from __future__ import annotations

import warnings
from contextlib import closing
from importlib import import_module
from typing import Any

ROWS_SEARCHED = 50
COLUMNS = 50


def read(path: str, sheets: int, rows: int) -> dict[str, list[tuple[int, str]]]:
    """Every sheet's name. The first few have their first rows that are not empty, each with its number."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about features that this does not need
        with closing(import_module("openpyxl").load_workbook(path, read_only=True, data_only=True)) as book:
            return {
                sheet.title: _filled_rows(sheet)[:rows] if index < sheets else []
                for index, sheet in enumerate(book.worksheets)
            }


def _filled_rows(sheet: Any) -> list[tuple[int, str]]:
    values = sheet.iter_rows(max_row=ROWS_SEARCHED, max_col=COLUMNS, values_only=True)
    lines = (
        " | ".join("" if cell is None else str(cell)[:100] for cell in row).rstrip(" |") for row in values
    )
    return [(number, line) for number, line in enumerate(lines, 1) if line]
