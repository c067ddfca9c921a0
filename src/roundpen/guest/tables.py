"""The pandas, Polars and Arrow values of `values.py`.

Arrow carries a pandas table's columns. Its labels go apart, since Arrow takes only unique names that are text.
"""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SPARE_CELLS = 50_000_000


def encode(encoder: Any, library: str, value: Any) -> Any:
    """Return the tree of a value from one of these libraries, or None if it is not data."""
    module = sys.modules[library]
    if library == "pandas":
        return _encode_pandas(encoder, module, value)
    if library == "polars" and isinstance(value, (module.DataFrame, module.Series)):
        table = value.to_frame() if isinstance(value, module.Series) else value
        if module.Object not in table.dtypes:
            table.write_ipc(file := io.BytesIO())
            return ["polars", [encoder.part(file.getbuffer()), table is not value]]
    if library == "pyarrow" and isinstance(value, module.Table):
        return ["arrow", _write_arrow(encoder, value)]
    return None


def decode(decoder: Any, kind: str, contents: Any) -> Any:
    if kind == "arrow":
        return _read_arrow(decoder, contents)
    if kind == "polars":
        import polars

        table = polars.read_ipc(bytes(decoder.part(contents[0])))
        return table.to_series() if contents[1] else table
    import pandas

    if kind in ("NA", "NaT"):
        return getattr(pandas, kind)
    if kind == "index":
        return _decode_index(decoder, pandas, contents)
    if kind == "cell":
        return _decode_columns(decoder, pandas, contents).iloc[0, 0]
    table = _decode_columns(decoder, pandas, contents["data"], contents["rows"])
    table.index = decoder.value(contents["index"])
    labels, table.attrs = decoder.value(contents["labels"])
    if kind == "series":
        table = table.iloc[:, 0]
        table.name = labels
    else:
        table.columns = labels
    return table


def as_pandas(value: Any) -> Any:
    """Turn an Arrow table into a DataFrame, where there is pandas. Any other value stays as it is."""
    pyarrow = sys.modules.get("pyarrow")
    if not (pyarrow and isinstance(value, pyarrow.Table) and find_spec("pandas")):
        return value
    import pandas

    frame = value.rename_columns([str(number) for number in range(value.num_columns)])
    frame = frame.replace_schema_metadata().to_pandas()
    for number, column in enumerate(value.columns):
        if column.null_count and pyarrow.types.is_integer(
            column.type
        ):  # as floats, large ones would be rounded
            nullable = pandas.UInt64Dtype() if column.type == pyarrow.uint64() else pandas.Int64Dtype()
            frame[str(number)] = nullable.__from_arrow__(column)
    frame.columns = value.column_names
    return frame


def contents_of(value: Any) -> list[bytes] | None:
    """Bytes that equal tables share, however they are sliced or chunked. None for any other value."""
    pandas, polars, pyarrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        frame = pandas.DataFrame(value)
        with suppress(TypeError):  # a cell holds a list
            rows = pandas.util.hash_pandas_object(frame).to_numpy()
            return [ascii(list(frame.columns)).encode(), rows.tobytes()]
    if polars and isinstance(value, polars.DataFrame):
        return [ascii(value.to_dict(as_series=False)).encode()]
    if pyarrow and isinstance(value, pyarrow.Table):
        return [ascii([value.column_names, *(column.to_pylist() for column in value.columns)]).encode()]
    return None


def _encode_pandas(encoder: Any, pandas: Any, value: Any) -> Any:
    if value is pandas.NA or value is pandas.NaT:
        return ["NA" if value is pandas.NA else "NaT", None]
    if isinstance(value, (pandas.Timestamp, pandas.Timedelta, pandas.Period, pandas.Interval)):
        return ["cell", _encode_columns(encoder, pandas, [pandas.Series([value])])]
    if isinstance(value, pandas.Index):
        return ["index", _encode_index(encoder, pandas, value)]
    if isinstance(value, pandas.Series):
        kind, labels, columns = "series", value.name, [value]
    elif isinstance(value, pandas.DataFrame):
        kind, labels, columns = "frame", value.columns, [column for _, column in value.items()]
    else:
        return None
    data, index = _encode_columns(encoder, pandas, columns), encoder.tree(value.index)
    labels = encoder.tree([labels, value.attrs])
    return [kind, {"data": data, "rows": len(value), "index": index, "labels": labels}]


def _encode_index(encoder: Any, pandas: Any, index: Any) -> Any:
    tree = {"names": encoder.tree(list(index.names))}
    if isinstance(index, pandas.RangeIndex):
        return {**tree, "range": [int(index.start), int(index.stop), int(index.step)]}
    if isinstance(index, pandas.MultiIndex):
        return {**tree, "levels": encoder.tree([list(index.levels), list(index.codes)])}
    frequency = index.freqstr if isinstance(index, (pandas.DatetimeIndex, pandas.TimedeltaIndex)) else None
    labels = _encode_columns(encoder, pandas, [pandas.Series(index, dtype=index.dtype)])
    return {**tree, "labels": labels, "frequency": frequency}


