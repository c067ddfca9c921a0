"""Passing a table of a million rows into a session's kernel and out of it."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import Figure, medians
from roundpen import LocalCodeExecToolProvider
from roundpen.sandbox.values import encode_variables

ROWS = 1_000_000


def make_table():
    rng = np.random.default_rng(0)
    columns = {
        "id": np.arange(ROWS),
        "amount": rng.random(ROWS),
        "customer": pd.Series(rng.integers(0, 100_000, ROWS)).astype(str),
        "time": pd.date_range("2026", periods=ROWS, freq="s", tz="UTC"),
        "region": pd.Categorical(rng.choice(["North", "South", "West"], ROWS)),
        "units": pd.array(rng.integers(0, 9, ROWS), "Int64"),
    }
    return pd.DataFrame(columns)


async def figures():
    table = make_table()
    async with LocalCodeExecToolProvider().open() as sandbox:
        with tempfile.TemporaryDirectory() as folder:

            def through_a_file():
                table.to_feather(Path(folder, "table.arrow"), compression="uncompressed")
                pd.read_feather(Path(folder, "table.arrow"))

            floor, passed_in, taken_out = await medians(
                through_a_file,
                lambda: sandbox.kernel.set(encode_variables({"table": table}).pieces),
                lambda: sandbox.kernel.get("table"),
                samples=15,
            )
    for name, seconds in (("into the kernel", passed_in), ("out of it", taken_out)):
        yield Figure(
            f"A table of a million rows, {name}", seconds, "an Arrow file, written and read", floor, at_most=3
        )
