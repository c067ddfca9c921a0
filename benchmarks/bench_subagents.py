"""Sub-agents: many at once, and a fork beside a fresh start."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import Figure, medians
from roundpen import Agent, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call

SANDBOX = LocalCodeExecToolProvider()
LOAD = "import pandas as pd; df = pd.read_csv('table.csv', parse_dates=['day'])"
CLEAN = (
    "df['shop'] = df.shop.str.strip().str.title().astype('category'); "
    "df = df.drop_duplicates().sort_values('day')"
)
USE = "assert len(df) == 1_000_000"


async def figures():
    with tempfile.TemporaryDirectory() as name:
        yield await many_at_once(Path(name))
        table = write_table(Path(name, "table.csv"))
        for load, kind, target in ((f"{LOAD}; {CLEAN}", "read and cleaned", 1), (LOAD, "only read", 0.7)):
            for figure in await fork(table, load, kind, target):
                yield figure


async def delegating(folder, child, calls, *, mode="own", prepare="pass", inputs=None):
    """The seconds that the parent's turn of `calls` takes."""
    script = [call("python", code=prepare), calls, "Done."]
    lead = Agent(ScriptedClient(script), "lead", tools=[SANDBOX, child.to_tool(sandbox=mode)])
    async with lead.session(input_files=inputs, output_dir=folder / "out") as session:
        await session.step("Go.")
        started = time.perf_counter()
        await session.step()
        taken = time.perf_counter() - started
        children = (await session.step()).metadata["child"]
    messages = [message for result in children for message in result.history[0]]
    assert [result.status for result in children] == ["finished"] * len(calls)
    assert not any(getattr(message, "is_error", False) for message in messages)
    return taken


async def many_at_once(folder):
    child, task = (
        Agent(ScriptedClient(["Done."], delay=1), "child", tools=[SANDBOX]),
        call("child", task="Go."),
    )
    times = await medians(
        lambda: delegating(folder, child, [task] * 8),
        lambda: delegating(folder, child, [task]),
        samples=3,
        warm_up=1,
    )
    return Figure("8 children that each wait 1 s on their model", times[0], "one child", times[1], at_most=2)


def write_table(table):
    rng = random.Random(0)
    rows = (
        f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}, shop{rng.randrange(500)},{rng.randrange(99)},"
        f"{rng.random() * 90:.2f},{rng.random():.6f}\n"
        for _ in range(1_000_000)
    )
    table.write_text("day,shop,units,price,score\n" + "".join(rows))
    return table


async def fork(table, load, kind, target):
    """A fork has its own sandbox, so at the least it has to start Python, import pandas and read the table's copy."""

    def python(code):
        subprocess.run([sys.executable, "-c", code], cwd=table.parent, check=True)

    def child(code):
        return Agent(ScriptedClient([call("python", code=code), "Done."]), "child", tools=[SANDBOX])

    python(f"{load}; df.to_pickle('table.pickle')")
    task, settings = [call("child", task="Go.", input_files=[table.name])], {"prepare": load, "inputs": table}
    times = await medians(
        lambda: delegating(table.parent, child(USE), task, mode="fork", **settings),
        lambda: delegating(table.parent, child(f"{load}; {USE}"), task, **settings),
        lambda: delegating(table.parent, child("import pandas"), task, **settings),
        lambda: python(f"import pandas as pd; df = pd.read_pickle('table.pickle'); {USE}"),
        samples=7,
        warm_up=0,
    )
    return [
        Figure(f"A fork with 1 million rows, {kind}", times[0], "a fresh child", times[1], at_most=target),
        Figure("A child with that file, which only imports pandas", times[2], "a fresh child", times[1]),
        Figure("The floor: plain Python that unpickles the table", times[3], "a fresh child", times[1]),
    ]
