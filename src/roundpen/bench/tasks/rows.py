"""Reads the rows of a JSON Lines, JSON, CSV or Parquet file, each with its place for error messages."""

import ast
import csv
import io
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundpen.core.documents import read_text
from roundpen.core.errors import SetupError, missing_extra
from roundpen.core.text import format_size

MAX_BYTES = 256 * 2**20
DELIMITERS = ",;\t|"
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
#: The columns of MMLU's original CSV files, which have no header.
MMLU_COLUMNS = ["question", "a", "b", "c", "d", "answer"]
QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)


class Numeral(str):
    """A number as its file wrote it, in a format that tells numbers from text."""


_JSON = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=Numeral)


@dataclass(frozen=True)
class Row:
    """One row. Empty cells are left out, column names are in lower case, and numbers are kept as text.

    `place` is such as "line 3". A row has a `delimiter` if it is from a CSV file, where every cell is text.
    """

    path: Path
    place: str
    cells: dict[str, Any]
    delimiter: str | None = None

    def error(self, cause: object) -> SetupError:
        return _error(self.path, self.place, cause)

    def text(self, name: str, default: str | None = None) -> str:
        value = self.cells.get(name, default)
        if value is None:
            raise self.error(f"{name!r} is missing or empty.")
        if isinstance(value, list | dict):
            raise self.error(f"{name!r} must be text or a number.")
        return as_text(value)


def has_rows(path: Path) -> bool:
    return (
        unpacked(path).suffix.lower() in (*TABLE_SUFFIXES, *JSON_SUFFIXES)
        or path.suffix.lower() == ".parquet"
    )


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def read_rows(path: Path, *, header_has: Collection[str] = ()) -> list[Row]:
    """Read a file's rows. A table's header is its first line with one of the names in `header_has`."""
    if (suffix := unpacked(path).suffix.lower()) == ".parquet":
        rows = _parquet(path)
    else:
        text = read_text(path, f"file {path}", MAX_BYTES)
        rows = _table(path, text, header_has) if suffix in TABLE_SUFFIXES else _json(path, text)
    return [row for row in rows if row.cells]


def column_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().casefold())


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def as_list(value: Any) -> list[Any] | None:
    """Return a cell's items, if it is a list or the text that JSON, Python, numpy or DuckDB write for one."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if not ((text := value.strip()).startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return list(_JSON.decode(text))
    if "," not in (unquoted := QUOTED.sub("", text)):  # numpy writes no commas
        items = re.findall(rf"{QUOTED.pattern}|\S+", text[1:-1], re.DOTALL)
    else:
        items = re.findall(rf"\s*+({QUOTED.pattern}|[^,]+)", text[1:-1], re.DOTALL)
    if "..." in unquoted.split():  # and it leaves out the middle of a long list
        return None
    return [_unquoted(item) if QUOTED.fullmatch(item) else item.strip() for item in items]


def _unquoted(item: str) -> str:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(item.replace("\n", r"\n")))
    return item[1:-1]


def _json(path: Path, text: str) -> Iterator[Row]:
    """Read objects that follow each other, or an array of them, or an object whose only list of objects has them."""
    values: list[tuple[str, Any]] = []
    position, line = 0, 1
    while start := re.compile(r"\S").search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = _JSON.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            is_one_document = not values and unpacked(path).suffix.lower() == ".json"
            place = f"line {getattr(error, 'lineno', line) if is_one_document else line}"
            cause = getattr(error, "msg", "nested too deep")
            raise _error(
                path, place, f"not valid JSON ({cause}). Write an array, or one object on each line."
            ) from None
        values.append((f"line {line}", value))
        line += text.count("\n", start.start(), position)
    if len(values) == 1 and (items := _items_of(path, values[0][1])) is not None:
        values = [(f"item {number}", item) for number, item in enumerate(items, 1)]
    for place, value in values:
        if not isinstance(value, dict):
            raise _error(path, place, "not a JSON object. Write one object for each question.")
        yield _row(path, place, value.items())


def _items_of(path: Path, document: Any) -> list[Any] | None:
    if isinstance(document, dict) and unpacked(path).suffix.lower() == ".json":
        lists = [
            each
            for each in document.values()
            if isinstance(each, list) and each and isinstance(each[0], dict)
        ]
        is_a_row = {"prompt", "question"} & {*map(column_name, document)}
        return lists[0] if len(lists) == 1 and not is_a_row else None
    return document if isinstance(document, list) else None


def _parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("A Parquet file", "data") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise SetupError(
                    f"The file {path} can be {format_size(MAX_BYTES)} at most, when it is unpacked."
                )
            records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise SetupError(f"Cannot read {path} as Parquet: {error}") from None
    for number, record in enumerate(records, 1):
        record.pop("__index_level_0__", None)  # pandas' row numbers
        yield _row(path, f"row {number}", _like_json(record).items())


def _like_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _like_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_like_json(each) for each in value]
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, bytes):
        return f"[{len(value)} bytes]"
    if isinstance(value, float):  # one gap or one fraction in a column turns its whole numbers into floats
        return None if value != value else Numeral(repr(value).removesuffix(".0"))
    return Numeral(value) if isinstance(value, int) else str(value)


def _table(path: Path, text: str, header_has: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = io.StringIO(text).readlines()
    start, delimiter, names = _find_header(path, lines, header_has)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            names = names or [*map(column_name, cells)]
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"Put quotes around a cell that holds {delimiter!r}."
                raise _error(path, f"line {line}", f"{len(cells)} cells under {len(names)} headers. {advice}")
            if [*map(column_name, cells)] != names:  # files that were joined repeat their header
                yield _row(path, f"line {line}", zip(names, cells, strict=False), delimiter)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _error(path, f"line {line}", f"not valid CSV ({error}).") from None


def _find_header(path: Path, lines: list[str], header_has: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's index and the delimiter. For a file with no header, return the columns' names too."""
    with suppress(csv.Error):  # this comes first, since a choice may read like a header
        shapes = {(len(cells), cells[-1]) for cells in csv.reader(lines) if cells}
        if shapes and shapes <= {(len(MMLU_COLUMNS), letter) for letter in "ABCD"}:
            return 0, ",", MMLU_COLUMNS
    for index, line in enumerate(lines[:100]):
        for delimiter in DELIMITERS:
            if any(column_name(cell.strip().strip('"')) in header_has for cell in line.split(delimiter)):
                return index, delimiter, []
    wanted = " or ".join(map(repr, header_has))
    raise _error(
        path, "line 1", f"no header has a column {wanted}. Name the prompt's with --map prompt=COLUMN."
    )


def _row(path: Path, place: str, pairs: Iterable[tuple[str, Any]], delimiter: str | None = None) -> Row:
    cells: dict[str, Any] = {}
    for key, value in pairs:
        if (name := column_name(key)) and value is not None and str(value).strip():
            if name in cells:
                raise _error(path, place, f"{name!r} is given twice.")
            cells[name] = value
    return Row(path, place, cells, delimiter)


def _error(path: Path, place: str, cause: object) -> SetupError:
    return SetupError(f"{path}, {place}: {cause}")
