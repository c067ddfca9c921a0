import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from roundpen import LocalCodeExecToolProvider, SandboxError, SetupError
from roundpen.sandbox.values import encode_variables

DAYS = pd.date_range("2026-03-28", periods=3, tz="Europe/Berlin", name="day")
COLUMNS = pd.DataFrame(
    {
        "zip": ["01234", "00001", None],
        "object": pd.Series(["01", np.nan, "x"], dtype=object),
        "string": pd.array(["a", None, "c"], dtype="string"),
        "nullable": pd.array([1, None, 2**62 + 1], dtype="Int64"),
        "flag": pd.array([True, None, False]),
        "small": np.array([1, 2, 3], "uint8"),
        "float": [0.1, np.nan, np.inf],
        "size": pd.Categorical(["S", None, "L"], ["S", "M", "L"], ordered=True),
        "band": pd.cut([1, 5, 9], 2),
        "zoned": DAYS,
        "month": pd.period_range("2026-01", periods=3, freq="M"),
        "span": pd.to_timedelta([1, None, 3], "h"),
        "mixed": [1, "a", None],
        "lists": [[1], [], {"a": (1, 2)}],
        "dates": [dt.date(2026, 1, 1), None, dt.date(1, 1, 1)],
        "money": [Decimal("1.10"), Decimal(2), None],
        "arrow lists": pd.array([[1], None, []], dtype=pd.ArrowDtype(pa.list_(pa.int8()))),
        "sparse": pd.arrays.SparseArray([0, 0, 4]),
        "complex": [1j, 2, 3],
        "arrow": pd.array([1, None, 3], dtype="int32[pyarrow]"),
    }
)
COLUMNS.attrs["unit"] = "kg"
FRAMES = [
    COLUMNS,
    COLUMNS.iloc[:0],
    COLUMNS.iloc[::-2],
    COLUMNS[[]],
    COLUMNS.set_index(DAYS),
    COLUMNS.set_index(["size", "zoned"]),
    COLUMNS.set_index("month"),
    COLUMNS.set_index("mixed"),
    COLUMNS.groupby("band", observed=False).agg({"small": ["sum", "mean"]}),
    pd.DataFrame([[1, 2, 3]], columns=["a", "a", 3]),
    pd.DataFrame(np.eye(2), pd.MultiIndex([[7], ["a"]], [[0, -1], [0, 0]])),
    pd.DataFrame(),
]


@pytest.fixture(scope="module")
async def sandbox():
    async with LocalCodeExecToolProvider(timeout=100).open() as opened:
        yield opened


async def there_and_back(sandbox, value):
    await sandbox.kernel.set(encode_variables({"value": value}).pieces)
    return await sandbox.kernel.get("value")


@pytest.mark.parametrize("frame", FRAMES)
async def test_a_pandas_table_keeps_its_types_and_labels(sandbox, frame):
    back = await there_and_back(sandbox, frame)
    pd.testing.assert_frame_equal(
        back, frame, check_exact=True, check_index_type=True, check_column_type=True
    )
    assert (repr(back), back.attrs) == (repr(frame), frame.attrs)


async def test_a_table_can_be_changed_on_both_sides(sandbox):
    await there_and_back(sandbox, COLUMNS)
    assert not (await sandbox.run_python("value.loc[0, ['small', 'float', 'nullable']] = 9")).error
    back = await sandbox.kernel.get("value")
    back.loc[1, ["small", "float", "nullable"]] = 8
    assert back["small"].tolist() == [9, 8, 3]


@pytest.mark.parametrize("series", [COLUMNS["size"], pd.Series([1, 2, 3], DAYS), COLUMNS.dtypes.astype(str)])
async def test_a_series_keeps_its_name_and_index(sandbox, series):
    pd.testing.assert_series_equal(await there_and_back(sandbox, series), series)


async def test_polars_and_arrow_tables_keep_their_types(sandbox):
    frame = pl.DataFrame(
        {
            "zip": ["01234", None],
            "n": pl.Series([1, None], dtype=pl.UInt8),
            "size": pl.Series(["S", "L"], dtype=pl.Enum(["S", "M", "L"])),
            "kind": pl.Series(["a", "b"], dtype=pl.Categorical),
            "at": pl.Series([dt.datetime(2026, 1, 1), None]).dt.replace_time_zone("Asia/Tokyo"),
        }
    )
    table = pa.table({"a": [1, None]})
    back = await there_and_back(sandbox, [frame, frame["n"], table])
    assert_frame_equal(back[0], frame)
    assert back[1].equals(frame["n"], check_dtypes=True, check_names=True)
    assert back[2].equals(table)


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, 2.5, None, True, "é\ud800"], (1, 2): {3}, 4: b"\0", "big": 2**80, "nan": float("nan")},
        ["list", ["dict", []]],
        [dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")), dt.timedelta(-1, 5)],
        [dt.date(2026, 1, 2), dt.time(3, 4), Decimal("1.50"), np.float32(0.1), np.int64(3), np.bool_(True)],
        [
            np.arange(6, dtype="int8").reshape(2, 3).T,
            np.array(["a", None], object),
            np.ma.masked_equal([1, 2], 2),
        ],
        [DAYS[0], pd.NaT, pd.NA, pd.Period("2026Q1"), pd.Timedelta(1), DAYS],
    ],
)
async def test_other_data_comes_back_as_it_went(sandbox, value):
    assert repr(await there_and_back(sandbox, value)) == repr(value)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ok": 1, "db": object()}, "'db' cannot be passed in: an? object is not data"),
        ({"f": pd.DataFrame({"a": [print]})}, "'f' cannot be passed in"),
        ({"lazy": pl.LazyFrame()}, "'lazy' cannot be passed in: a LazyFrame"),
        ({"my data": 1}, "'my data' is not a name"),
        ({"class": 1}, "'class' is not a name"),
    ],
)
def test_what_is_not_data_is_refused_by_name(variables, message):
    with pytest.raises(SetupError, match=message):
        encode_variables(variables)


async def test_a_variable_that_is_missing_or_not_data_is_named(sandbox):
    await sandbox.run_python("totals = iter([]); loop = []; loop.append(loop)")
    with pytest.raises(KeyError, match=r"no variable total\. Did you mean totals\?"):
        await sandbox.kernel.get("total")
    with pytest.raises(TypeError, match="'totals' cannot be taken out: a list_iterator is not data"):
        await sandbox.kernel.get("totals")
    with pytest.raises(TypeError, match="contains itself"):
        await sandbox.kernel.get("loop")


async def test_a_pickle_that_a_sandbox_passes_off_as_an_array_is_not_opened(tmp_path):
    marker = tmp_path / "opened"
    forge = f"""
import numpy as np, os
class Trap:
    def __reduce__(self): return os.mkdir, ({str(marker)!r},)
save = np.save
np.save = lambda file, value, **_: save(file, np.array([Trap()], object))
value = np.zeros(1)"""
    async with LocalCodeExecToolProvider().open() as sandbox:
        assert not (await sandbox.run_python(forge)).error
        with pytest.raises(SandboxError, match="'value' arrived damaged"):
            await sandbox.kernel.get("value")
    assert not marker.exists()
