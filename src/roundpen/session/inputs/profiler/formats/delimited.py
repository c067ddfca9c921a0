"""CSV and other text with separators."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter
from itertools import islice
from typing import Iterator

from ..layout import lay_out
from ..tables import Note, Source, Table, Unreadable, quoted

SEPARATORS = ("\t", ";", "|", ",")
#: A large file is sampled at its start and at this many later places, the last of which is its end.
PLACES = 8
#: The time depends on the number of rows as well as on the bytes, so short lines get a smaller sample.
MAX_LINES = 20_000
#: Any sample is a tiny part of a file of this size, so a smaller one misses little more, and is done sooner.
HUGE = 256 * 1024**2


def tables(source: Source, budget: int, shows_values: bool) -> Iterator[Table]:
    with source.open() as file:
        data = file.read(budget + 1)
    if (lines := data.count(b"\n")) > MAX_LINES:
        budget = len(data) * MAX_LINES // lines
    if (source.size or 0) > HUGE and lines > 1000:
        budget //= 2
    table = Table(f"pd.read_csv({source.code}", is_sampled=len(data) > budget)
    encoding = _encoding(source, data)
    text = data[: budget // 2 if table.is_sampled else None].decode(encoding, "replace")
    if table.is_sampled:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
        if not text:
            raise Unreadable("its lines are too long to sample")
    dialect = _dialect(text[:65536], source.suffix)
    if table.is_sampled:
        text = _extend_sample(table, source, text, encoding, dialect, budget)
    grid = _parse(text, dialect)
    if source.suffix in (".txt", ".dat") and not _is_regular(grid):
        return

    if dialect["delimiter"] != ",":
        table.options["sep"] = repr(dialect["delimiter"])
    if dialect["skipinitialspace"]:
        table.options["skipinitialspace"] = "True"
    if not encoding.startswith("utf-8"):
        table.options["encoding"] = repr(encoding)
    if not encoding.startswith("utf"):
        table.notes.append(Note("CHECK: the encoding is a guess"))
    if "\0" in text:
        raise Unreadable("it holds NUL characters, at which pandas cuts a value short")
    lay_out(table, grid, skips_blank_lines=True)
    table.notes += _doubts(table, grid, dialect)
    if table.is_sampled:
        table.sample = text.encode(encoding, "replace")
        table.stand_ins = {source.code: "io.BytesIO(sample)"}
        if source.size:
            table.rows, table.is_estimate = len(grid) * source.size // len(table.sample), True
    yield table


def _doubts(table: Table, grid: list[list[str]], dialect: dict[str, str | bool]) -> Iterator[Note]:
    """Signs that the text was split into other rows or columns than its author meant."""
    separator = str(dialect["delimiter"])
    if joined := [
        cell
        for row in grid
        for cell in row
        if ("\n" in cell or "\r" in cell) and cell.count(separator) >= len(row) - 1
    ]:
        text = f"CHECK: {len(joined)} cell(s) hold line breaks and separators, so a stray quote may have joined rows"
        yield Note(text, quoted(joined, 1))
    has_bare_title = "skiprows" in table.options and len(grid[0]) == 1 and bool(grid[1])
    has_clear_header = table.has_sure_names and "header" not in table.options
    if separator == "," and has_bare_title and (dialect["skipinitialspace"] or not has_clear_header):
        yield Note(
            "AMBIGUOUS: the first line is taken for a title. If it is the header of one column whose values hold"
            " commas, read the file with sep='\\t' and no other option"
        )


def signature(source: Source) -> bytes:
    """The first line, which files with the same columns share."""
    with source.open() as file:
        return re.split(b"[\r\n]", file.read(4096))[0]


def _encoding(source: Source, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return source.encoding or "utf-16"
    for name in (source.encoding, "utf-8", "cp1252"):
        try:
            codecs.getincrementaldecoder(name or "utf-8")().decode(data)
        except UnicodeError:
            continue
        return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else name or "utf-8"
    return "latin-1"


def _parse(text: str, dialect: dict[str, str | bool], limit: int | None = None) -> list[list[str]]:
    csv.field_size_limit(len(text) + 1)
    return list(islice(csv.reader(io.StringIO(text, newline=""), **dialect), limit))  # type: ignore[arg-type]


def _dialect(text: str, suffix: str) -> dict[str, str | bool]:
    """The separator that gives most rows the same width. `csv.Sniffer` is misled by titles and decimal commas."""

    def regularity(separator: str) -> tuple[float, int]:
        rows = [row for row in _parse(text, {"delimiter": separator}, 200) if row]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        is_inside_fields = count < len(rows) / 3
        return (0 if is_inside_fields else count), 0 if separator == "," and _has_others(rows) else width

    separator = max(SEPARATORS, key=regularity)
    lines = [line for line in text.splitlines()[:200] if line.strip()]
    if (
        len(lines) > 1
        and "," not in lines[0]
        and all(re.fullmatch(r"-?[\d.]+(,\d+)?", line) for line in lines[1:])
    ):
        separator = ";" if "," in text else ","  # one column, whose commas are part of its numbers
    elif not regularity(separator)[0]:
        if _is_aligned(lines):
            return {"delimiter": " ", "skipinitialspace": True}
        separator = "\t" if suffix == ".tsv" else ","
    rows = _parse(text, {"delimiter": separator}, 200)
    later = [cell for row in rows for cell in row[1:] if cell]
    has_spaces = bool(later) and sum(cell.startswith(" ") for cell in later) > len(later) * 0.7
    return {"delimiter": separator, "skipinitialspace": has_spaces}


def _is_aligned(lines: list[str]) -> bool:
    """Whether the lines are columns of numbers with spaces between them."""
    widths = {len(line.split()) for line in lines[:-1]}  # the last line may be cut short
    return (
        len(widths) == 1 and widths != {1} and all(re.fullmatch(r"[-+\d.eE ]+", line) for line in lines[1:])
    )


def _has_others(rows: list[list[str]]) -> bool:
    """Whether every row that was split at commas also has another separator, which is then the likelier one."""
    return any(all(separator in "".join(row) for row in rows) for separator in SEPARATORS[:-1])


def _is_regular(grid: list[list[str]]) -> bool:
    widths = [len(row) for row in grid if row]
    width = max(set(widths), key=widths.count, default=0)
    return width > 1 and widths.count(width) > max(len(widths) * 0.7, 1)


def _extend_sample(
    table: Table, source: Source, start: str, encoding: str, dialect: dict[str, str | bool], budget: int
) -> str:
    """Add lines from all over the file, where that is possible without reading up to them."""
    rows = _parse(start, dialect)
    has_long_rows = any("\n" in cell for row in rows for cell in row)
    if has_long_rows:  # so the sample may end inside quotes
        lines = start.splitlines(keepends=True)
        while lines and start.count('"') % 2:
            start = start[: -len(lines.pop())]
    if (
        has_long_rows
        or source.opener
        or not source.size
        or encoding in ("utf-16", "utf-32")
        or "\n" not in start
    ):
        table.has_end = False
        return start
    size, offset = budget // 2 // PLACES, budget // 2
    with source.open() as file:
        for place in range(1, PLACES + 1):
            file.seek(offset + (source.size - offset) * place // PLACES - size)
            piece = file.read(size).partition(b"\n")[2]
            piece = piece if place == PLACES else piece[: piece.rfind(b"\n") + 1]
            try:
                start += piece.decode(encoding)
            except UnicodeError:
                raise Unreadable("its later lines are in another encoding than its first") from None
    return start
