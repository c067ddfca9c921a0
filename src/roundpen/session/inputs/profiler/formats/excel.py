"""Workbooks. openpyxl is slow, so a large one is first cut down to the start and the end of each sheet."""

from __future__ import annotations

import io
import itertools
import re
import zipfile
from typing import IO, Any, Iterator

import pandas as pd

from ..layout import lay_out
from ..tables import Note, Source, Table, Unreadable, quoted

MAX_UNPACKED = 48 * 1024**2
MAX_OTHER_FORMAT = 3 * 1024**2
_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_STRINGS = "xl/sharedStrings.xml"
_ROW = re.compile(rb'(<row [^>]*?\br=")(\d+)')
_STRING_CELL = re.compile(rb'(<c [^>]*\bt="s"[^>]*>\s*<v>)(\d+)')
_MERGED = re.compile(rb'<mergeCell ref="([A-Z]+(\d+):[A-Z]+(\d+))"')
#: A formula's cell and its stored result. A result of the type "str" may rightly be empty.
_FORMULA = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f\b[^>]*>(?:[^<]*</f>)?(?:<v>([^<]*))?')
_PADDED_FORMAT = re.compile(r"0[-0\\ ]*0(;|$)")
ROWS_CHECKED_FOR_FORMATS = 50


def tables(source: Source, budget: int, shows_values: bool) -> Iterator[Table | tuple[str, Exception]]:
    if source.suffix in (".xlsx", ".xlsm"):
        data, cut = _cut_down(source.open(), budget // 3)
    elif (source.size or 0) <= MAX_OTHER_FORMAT:
        data, cut = source.open().read(), {}
    else:
        raise Unreadable("it is too large to read quickly in this format")
    book = pd.ExcelFile(io.BytesIO(data))
    for name in book.sheet_names:
        table = Table(f"pd.read_excel({source.code}", {"sheet_name": repr(name)}, part=name)
        table.sample, table.stand_ins = book, {source.code: "sample"}
        try:
            _read_sheet(table, book, data, cut)
        except Unreadable as error:
            yield name, error
        else:
            yield table


def _read_sheet(table: Table, book: pd.ExcelFile, data: bytes, cut: dict[str, tuple[int, bool]]) -> None:
    sheet = book.book[table.part] if book.engine == "openpyxl" else None
    if place := cut.get(getattr(sheet, "_worksheet_path", "")):
        table.is_sampled = table.is_estimate = True
        table.rows, table.has_end = place
    frame = book.parse(table.part, header=None, dtype=object, keep_default_na=False)
    errors = int(frame.isna().sum().sum())
    start = lay_out(table, frame.where(frame.notna(), "#N/A").to_numpy().tolist(), skips_blank_lines=False)
    if errors:
        table.notes.append(Note(f"{errors} cell(s) hold spreadsheet errors, and are read as missing"))
    if getattr(sheet, "sheet_state", "visible") != "visible":
        table.notes.append(Note("the sheet is hidden"))
    if sheet is not None:
        table.notes += _doubts(
            sheet, zipfile.ZipFile(io.BytesIO(data)).read(sheet._worksheet_path), start + 1
        )


def _doubts(sheet: Any, xml: bytes, first_row: int) -> Iterator[Note]:
    """Where a spreadsheet shows other values than pandas reads. A cell's address is no value, so it is in the text."""
    merged = [
        cells.decode() for cells, top, end in _MERGED.findall(xml) if int(end) > max(int(top), first_row)
    ]
    if merged:
        yield Note(
            f"CHECK: cells are merged downwards ({quoted(merged)}) and load as missing below their first row,"
            " so labels need .ffill()"
        )
    formulas = _FORMULA.findall(xml)
    # A library that writes formulas without calculating them stores nothing, or 0 for every one.
    unknown = (b"", b"0") if all(result == b"0" for _, result in formulas) else (b"",)
    if uncalculated := [cell.decode() for cell, result in formulas if result in unknown]:
        yield Note(
            f"CHECK: formulas seem not to be calculated ({quoted(uncalculated)}), and load as missing or 0"
        )
    padded = [
        cell.column_letter
        for row in sheet.iter_rows(first_row, first_row + ROWS_CHECKED_FOR_FORMATS)
        for cell in row
        if isinstance(cell.value, (int, float)) and _PADDED_FORMAT.match(cell.number_format)
    ]
    if padded:
        yield Note(
            f"CHECK: the sheet's column(s) {quoted(padded, 8)} show leading zeros, which the loaded numbers lack"
        )


def _cut_down(file: IO[bytes], budget: int) -> tuple[bytes, dict[str, tuple[int, bool]]]:
    """A smaller workbook, and for each sheet that was cut, about how many rows it has and whether its end is kept."""
    original = zipfile.ZipFile(file)
    sizes = {each.filename: each.file_size for each in original.infolist()}
    sheets = [name for name in sizes if _SHEET.fullmatch(name)]
    share = max(budget // max(sum(sizes[name] > budget // 16 for name in sheets), 1), budget // 16)
    reads_ends = sum(sizes[name] for name in sheets) <= MAX_UNPACKED
    parts, cut = {}, {}
    for name in sizes:
        if name in sheets and sizes[name] > share:
            xml = original.open(name).read(sizes[name] if reads_ends else share)
            parts[name], rows = _start_and_end(xml, share, sizes[name])
            cut[name] = rows, reads_ends
        elif name.endswith((".xml", ".rels")) and name != _STRINGS:
            is_unused = re.search("calcChain|pivotCacheRecords", name)
            parts[name] = b"" if is_unused else original.open(name).read(MAX_UNPACKED)
    if _STRINGS in sizes:
        parts[_STRINGS] = original.open(_STRINGS).read(MAX_UNPACKED)
        if cut:
            _drop_unused_strings(parts, sheets)
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as smaller:
        for name, data in parts.items():
            smaller.writestr(name, data)
    return result.getvalue(), cut


def _start_and_end(xml: bytes, share: int, size: int) -> tuple[bytes, int]:
    start = xml[: xml.rfind(b"</row>", 0, share * 7 // 8) + len(b"</row>")]
    numbers = [int(number) for _, number in _ROW.findall(start)]
    if not numbers:
        raise Unreadable("it is large, and its sheets cannot be sampled")
    end, rows = b"", numbers[-1] * size // len(start)
    if len(xml) == size:
        last = xml.rfind(b"</row>") + len(b"</row>")
        end = xml[
            xml.find(b"</row>", max(last - share // 8, len(start) - len(b"</row>"))) + len(b"</row>") : last
        ]
        rows = max([int(number) for _, number in _ROW.findall(end)] or numbers)
        following = itertools.count(numbers[-1] + 1)
        end = _ROW.sub(lambda match: b"%s%d" % (match[1], next(following)), end)
    merged = re.search(rb"<mergeCells\b.*</mergeCells>", xml, re.DOTALL)
    return start + end + b"</sheetData>" + (merged[0] if merged else b"") + b"</worksheet>", rows


def _drop_unused_strings(parts: dict[str, bytes], sheets: list[str]) -> None:
    """Cells refer to their text by its number in one list, all of which openpyxl would parse."""
    used: dict[int, int] = {}
    for name in sheets:
        parts[name] = _STRING_CELL.sub(
            lambda match: b"%s%d" % (match[1], used.setdefault(int(match[2]), len(used))), parts[name]
        )
    last = max(used, default=0)
    opening, *strings = parts[_STRINGS].replace(b"<si/>", b"<si></si>").split(b"<si>", last + 2)
    if used and (last >= len(strings) or b"</si>" not in strings[last]):
        raise Unreadable("it has too much text to sample")
    kept = (b"<si>" + strings[number].partition(b"</si>")[0] + b"</si>" for number in used)
    parts[_STRINGS] = opening + b"".join(kept) + b"</sst>" if strings else opening
