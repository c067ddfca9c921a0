"""Finds the table in a grid of cells: its header, and the titles, totals and empty rows around it."""

from __future__ import annotations

import datetime
import math
import re
from collections import Counter
from typing import Any, List

from .tables import Note, Table, Unreadable, quoted
from .values import is_marker

Row = List[Any]
ROWS_SEARCHED = 40
MAX_FOOTER = 12
_FIGURE = re.compile(
    r"(?i)(?:[A-Z]{3} |\W{0,3})\d[\d\s.,'\u2019/:T+Z-]*(?:e[-+]?\d+)?(?: ?[^\d\s]{1,4})?"
    r"|(?:\d\d?[ -])?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -][\d ,:]+|true|false"
)
_TOTAL = re.compile(
    r"(?i)(?:grand |sub-?)?(?:totals?|totale|totaal|sum|summe|gesamt\w*|insgesamt|suma|итого|合计|总计|合計)\b"
)
_REMARK = re.compile(r"(?i)[*#`©]|(?:sources?|notes?|quelle|generated|exported)\b|\(\d+ rows")
_UNIT = re.compile(r"[(\[].*[)\]]|\D{1,4}|\w{1,3}/\w{1,3}|(?i:units?|count|years|days|text|date)")


def lay_out(table: Table, grid: list[Row], skips_blank_lines: bool) -> int:
    """Set the table's cells and the code that reads just those, and return the index at which the data starts."""
    used = [index for index, row in enumerate(grid) if not _is_empty(row)]
    if not used:
        raise Unreadable("it is empty")
    size = max(map(len, grid))
    rows = [row if len(row) == size else row + [""] * (size - len(row)) for row in grid]
    typed = _typed_columns([rows[index] for index in used[:200]])
    header, start = _find_header(table, rows, used, typed)
    body = [index for index in used if index >= start]
    footer = _find_footer(rows, body, typed) if table.has_end else []
    if not table.has_end:
        table.notes.append(Note("CHECK: its end was not read, and may hold totals"))
    body = body[: len(body) - len(footer)]
    names = rows[header] if header is not None else [""] * size
    kept = [n for n in range(size) if _filled([names[n]]) or any(_filled([rows[i][n]]) for i in body)]
    if header is not None and kept[-1] >= len(grid[header]):
        raise Unreadable("some rows have more fields than the header, as when a separator is not quoted")

    top = start if header is None else header
    above = [cell for row in rows[:top] for cell in _filled(row)]
    below = [index for index in used if top < index < start]
    if above:
        table.notes.append(Note("a title or notes above the table are skipped", quoted(above, 4, 70)))
    if header is None:
        table.options.update(header="None")
        table.notes.append(Note("the first row looks like data, so the columns are numbered"))
    elif joined := _joined_names(rows, header, kept):
        top, below = start, []
        table.options.update(header="None")
        table.trim += f".set_axis({joined!r}, axis=1)"
        table.notes.append(Note("the header has two rows, which are joined"))
        table.has_sure_names = False
    if below:
        table.options["skiprows"] = repr([*range(top), *below])
        units = [cell for index in below for cell in _filled(rows[index])]
        table.notes.append(Note("a row of units or labels below the header is skipped", quoted(units, 8)))
    elif top:
        table.options["skiprows"] = str(top)
    if len(kept) < size:
        is_run = kept == list(range(kept[0], kept[-1] + 1))
        table.options["usecols"] = f"range({kept[0]}, {kept[-1] + 1})" if is_run else repr(kept)
    # pandas skips blank lines in text, and a sheet has no empty rows at its end.
    gaps = set(range(start, len(grid))).difference(used)
    has_gaps = any(len(grid[index]) > 1 or not skips_blank_lines for index in gaps)
    if footer:
        words = [cell for index in footer for cell in _filled(rows[index])]
        text = f"the last {len(footer)} row(s) hold totals or notes, and are dropped"
        table.notes.append(Note(text, quoted(words)))
    table.cells = [rows[index] if len(kept) == size else [rows[index][n] for n in kept] for index in body]
    footer_cells = [rows[index][n] for index in footer for n in kept]
    # A row of the footer that is empty in the kept columns goes with the empty rows.
    dropped = sum(
        bool(_filled(footer_cells[n : n + len(kept)])) for n in range(0, len(footer_cells), len(kept))
    )
    if has_gaps or dropped < len(footer):
        table.trim += ".dropna(how='all').reset_index(drop=True)"
        table.cells = [row for row in table.cells if not all(map(_is_lost_with_gaps, row))]
    if dropped:
        table.trim += f".iloc[:-{dropped}].copy()"
    table.notes += _rows_that_are_not_data(rows, body, names, typed)
    labels = [str(rows[index][kept[0]]).strip() for index in body]
    # The sum cannot be checked in a sample, so a last row without a label is only named.
    is_odd = (
        len(labels) > 3 and labels[-1] in ("", "All") and labels.count(labels[-1]) <= 1 + len(labels) // 20
    )
    if is_odd and table.has_end and any(map(_is_figure, last := _filled(rows[body[-1]]))):
        table.notes.append(
            Note("CHECK: the last row may be a total, and is still in the table", quoted(last))
        )
    return start


