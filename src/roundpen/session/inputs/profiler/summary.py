"""Describes loaded tables: their columns, their traps, and the keys that join them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, Iterator

import pandas as pd

from .loading import Loaded
from .tables import Note, Source, Table, quoted

MAX_CATEGORIES = 10
MAX_COLUMNS = 300
MAX_JOINED = 20


@dataclass
class Group:
    """Tables that have the same columns and are loaded by the same line, apart from the path."""

    members: list[tuple[Source, Table, Loaded]] = field(default_factory=list)
    unread: list[Source] = field(default_factory=list)  # files that start with the same line

    @property
    def frame(self) -> pd.DataFrame:
        return pd.concat([loaded.frame for _, _, loaded in self.members], ignore_index=True)


def describe(group: Group, shows_values: bool) -> dict[str, Any]:
    _, first, loaded = group.members[0]
    frame = group.frame
    is_sampled = any(table.is_sampled for _, table, _ in group.members)
    counts = [table.rows if table.is_sampled else len(each.frame) for _, table, each in group.members]
    notes = [note for _, _, each in group.members for note in each.notes]
    if repeats := sum(_count_duplicates(each.frame) for _, _, each in group.members):
        notes.append(Note(f"{repeats:,} duplicate row(s), which are kept"))
    columns = [
        [f"column {n + 1}" if loaded.hides_names else str(name), *_describe_column(frame[name], shows_values)]
        for n, name in enumerate(frame.columns[:MAX_COLUMNS])
    ]
    return {
        "paths": list(
            dict.fromkeys(s.path for s in [*(member[0] for member in group.members), *group.unread])
        ),
        "names": [source.name for source, _, _ in group.members],
        "unread": [source.name for source in group.unread],
        "part": str(first.part),
        "rows": None if None in counts else sum(count or 0 for count in counts),
        "is_estimate": any(table.is_sampled and table.is_estimate for _, table, _ in group.members),
        "sampled_rows": len(frame) if is_sampled else None,
        "width": frame.shape[1],
        "columns": columns,
        "notes": _merged(notes, shows_values),
        "line": loaded.line,
    }


def _count_duplicates(frame: pd.DataFrame) -> int:
    try:
        return int(frame.duplicated().sum()) if frame.shape[1] > 1 else 0
    except (TypeError, NotImplementedError):  # cells that are lists or objects
        return 0


def _describe_column(column: pd.Series, shows_values: bool) -> tuple[str, str]:
    """Its type, and the facts about its values."""
    values = column.dropna()
    inferred = pd.api.types.infer_dtype(values)
    names = {
        "string": "text",
        "integer": "int",
        "floating": "float",
        "datetime64": "datetime",
        "boolean": "bool",
    }
    kind = names.get(inferred, inferred) if len(values) else "empty"
    facts = [f"{len(column) - len(values):,} missing"] if 0 < len(values) < len(column) else []
    if kind in ("int", "float", "decimal", "datetime", "date"):
        if shows_values:
            facts.append(f"{_show(values.min())} to {_show(values.max())}")
        if kind == "int" and len(values) > 2 and values.is_unique:
            facts.append("unique")
    elif kind != "empty":
        if isinstance(values.iloc[0], dict) or pd.api.types.is_list_like(values.iloc[0]):
            kind = "nested"
        counts = (values if kind == "text" else values.map(str)).astype(object).value_counts()
        if shows_values and len(counts) <= MAX_CATEGORIES and kind != "nested":
            facts += [quoted(counts.index, MAX_CATEGORIES, 30)] * (kind != "bool")
        else:
            facts.append("unique" if len(counts) == len(values) else f"{len(counts):,} distinct")
            facts += [f"such as {quoted(counts.index[:2], 2, 30)}"] * shows_values
    return kind, ", ".join(facts)


def _show(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.7g}"
    return str(value).replace(" 00:00:00", "")


def _merged(notes: list[Note], shows_values: bool) -> list[str]:
    """One sentence for each distinct note, with the columns that it concerns."""
    sentences = []
    for text in dict.fromkeys(note.text for note in notes):
        alike = [note for note in notes if note.text == text]
        columns = quoted((note.column for note in alike if note.column is not None), 8)
        examples = list(dict.fromkeys(note.examples for note in alike if note.examples and shows_values))
        sentences.append(
            f"{columns}: " * bool(columns) + text + f" ({', '.join(examples[:2])})" * bool(examples)
        )
    return sentences


def joins(groups: list[Group]) -> Iterator[str]:
    """Pairs of columns of which one is unique and holds most of the other's values."""
    keys = [(_label(group), *key) for group in groups[:MAX_JOINED] for key in _keys(group)]
    found = set()
    for (table, name, values, _, _), (other, key, targets, is_unique, is_whole) in permutations(keys, 2):
        if table == other or not is_unique or (other, key, table, name) in found:
            continue
        is_named_alike = _is_named_alike(name, key, other)
        if not is_named_alike and (len(values) < 3 or next(iter(values)).isdigit()):
            continue
        shared = len(values & targets)
        if shared >= len(values) * (0.5 if is_named_alike else 0.9) or (
            is_named_alike and shared and not is_whole
        ):
            found.add((table, name, other, key))
            unmatched = len(values) - shared if is_whole else 0
            yield f"{table} {name!r} -> {other} {key!r}" + f" ({unmatched:,} value(s) have no match)" * bool(
                unmatched
            )


def _label(group: Group) -> str:
    source, table, _ = group.members[0]
    return f"{source.name}[{table.part}]" if table.part else source.name


def _keys(group: Group) -> Iterator[tuple[str, set[str], bool, bool]]:
    """Each column of text or whole numbers: its name, its values, and whether they are unique and all known."""
    if group.members[0][2].hides_names:
        return
    frame = group.frame
    is_whole = not group.unread and not any(table.is_sampled for _, table, _ in group.members)
    for name in frame.columns[:40]:
        values = frame[name].dropna()
        if values.dtype.kind == "f" and (values % 1 == 0).all():
            values = values.astype("int64")
        if len(values) and pd.api.types.infer_dtype(values) in ("string", "integer"):
            distinct = set(map(str, values.unique()))
            yield str(name), distinct, len(distinct) == len(values) > 1, is_whole


def _is_named_alike(name: str, key: str, table: str) -> bool:
    """As `customer_id` is to `CustomerID`, or to `id` in `customers.csv`. Two columns named `id` are not."""
    name, key = (re.sub(r"[\W_]", "", each.lower()) for each in (name, key))
    if key != "id":
        return name == key
    return len(name) > 2 and name.endswith("id") and name[:-2][:4] in os.path.basename(table).lower()
