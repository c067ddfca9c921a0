"""Writes the line that loads a table, runs it, and checks its result against the table's cells."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from .columns import Column, Habits, is_plain
from .tables import Note, Table, Unreadable
from .values import is_marker

MODULES = ("bz2", "duckdb", "gzip", "json", "lzma", "sqlite3", "tarfile", "tempfile", "zipfile")
#: What is read as missing where pandas' longer list would swallow a real value. It is the same for every file.
SHORT_NA_VALUES = ["", "n/a", "N/A", "#N/A", "NaN", "nan", "NULL", "null"]
MAX_NAMED = 6
#: Past this many columns, those of plain numbers are left to the reader, to save time.
MAX_EXAMINED = 100


@dataclass
class Loaded:
    """A table as its load line gives it."""

    frame: pd.DataFrame
    line: str
    notes: list[Note]
    hides_names: bool = False


class _Runner:
    """Runs a table's code on its sample. Each distinct reading call is run once."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._frames: dict[str, pd.DataFrame] = {}

    def run(self, options: dict[str, str], steps: list[str]) -> tuple[pd.DataFrame, str]:
        table = self._table
        arguments = "".join(f", {name}={value}" for name, value in options.items())
        reading = f"{table.setup}df = {table.call}{arguments}){table.trim}"
        code_only = re.sub(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""", "", reading)
        modules = [name for name in MODULES if re.search(rf"\b{name}\.", code_only)]
        reading = f"import {', '.join(modules)}; " * bool(modules) + reading
        names: dict[str, Any] = {"pd": pd, "io": io, "sample": table.sample}
        if reading not in self._frames:
            on_sample = reading
            for piece, stand_in in table.stand_ins.items():
                on_sample = on_sample.replace(piece, stand_in, 1)
            exec(on_sample, names)
            self._frames[reading] = names["df"]
        names["df"] = self._frames[reading].copy()
        exec("; ".join(steps), names)
        return names["df"], "; ".join([reading, *steps])


def load(table: Table, shows_values: bool) -> Loaded:
    runner, options = _Runner(table), dict(table.options)
    plain, plain_line = runner.run(options, [])
    if not plain.columns.is_unique:
        raise Unreadable("its columns do not have distinct names")
    if table.cells is None:
        cells = plain
    elif len(table.cells) == len(plain):
        rows = [[np.nan if cell == "" else cell for cell in row] if "" in row else row for row in table.cells]
        cells = pd.DataFrame(rows, columns=plain.columns, dtype=object)
    else:
        raise Unreadable("pandas finds another number of rows than the file seems to have")
    if not (shows_values or table.has_sure_names):
        if "set_axis" in table.trim:
            raise Unreadable("its header has two rows")
        if table.cells is not None:
            plain, plain_line = runner.run({**options, "dtype": "str"}, [])
        note = Note("CHECK: the column names are withheld, as they may be values, and no column is converted")
        return Loaded(plain, plain_line, [*table.notes, note], hides_names=True)

    habits = Habits(has_semicolons=options.get("sep") == "';'")
    columns = {}
    for position, name in enumerate(cells):
        is_skipped = position >= MAX_EXAMINED and habits.decimal_marks <= {"."} and not habits.has_semicolons
        if not (is_skipped and plain[name].dtype.kind in "if" and is_plain(cells[name].dropna().tolist())):
            columns[name] = Column(str(name).strip(), cells[name], habits, shows_values)
    for column in columns.values():
        column.decide()

    if table.cells is not None and len(columns) == cells.shape[1]:
        options.update(_reader_options(table, list(columns.values())))
        plain, plain_line = runner.run(options, [])
    wrong = [name for name, each in columns.items() if not _agree(plain[name], each.values, each.kind)]
    if changed := [name for name in wrong if not _agree(plain[name], cells[name], "text")]:
        options["dtype"] = _dtype(table, [columns[name] for name in changed], list(cells))
    conversions = {name: columns[name].code for name in wrong if columns[name].code != "s"}
    steps = _steps(conversions, list(cells))
    if any(isinstance(name, str) and name != name.strip() for name in cells):
        steps.append("df = df.rename(columns=lambda name: str(name).strip())")
    frame, line = runner.run(options, steps)
    is_checked = line == plain_line and not wrong
    for name, column in columns.items():
        if not is_checked and not _agree(
            frame.iloc[:, cells.columns.get_loc(name)], column.values, column.kind
        ):
            raise Unreadable("no line was found that gives the values in its cells")

    notes = [*table.notes, *(note for column in columns.values() for note in column.notes)]
    if not table.call.startswith("pd.read_csv"):
        stored = Note("numbers are stored as text")
        notes += [replace(stored, column=each.name) for each in columns.values() if each.has_numbers_as_text]
    return Loaded(frame, line, notes)


def _reader_options(table: Table, columns: list[Column]) -> dict[str, str]:
    """Options that spare the conversion of single columns."""
    options: dict[str, str] = {}
    if any(column.keeps_markers for column in columns):
        options.update(keep_default_na="False", na_values=repr(SHORT_NA_VALUES))
    marks = {column.decimal_mark for column in columns} - {""}
    if table.call.startswith("pd.read_csv") and len(marks) == 1:
        if marks == {","}:
            options["decimal"] = "','"
        if any(column.has_thousands for column in columns):
            options["thousands"] = "'.'" if marks == {","} else "','"
    return options


def _dtype(table: Table, columns: list[Column], order: list[Any]) -> str:
    """Keeps the reader from changing these columns. `object` keeps a sheet's numbers apart from its text."""
    is_text = table.call.startswith("pd.read_csv")
    keys = dict(zip(order, order))
    if "set_axis" in table.trim:  # the reader knows the columns only by number
        keys = dict(zip(order, eval(table.options.get("usecols", f"range({len(order)})"))))
    types = (
        f"{keys[each.cells.name]!r}: {'str' if is_text or each.kind == 'text' else 'object'}"
        for each in columns
    )
    return "{" + ", ".join(types) + "}"


def _steps(conversions: dict[Any, str], order: list[Any]) -> list[str]:
    """One statement for each distinct conversion."""
    steps = []
    for code in dict.fromkeys(conversions.values()):
        names = [name for name in conversions if conversions[name] == code]
        first = order.index(names[0])
        if len(names) == 1 and len(re.findall(r"\bs\b(?=[.,)])", code)) == 1 and "isin" not in code:
            target = f"df[{names[0]!r}]"
            start, end = re.search(r"\bs\b", code).span()  # type: ignore[union-attr]
            steps.append(f"{target} = {code[:start]}{target}{code[end:]}")
        else:
            is_run = len(names) > MAX_NAMED and names == order[first : first + len(names)]
            chosen = f"df.columns[{first}:{first + len(names)}]" if is_run else repr(names)
            steps.append(f"c = {chosen}; df[c] = df[c].apply(lambda s: {code})")
    return steps


def _agree(got: pd.Series, wanted: pd.Series, kind: str) -> bool:
    """Whether a column has the wanted values. In text, pandas may also read its usual markers as missing."""
    if kind == "other":
        return True
    got, wanted = got.reset_index(drop=True), wanted.reset_index(drop=True)
    present = got.notna()
    if kind == "text":
        lost = wanted[~present].dropna().astype(str).str.strip()
        is_same = got[present].tolist() == wanted[present].tolist()
        is_same = is_same or got[present].tolist() == list(map(str, wanted[present]))
        return is_same and all(map(is_marker, lost))
    if not present.equals(wanted.notna()):
        return False
    if kind == "number":
        is_numeric = pd.api.types.is_numeric_dtype(got)
        return is_numeric and bool(
            np.allclose(got[present].astype(float), wanted[present].astype(float), 1e-12, 0)
        )
    if kind == "date" and not pd.api.types.is_datetime64_any_dtype(got):
        return False
    return bool((got[present] == wanted[present]).all())
