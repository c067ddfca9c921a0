"""Tools that are called from code: the time of one call, and the tokens of 200 lookups."""

import json
import tempfile

from benchmarks.bench_docker import ROOT_IMAGE
from benchmarks.measure import Figure, medians
from roundpen import Agent, DockerCodeExecToolProvider, LocalCodeExecToolProvider, tool
from roundpen.testing import ScriptedClient, call

CALLS = 200
PRODUCTS = [f"P{number:04}" for number in range(CALLS)]
TASK = f"Total the prices of the products {PRODUCTS[0]} to {PRODUCTS[-1]}."
TIMED_CALLS = f"""
import time
started = time.perf_counter()
for _ in range({CALLS}):
    tools.price("P0001")
time.perf_counter() - started
"""


@tool
def price(product: str) -> float:
    """The price of a product, in euros."""
    return int(product[1:]) / 4


async def figures():
    with tempfile.TemporaryDirectory() as folder:
        for name, provider in (
            ("Local", LocalCodeExecToolProvider()),
            ("Docker", DockerCodeExecToolProvider(ROOT_IMAGE)),
        ):
            yield await one_call(f"{name}: a trivial call from a cell", provider, 3, output_dir=folder)
            yield await one_call(f"{name}: the same, recorded", provider, None, runs_dir=folder)
        async for figure in lookups(folder):
            yield figure


async def one_call(name, provider, target, **options):
    agent = Agent(ScriptedClient([]), "agent", tools=[provider, price], call_from_code=True)
    async with agent.session(**options) as session:

        async def calls():
            return float((await session.run_cell(TIMED_CALLS)).text)

        async def empty_cells():
            for _ in range(CALLS):
                assert (await session.sandbox.run_python("pass")).error is None

        ours, floor = await medians(calls, empty_cells, samples=9)
    return Figure(name, ours / CALLS, "an empty cell", floor / CALLS, at_most=target)


async def lookups(folder):
    """The direct calls all come in one turn, which is their cheapest way. Then a cell adds up the prices."""
    prices = [number / 4 for number in range(CALLS)]
    from_code = [call("python", code=f"sum(tools.price(f'P{{n:04}}') for n in range({CALLS}))")]
    direct = [[call("price", product=each) for each in PRODUCTS], call("python", code=f"sum({prices})")]
    (calls, tokens), (direct_calls, direct_tokens) = (
        await spent_on(from_code, folder, call_from_code=True),
        await spent_on(direct, folder),
    )
    name = f"{CALLS} lookups and a total, from code"
    yield Figure(name, calls, "the target", 2, at_most=1, unit="model calls")
    other = f"direct calls, in {direct_calls} model calls"
    yield Figure(name, tokens / 1000, other, direct_tokens / 1000, at_most=0.1, unit="thousand tokens")


async def spent_on(steps, folder, **settings):
    """The model calls of a script, and their tokens: a quarter of the characters that are sent and received."""
    client = ScriptedClient([*steps, lambda request: request.messages[-1].content])
    agent = Agent(client, "agent", tools=[LocalCodeExecToolProvider(), price], **settings)
    async with agent.session(output_dir=folder) as session:
        assert (await session.run(TASK)).answer == "4975.0"
        replies = [each for each in session.messages if each.role == "assistant"]
    parts = [*replies, *(each for request in client.requests for each in (*request.messages, *request.tools))]
    texts = (
        json.dumps(each.model_dump(exclude={"provider_data"}, exclude_defaults=True), separators=(",", ":"))
        for each in parts
    )
    return len(client.requests), sum(map(len, texts)) // 4
