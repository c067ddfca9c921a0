"""The wait for the first model call with an input of 2 GiB, beside the wait with a small one of the same kind.

The runs are recorded and their inputs profiled, as `roundpen run` does by default. Python's start is left out of
both sides, since it would only bring the ratio closer to 1. Docker needs the image `roundpen-data`.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.measure import Figure, medians
from roundpen import Agent, DockerCodeExecToolProvider, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call
from tests.support.model_server import ModelServer

LARGE = 2 * 1024**3
PROVIDERS = {
    "Local": LocalCodeExecToolProvider,
    "Docker": partial(DockerCodeExecToolProvider, "roundpen-data"),
}


async def figures():
    for kind, suffix, write in (
        ("CSV", ".csv", write_csv),
        ("Parquet", ".parquet", write_parquet),
        ("binary", ".bin", write_binary),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            large, small = Path(scratch, f"large{suffix}"), Path(scratch, f"small{suffix}")
            write(large, sales(500_000), LARGE)
            write(small, sales(200), 1)
            os.sync()  # or the disk is still at work during the samples
            for backend, provider in PROVIDERS.items():
                subjects = (partial(first_call, provider(), path, scratch) for path in (large, small))
                times = await medians(*subjects, samples=7, warm_up=1)
                await check_it_arrives(provider(), large, scratch)
                name = f"{backend}: the first model call, with a {kind} file of 2 GiB"
                yield Figure(name, times[0], "a small one", times[1], at_most=1.3)


async def first_call(provider, path, runs_dir):
    """Seconds until a server on loopback has the first request. The run is cancelled there."""
    waits = []

    def reply(request):
        waits.append(time.perf_counter() - started)
        session.cancel()
        return "Done."

    with ModelServer(default=reply) as server:
        started = time.perf_counter()
        agent = Agent(server.client(), "analyst", tools=[provider])
        async with agent.session(input_files=path, runs_dir=runs_dir) as session:
            await session.run("Describe the data.")
    assert path.suffix == ".bin" or f"({path.name!r}" in session.messages[0].content  # its load line
    return waits[0]


async def check_it_arrives(provider, path, runs_dir):
    model = ScriptedClient([call("shell", command=f"wc -c < {path.name}"), "Done."])
    async with Agent(model, "analyst", tools=[provider]).session(
        input_files=path, runs_dir=runs_dir
    ) as session:
        await session.run("Measure the data.")
    assert str(path.stat().st_size) in model.requests[-1].messages[-1].content


def sales(rows):
    random = np.random.default_rng(0)
    return pa.table(
        {
            "order": np.arange(rows),
            "day": np.datetime64("2024-01-01") + random.integers(0, 366, rows),
            "region": [f"region-{number}" for number in random.integers(0, 8, rows)],
            "product": [f"product-{number}" for number in random.integers(0, 500, rows)],
            "units": random.integers(1, 50, rows),
            "price": random.integers(100, 9999, rows) / 100,
            "margin": random.random(rows),
        }
    )


def write_csv(path, table, size):
    pyarrow.csv.write_csv(table, path)
    rows = path.read_bytes().partition(b"\n")[2]
    with path.open("ab") as file:
        while file.tell() < size:
            file.write(rows)


def write_parquet(path, table, size):
    with pyarrow.parquet.ParquetWriter(
        path, table.schema, compression="none", use_dictionary=False
    ) as writer:
        writer.write_table(table)
        while path.stat().st_size < size:
            writer.write_table(table)


def write_binary(path, table, size):
    block = os.urandom(table.nbytes)
    path.write_bytes(block)
    with path.open("ab") as file:
        while file.tell() < size:
            file.write(block)