def _is_lost_with_gaps(cell: Any) -> bool:
    """Whether pandas reads a cell as missing, so that a row of such cells is dropped with the empty rows."""
    return cell in ("", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "#N/A")


def _filled(row: Row) -> Row:
    return [cell for cell in row if not isinstance(cell, str) or cell.strip()]


def _is_empty(row: Row) -> bool:
    """The first cell settles it for most rows."""
    return not (row and str(row[0]).strip()) and not _filled(row)


def _is_figure(cell: Any) -> bool:
    """Whether a cell is a number, a date or a truth value, however it is spelled."""
    return not isinstance(cell, str) or bool(_FIGURE.fullmatch(cell.strip()))


def _is_word(cell: Any) -> bool:
    return not _is_figure(cell) and not is_marker(cell)


def _typed_columns(rows: list[Row]) -> list[int]:
    """The columns that mostly hold figures, judged by the later rows."""
    columns = zip(*rows[min(len(rows) // 2, ROWS_SEARCHED) :])
    return [n for n, cells in enumerate(columns) if sum(map(_is_figure, cells)) > sum(map(_is_word, cells))]


def _find_header(table: Table, rows: list[Row], used: list[int], typed: list[int]) -> tuple[int | None, int]:
    """The index of the header, if there is one, and the index at which the data starts."""
    counts = Counter(len(_filled(rows[index])) for index in used[:200])
    width = max(counts, key=lambda count: (counts[count] * count, count))
    wide = [index for index in used[:ROWS_SEARCHED] if len(_filled(rows[index])) > width / 2] or used[:1]
    first = wide[0]
    labels = [index for index in wide if _is_labels(rows[index], typed, rows[wide[-1]])]
    # Above a header, a full row is part of a title only if there are few and an empty row follows them.
    before = [index for index in wide if labels and index < labels[0]]
    if before and (len(before) > 8 or _filled(rows[labels[0] - 1])):
        is_narrower = all(len(_filled(rows[index])) < len(_filled(rows[labels[0]])) for index in before)
        labels = labels if is_narrower and labels[0] != used[-1] else []
    if not labels or (before and labels[0] == used[-1]):
        if typed and any(_is_figure(rows[first][n]) for n in typed):
            return None, first
        table.has_sure_names = _differs_from_data(rows[first], [rows[i] for i in used[:200] if i > first])
        return first, first + 1
    header = labels[0]
    for index in wide[wide.index(header) + 1 :][:8]:
        is_fuller = _fullness(rows[index]) > _fullness(rows[header])
        follows_gap = not _filled(rows[index - 1]) and len(_filled(rows[index])) >= width
        if index not in labels:
            break
        if is_fuller or (follows_gap and not any(map(_is_figure, rows[index]))):
            header = index
    following = [index for index in used if index > header][:2]
    if len(following) == 2 and _is_units(rows[following[0]], typed):
        return header, following[1]
    later = [rows[index] for index in used[:200] if index > header]
    recurs = any(
        rows[header][n] == row[n]
        for row in later
        if row != rows[header]
        for n in range(len(row))
        if _filled([row[n]])
    )
    table.has_sure_names = not recurs and not set(following[:1]) & set(labels)
    return header, header + 1


def _fullness(row: Row) -> tuple[int, int]:
    return len(set(_filled(row))), len(_filled(row))


def _is_labels(row: Row, typed: list[int], data: Row) -> bool:
    """Whether a row has names above the columns of figures. Ascending years and dates count as names."""
    cells = [row[n] for n in typed if _filled([row[n]])]
    years = [str(cell).strip() for cell in cells if _is_year(cell)]
    has_years = len(years) == sum(map(_is_figure, cells)) > 1 and years == sorted(set(years))
    has_years = has_years and not _is_year(data[typed[-1]])
    dates = sum(_is_date(row[n]) and not _is_date(data[n]) and _is_figure(data[n]) for n in typed)
    names = sum(map(_is_word, cells)) + len(years) * has_years + dates * (dates > 1)
    return names > 0 and names >= len(cells) / 2


def _is_year(cell: Any) -> bool:
    return bool(re.fullmatch(r"(19|20)\d\d", str(cell).strip()))


def _is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date) or bool(re.match(r"\d{4}-\d\d|\d+/\d+/\d+|[A-Za-z]{3}", str(cell)))


def _is_units(row: Row, typed: list[int]) -> bool:
    cells = [cell for cell in _filled(row) if not is_marker(cell)]
    if not cells:  # a dash for each column that has no unit
        return len(row) > 1 and {cell.strip() for cell in _filled(row)} == {"-"}
    if any(map(_is_figure, cells)) or not any(_is_word(row[n]) for n in typed):
        return False
    is_only_above_figures = all(n in typed or is_marker(cell) for n, cell in enumerate(row))
    return (is_only_above_figures and len(row) > 1) or all(_UNIT.fullmatch(cell.strip()) for cell in cells)


def _differs_from_data(first: Row, data: list[Row]) -> bool:
    """Whether the first row of a table of text is spelled unlike the rest, as a header is."""
    columns = [
        (str(name), [str(cell) for cell in _filled(list(cells))]) for name, *cells in zip(first, *data)
    ]
    if len(columns) < 2 or any(name in cells for name, cells in columns):
        return False
    return any(
        len(cells) > 1
        and _is_word(name)
        and not re.search(sign, name)
        and all(re.search(sign, c) for c in cells)
        for name, cells in columns
        for sign in (r"\d", "@", "^[A-Z]")
    )


def _joined_names(rows: list[Row], header: int, kept: list[int]) -> list[str] | None:
    """The names from two rows, where the lower alone has gaps or repeats."""
    lower = [str(rows[header][n]).strip() for n in kept]
    upper = [str(rows[header - 1][n]).strip() for n in kept] if header else []
    if len(_filled(upper)) < 2 or len(set(_filled(lower))) == len(lower):
        return None
    names, group = [], ""
    for above, name in zip(upper, lower):
        group = above or group  # a merged cell holds its text only on the left
        names.append(f"{group} {name}".strip())
    return names if len(set(names)) == len(names) else None


def _find_footer(rows: list[Row], body: list[int], typed: list[int]) -> list[int]:
    """The last rows, as far as they are totals or remarks."""
    count = 0
    for position in range(len(body) - 1, max(len(body) - MAX_FOOTER, 0), -1):
        row, earlier = rows[body[position]], [rows[index] for index in body[:position]]
        cells = _filled(row)
        is_lone_text = len(cells) == 1 and len(row) > 1 and _is_word(cells[0])
        if _is_total(row, earlier, typed):
            count = len(body) - position
        elif not is_lone_text:
            break
        elif (
            _REMARK.match(cells[0])
            or row.index(cells[0]) in typed
            or (not _filled(rows[body[position] - 1]) and " " in cells[0].strip())
        ):
            count = len(body) - position
    return body[len(body) - count :]


def _is_total(row: Row, earlier: list[Row], typed: list[int]) -> bool:
    words = [(n, cell.strip(" :")) for n, cell in enumerate(row) if _is_word(cell)]
    if words and _TOTAL.fullmatch(words[0][1]) and len(words) == 1:
        place = words[0][0]
        return all(other[place] != row[place] for other in earlier)  # or else it is a category
    is_labelled = bool(words and _TOTAL.match(words[0][1]))
    if not is_labelled and (len(earlier) < 3 or (_filled(row[:1]) and words[:1] != [(0, "All")])):
        return False
    sums = [_is_sum(row[n], [other[n] for other in earlier]) for n in typed if _filled([row[n]])]
    return any(sums) if is_labelled else bool(sums) and all(sums) and len(words) < 2


def _is_sum(total: Any, cells: Row) -> bool:
    try:
        numbers = [float(str(cell).replace(",", ".")) for cell in (total, *cells) if not is_marker(cell)]
    except ValueError:
        return False
    return sum(map(bool, numbers)) > 2 and math.isclose(numbers[0], sum(numbers[1:]), rel_tol=1e-6)


def _rows_that_are_not_data(rows: list[Row], indexes: list[int], names: Row, typed: list[int]) -> list[Note]:
    body = [rows[index] for index in indexes]
    # There are many rows, so the few words that matter are found first.
    labels = [cell for row in body for cell in row[:3] if isinstance(cell, str) and len(cell) < 40]
    found = set(filter(_TOTAL.fullmatch, " ".join({cell.strip(":") for cell in labels}).split()))
    totals = [cell for cell in labels if not found.isdisjoint(cell.strip(":").split())] if found else []
    words = set(filter(_is_word, {row[typed[0]] for row in body})) if len(typed) > 1 else set()
    headers = [
        row
        for row in body
        if row == names or (words and row[typed[0]] in words and all(_is_word(row[n]) for n in typed))
    ]
    headers = headers or [
        rows[index]
        for earlier, index in zip(indexes, indexes[1:])
        if index > earlier + 1
        and any(map(_is_figure, rows[earlier]))
        and not any(map(_is_figure, rows[index]))
    ]
    notes = []
    if totals and typed:
        text = f"CHECK: {len(totals)} row(s) may be totals or subtotals, and are still in the table"
        notes.append(Note(text, quoted(totals)))
    if headers:
        text = f"CHECK: {len(headers)} row(s) look like another header, so there may be several tables here"
        notes.append(Note(text, quoted(_filled(headers[0]))))
    return notes
