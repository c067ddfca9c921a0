"""Roundpen beside other harnesses, on one image. The first run installs them, outside the checkout."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.measure import Figure, medians
from benchmarks.peers.install import IMAGE, install, output_of
from benchmarks.workloads import ANALYSIS, DERIVE, LOAD, write_files, write_sales

DRIVERS = {
    "Stirrup": "stirrup",
    "OpenAI Agents": "openai_agents",
    "SWE-ReX": "swe_rex",
    "ipykernel": "ipykernel",
}
IMPORTS = {
    "Stirrup": "from stirrup import Agent",
    "OpenAI Agents": "from agents import Agent",
    "SWE-ReX": "from swerex.deployment.docker import DockerDeployment",
}
SANDBOXES = ("Stirrup", "OpenAI Agents", "SWE-ReX")
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "SWE_REX_LOG_STREAM_LEVEL": "ERROR",
}


async def figures():
    python = install()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = os.environ | QUIET | dict.fromkeys(("TMPDIR", "IPYTHONDIR"), str(scratch))
        stack.enter_context(no_container_left())
        ours, local = (stack.enter_context(driver(sys.executable, "roundpen", env)) for _ in range(2))
        peers = {name: stack.enter_context(driver(python, each, env)) for name, each in DRIVERS.items()}
        for ask in (ours, ours, peers["Stirrup"], *peers.values()):  # a second sandbox is the child
            ask("start", IMAGE)
        local("start", None)
        peers["SWE-ReX"]("start_sessions")
        for row in (
            *steps(ours, local, peers),
            *files(ours, peers, scratch),
            *life_cycles(ours, peers),
            analysis(ours, peers["Stirrup"], scratch),
            imports(python, env),
        ):
            for figure in await row():
                yield figure


@contextmanager
def no_container_left():
    listing = partial(output_of, "docker", "ps", "--all", "--quiet", f"--filter=ancestor={IMAGE}")
    before = listing().split()
    yield
    if left := set(listing().split()) - set(before):
        raise RuntimeError(f"Containers were left. Run: docker rm --force {' '.join(left)}")


@contextmanager
def driver(python, name, env):
    """Yields a function that has a method of `with_NAME.py` called, and returns its seconds."""
    command = [python, "-m", f"benchmarks.peers.with_{name}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, **pipes) as process:

        def ask(*request, repeats=1):
            print(json.dumps([request, repeats]), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"The driver for {name} failed at {request[0]}. Its error is above.")
            return float(answer)

        yield ask


async def compare(name, ours, others, *, targets=None, **sampling):
    """A figure for each of `others`. `targets` gives, by name, the most that we may take of its time."""
    our_time, *times = await medians(ours, *others.values(), **{"samples": 5, "warm_up": 1} | sampling)
    return [
        Figure(name, our_time, other, time, at_most=(targets or {}).get(other))
        for other, time in zip(others, times, strict=True)
    ]


def each_of(peers, names, *request, repeats=1):
    return {name: partial(peers[name], *request, repeats=repeats) for name in names}


def steps(ours, local, peers):
    for name, method, repeats in (("one command", "command", 5), ("a step with pandas", "pandas_step", 1)):
        others = each_of(peers, SANDBOXES, method, repeats=repeats)
        others["SWE-ReX, keeping state"] = partial(peers["SWE-ReX"], f"{method}_in_session", repeats=repeats)
        yield partial(compare, f"Docker: {name}", partial(ours, method, repeats=repeats), others)
    kernel = each_of(peers, ["ipykernel"], "empty_cell", repeats=50)
    for name, ask, share in (("Docker", ours, 1 / 10), ("Local", local, 1 / 5)):
        cell = partial(ask, "empty_cell", repeats=200)
        yield partial(compare, f"{name}: an empty cell", cell, kernel, targets={"ipykernel": share})


def files(ours, peers, scratch):
    upload = "upload", str(write_files(scratch / "many"))
    for name, request, names in (
        ("upload 1,000 files of 4 KiB", upload, SANDBOXES),
        ("hand those to a child", ["hand_over"], ["Stirrup"]),
    ):
        yield partial(compare, f"Docker: {name}", partial(ours, *request), each_of(peers, names, *request))


def life_cycles(ours, peers):
    name, cycle = "Docker: open, one command, close", partial(ours, "life_cycle", IMAGE)
    as_they_come = each_of(peers, ["Stirrup", "OpenAI Agents"], "life_cycle_as_it_comes", IMAGE)
    yield partial(compare, name, cycle, as_they_come, samples=1, warm_up=0)
    at_once = each_of(peers, SANDBOXES, "life_cycle", IMAGE)
    yield partial(compare, f"{name}, with no wait to stop", cycle, at_once, samples=3, warm_up=0)


def analysis(ours, stirrup, scratch):
    """Stirrup keeps no variables. Each of its steps reads the CSV again or, with a shrewder model, a pickle."""
    last_line = write_sales(sales := scratch / "sales.csv")
    request = "analysis", IMAGE, str(sales), last_line
    load, *rest = ANALYSIS
    unpickle = "import pandas as pd; df = pd.read_pickle('/tmp/df')"

    def after(prelude):
        return [
            f"{prelude}; {DERIVE}; {step}" if "revenue" in step else f"{prelude}; {step}" for step in rest
        ]

    others = {
        "Stirrup": partial(stirrup, *request, [load, *after(LOAD)]),
        "Stirrup, via a pickle": partial(
            stirrup, *request, [f"{load}; df.to_pickle('/tmp/df')", *after(unpickle)]
        ),
    }
    name = "Docker: a 10-step analysis of a 100 MB CSV, with no wait to stop"
    return partial(compare, name, partial(ours, *request), others, samples=2, warm_up=0)


def imports(python, env):
    ours = partial(output_of, sys.executable, "-c", "from roundpen import Agent")
    others = {name: partial(output_of, python, "-c", code, env=env) for name, code in IMPORTS.items()}
    return partial(compare, "Import", ours, others, samples=3, warm_up=0)