def _decode_index(decoder: Any, pandas: Any, tree: Any) -> Any:
    if "range" in tree:
        index = pandas.RangeIndex(*tree["range"])
    elif "levels" in tree:
        index = pandas.MultiIndex(*decoder.value(tree["levels"]))
    else:
        labels = _decode_columns(decoder, pandas, tree["labels"])[0]
        index = pandas.Index(labels, dtype=labels.dtype, tupleize_cols=False)
        if tree["frequency"]:
            try:
                index.freq = tree["frequency"]
            except ValueError:  # it has holidays of its own, or another name in this version of pandas
                index.freq = index.inferred_freq
    index.names = decoder.value(tree["names"])
    return index


def _encode_columns(encoder: Any, pandas: Any, columns: list[Any]) -> Any:
    """Each column is `None` if Arrow keeps its type, and otherwise says how it is made."""
    import pyarrow

    plain: dict[str, Any] = {}
    others: list[Any] = []
    for number, column in enumerate(column.reset_index(drop=True) for column in columns):
        dtype, other = column.dtype, None
        if isinstance(dtype, pandas.CategoricalDtype):
            other, column = (
                ["category", encoder.tree(dtype.categories), bool(dtype.ordered)],
                column.cat.codes,
            )
        elif isinstance(dtype, getattr(pandas, "ArrowDtype", ())):
            other, column = ["arrow", encoder.tree(pyarrow.table([pyarrow.array(column.array)], ["0"]))], None
        elif isinstance(dtype, pandas.SparseDtype):
            other, column = ["sparse", encoder.tree([column.to_numpy(), dtype.fill_value])], None
        elif dtype.kind == "c":
            other, column = ["cells", encoder.tree(column.to_numpy())], None
        elif pandas.api.types.is_object_dtype(dtype):
            missing = column[column.isna()]
            if pandas.api.types.infer_dtype(column) == "string" and len({*map(type, missing)}) < 2:
                other = ["text", encoder.tree(missing.iloc[0] if len(missing) else None)]
            else:
                other, column = ["cells", encoder.tree(column.to_numpy())], None
        others.append(other)
        if column is not None:
            plain[str(number)] = column
    table = pyarrow.Table.from_pandas(pandas.DataFrame(plain, copy=False), preserve_index=False)
    return [_write_arrow(encoder, table), others]


def _decode_columns(decoder: Any, pandas: Any, tree: Any, rows: int = 0) -> Any:
    plain, columns = _read_arrow(decoder, tree[0]).to_pandas(), {}
    for number, other in enumerate(tree[1]):
        column = plain.get(str(number))
        if other and other[0] == "category":
            column = pandas.Categorical.from_codes(column, decoder.value(other[1]), other[2])
        elif other and other[0] == "text":
            cells = column.to_numpy(object, copy=True)
            cells[column.isna().to_numpy()] = decoder.value(other[1])
            column = pandas.Series(cells, dtype=object)
        elif other and other[0] == "arrow":
            column = pandas.arrays.ArrowExtensionArray(decoder.value(other[1])[0])
        elif other and other[0] == "sparse":
            cells, fill_value = decoder.value(other[1])
            column = pandas.arrays.SparseArray(cells, fill_value=fill_value)
        elif other:
            cells = decoder.value(other[1])
            column = pandas.Series(cells, dtype=cells.dtype)
        columns[number] = column
    return pandas.DataFrame(columns, index=None if columns else range(rows), copy=False)


def _write_arrow(encoder: Any, table: Any) -> Any:
    import pyarrow

    def write(sink: Any) -> Any:
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink

    buffer = pyarrow.allocate_buffer(
        write(pyarrow.MockOutputStream()).size()
    )  # a growing one is copied often
    write(pyarrow.FixedSizeBufferWriter(buffer))
    return encoder.part(buffer)


def _read_arrow(decoder: Any, place: Any) -> Any:
    import pyarrow

    table = pyarrow.ipc.open_stream(pyarrow.py_buffer(decoder.part(place))).read_all()
    # A column of nulls takes no room here, whatever its length, and much room in pandas.
    if not decoder.is_trusted and table.num_rows * table.num_columns > 8 * place[1] + SPARE_CELLS:
        raise ValueError("a table has more cells than its size allows")
    table.validate(
        full=not decoder.is_trusted
    )  # a wrong offset would otherwise be read from the host's memory
    return table
