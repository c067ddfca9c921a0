"""Parquet, with pyarrow or else DuckDB."""

from __future__ import annotations

import io
from importlib.util import find_spec
from typing import Iterator

from ..host_files import NotCopied
from ..tables import Source, Table

BYTES_PER_CELL = 10


def tables(source: Source, budget: int, shows_values: bool) -> Iterator[Table]:
    yield (_with_pyarrow if find_spec("pyarrow") or source.opener else _with_duckdb)(source, budget)


def _with_pyarrow(source: Source, budget: int) -> Table:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(source.open(), buffer_size=1024**2, pre_buffer=False)
    table = Table(f"pd.read_parquet({source.code}", rows=file.metadata.num_rows)
    limit = max(budget // BYTES_PER_CELL // file.metadata.num_columns, 20)
    if file.metadata.num_rows > limit:
        sample = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_batches([next(file.iter_batches(limit))]), sample)
        table.is_sampled, table.sample = True, sample.getvalue()
        table.stand_ins = {source.code: "io.BytesIO(sample)"}
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    if any(isinstance(name, str) and not name.startswith("__") for name in indexes):
        table.trim = ".reset_index()"
    return table


def _with_duckdb(source: Source, budget: int) -> Table:
    import duckdb

    if source.is_on_host:
        raise NotCopied
    relation = duckdb.read_parquet(source.path)
    rows, columns = relation.shape
    limit = max(budget // BYTES_PER_CELL // columns, 20)
    call = f"duckdb.read_parquet({source.code}"
    stand_ins = {f"{call})": f"{call}).limit({limit})"}
    return Table(call, trim=".df()", stand_ins=stand_ins, is_sampled=rows > limit, rows=rows)
