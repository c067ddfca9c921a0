"""What a user waits for in a new process: the import, and a whole short run."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Figure, medians
from tests.support.model_server import ModelServer, call

STEP = "import pandas as pd; print(pd.read_csv('sales.csv').groupby('region').units.sum().to_dict())"
PRINTED = "{'north': 2450, 'south': 2500}"
#: The price table knows the first, and not the second.
MODELS = {"a hosted model's name": "openai/gpt-6.1-sol", "a local model's name": "ollama/qwen3"}


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, check=True, text=True).stdout.strip()


async def figures():
    yield await importing()
    for kind, model in MODELS.items():
        yield await whole_run(kind, model)


async def importing():
    times = await medians(
        lambda: run(sys.executable, "-c", "from roundpen import Agent"),
        lambda: run(sys.executable, "-c", "from pydantic import BaseModel; import anyio"),
        samples=15,
    )
    return Figure("`from roundpen import Agent`", times[0], "pydantic and anyio", times[1], at_most=1.5)


def reply(request):
    """Run the step, and then answer with what it printed."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return call("finish", answer=last["content"], paths=[])
    return call("python", code=STEP)


async def whole_run(kind, model):
    """With the default settings, so the input is profiled and the run is recorded."""
    with ModelServer(default=reply) as server, tempfile.TemporaryDirectory() as folder:
        rows = "".join(f"{('north', 'south')[units % 2]},{units}\n" for units in range(100))
        Path(folder, "sales.csv").write_text("region,units\n" + rows)
        command = [Path(sys.executable).with_name("roundpen"), "run", "Sum the units by region."]
        flags = ["-i", "sales.csv", "-o", "out", "--model", model, "--base-url", server.url]

        def ours():
            assert PRINTED in run(*command, *flags, cwd=folder)

        def floor():
            assert run(sys.executable, "-c", STEP, cwd=folder) == PRINTED

        times = await medians(ours, floor, samples=9)
    name = f"A whole `roundpen run` of one pandas step, with {kind}"
    return Figure(name, times[0], "the step as a plain script", times[1], at_most=2)
