"""Runs in a sandbox that has openpyxl, on Python 3.8 or later, and prints the top of each sheet of a workbook."""

import sys
from itertools import islice
from typing import Any

import openpyxl

SHEETS = 8
#: More than of a text, since a sheet often has a title and notes above its header.
ROWS = 6
ROWS_SEARCHED = 50
COLUMNS = 50


def print_top(sheet: Any) -> None:
    print(f"Sheet {sheet.title!r}:")
    rows = sheet.iter_rows(max_row=ROWS_SEARCHED, max_col=COLUMNS, values_only=True)
    lines = (" | ".join("" if cell is None else str(cell)[:100] for cell in row).rstrip(" |") for row in rows)
    for number, line in islice(((n, line) for n, line in enumerate(lines, 1) if line), ROWS):
        print(f"  row {number}:", *line.split())


if __name__ == "__main__":
    sheets = openpyxl.load_workbook(sys.argv[1], read_only=True, data_only=True).worksheets
    for each in sheets[:SHEETS]:
        print_top(each)
    if sheets[SHEETS:]:
        print("More sheets:", ", ".join(repr(each.title) for each in sheets[SHEETS:]))
