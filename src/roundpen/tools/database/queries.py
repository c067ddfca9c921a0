"""Running one query within its limits, into a DataFrame."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import time
from decimal import Decimal
from typing import Any

import anyio
import pandas
import pyarrow

from roundpen.core.errors import ToolError
from roundpen.core.text import format_size
from roundpen.tools.database.dialects import Dialect

MAX_BYTES = 2 * 1024**3
BATCH_BYTES, BATCH_ROWS = 16 * 1024**2, 50_000
STOP_SECONDS = 5.0
NARROW_IT = "Nothing was returned. Filter or aggregate in the query."
#: What `infer_dtype` calls the columns that keep their type. Any other becomes text.
TYPED = {"integer", "floating", "mixed-integer-float", "boolean", "string", "bytes", "empty"}
TYPED |= {"date", "datetime", "time", "timedelta"}
#: pandas would otherwise turn a column with a missing value into floats, and round large numbers.
NULLABLE = {pyarrow.int64(): pandas.Int64Dtype(), pyarrow.bool_(): pandas.BooleanDtype()}


@dataclass
class Query:
    dialect: Dialect
    text: str
    max_rows: int
    _cursor: Any = field(default=None, init=False)
    _is_stopped: bool = field(default=False, init=False)

    async def run(self, timeout: float) -> pandas.DataFrame:
        """Return all the rows, or raise. A timeout or a cancellation also stops the query in the database."""
        try:
            with anyio.fail_after(timeout):
                names, rows = await anyio.to_thread.run_sync(self._fetch, abandon_on_cancel=True)
        except TimeoutError:
            raise ToolError(f"The query was stopped after {timeout:g} s. {NARROW_IT}") from None
        finally:
            await self._stop()
        return await anyio.to_thread.run_sync(_frame, names, rows, abandon_on_cancel=True)

    async def _stop(self) -> None:
        """An interrupt is lost if it comes just before a statement starts, so it is repeated."""
        self._is_stopped = True
        with anyio.move_on_after(STOP_SECONDS, shield=True):
            while (cursor := self._cursor) is not None:
                with suppress(Exception):  # it may have ended meanwhile
                    await anyio.to_thread.run_sync(self.dialect.interrupt, cursor, abandon_on_cancel=True)
                await anyio.sleep(0.05)

    def _fetch(self) -> tuple[list[str], list[Sequence[Any]]]:
        with self.dialect.cursor() as self._cursor:
            try:
                return ([], []) if self._is_stopped else self._read(self._cursor)
            finally:
                self._cursor = None

    def _read(self, cursor: Any) -> tuple[list[str], list[Sequence[Any]]]:
        """The size of each batch is estimated from its last row, and sets the number of rows in the next."""
        cursor.execute(self.text)
        if not cursor.description:
            raise ToolError("That statement gives no rows. Send one SELECT.")
        names = [column[0] for column in cursor.description]
        rows: list[Sequence[Any]] = []
        wanted, size = 10, 0
        while not self._is_stopped and (batch := cursor.fetchmany(wanted)):
            rows += batch
            row_size = sum(map(sys.getsizeof, batch[-1]))
            size += row_size * len(batch)
            if len(rows) > self.max_rows:
                raise ToolError(f"The result has more than {self.max_rows:,} rows. {NARROW_IT}")
            if size > MAX_BYTES:
                raise ToolError(f"The result is larger than {format_size(MAX_BYTES)}. {NARROW_IT}")
            wanted = min(BATCH_BYTES // row_size, BATCH_ROWS, self.max_rows - len(rows)) + 1
        return names, rows


def _frame(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> pandas.DataFrame:
    columns: dict[str, pandas.Series] = {}
    for place, name in enumerate(names):
        unique, number = name, 1
        while unique in columns or (number > 1 and unique in names):  # a join repeats names
            unique = f"{name}_{(number := number + 1)}"
        columns[unique] = _column([row[place] for row in rows])
    return pandas.DataFrame(columns, copy=False)


def _column(values: list[Any]) -> pandas.Series:
    kinds = {*map(type, values)} - {type(None)}
    if kinds == {Decimal}:
        values = _from_decimals(values)
    has_zones = time in kinds and any(getattr(value, "tzinfo", None) for value in values)  # Arrow drops them
    if pandas.api.types.infer_dtype(values) in TYPED and not has_zones:
        # A number too large for 64 bits stays exact as text.
        with suppress(pyarrow.ArrowException, OverflowError):
            array = pyarrow.array(values)
            return array.to_pandas(
                date_as_object=False, types_mapper=NULLABLE.get if array.null_count else None
            )
    return pyarrow.array(map(_as_text, values), pyarrow.string()).to_pandas()


def _from_decimals(values: list[Decimal | None]) -> list[Any]:
    """Floats, unless the numbers are written whole, or are whole ones that a float would round."""
    numbers = [value for value in values if value is not None]
    is_whole = all(number.same_quantum(1) for number in numbers) or (
        all(number.is_finite() and number == int(number) for number in numbers)
        and any(number != float(number) for number in numbers)
    )
    return [value if value is None else int(value) if is_whole else float(value) for value in values]


def _as_text(value: Any) -> str | None:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)
