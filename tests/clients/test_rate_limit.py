import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from roundpen import Agent, Request, UserMessage
from tests.support.model_server import Fail, ModelServer, Say
from tests.support.providers import RateLimited
from tests.support.waiting import until

HELLO = Request([UserMessage(content="Hello")])


@pytest.mark.parametrize("retry_after", [1, None])
async def test_fifty_sessions_share_a_limit_of_five_requests_a_second(retry_after):
    with RateLimited(5, retry_after=retry_after, default="Done.") as server:
        agent = Agent(server.client(retry_delays=None), "worker", tools=[])

        async def answer():
            async with agent.session() as session:
                return [(await session.run(task)).answer for task in ("One", "Two")]

        answers = await asyncio.gather(*(answer() for _ in range(50)))
    assert answers == [["Done.", "Done."]] * 50
    print("REFUSED", server.refused, len(server.arrivals), server.arrivals[-1] - server.arrivals[0])
    assert 0 < server.refused < len(server.arrivals) / 10


def test_the_cap_on_calls_in_flight_holds_across_event_loops():
    counts, in_flight, pair = [], [], threading.Barrier(2, timeout=60)

    def answer(body):
        in_flight.append(body)
        pair.wait()
        counts.append(len(in_flight))
        pair.wait()
        in_flight.pop()
        return "Hi"

    async def ask():
        await asyncio.gather(*(client.generate(HELLO) for _ in range(10)))

    with ModelServer(default=answer) as server, ThreadPoolExecutor(3) as pool:
        client = server.client(max_concurrent_calls=2)
        list(pool.map(lambda _: asyncio.run(ask()), range(3)))
    assert counts == [2] * 30


async def test_slow_calls_all_get_to_run_at_once():
    with ModelServer(default=Say("Late", delay=1000)) as server:
        client = server.client()
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(client.generate, HELLO)
            await until(lambda: len(server.requests) == 6)
            group.cancel_scope.cancel()


async def test_one_refusal_pauses_other_callers_even_if_its_own_gives_up(caplog):
    times = []

    def answer(body):
        times.append(time.monotonic())
        return Fail(429, headers={"Retry-After": "0.5"}) if len(times) == 1 else "Hi"

    with ModelServer(default=answer) as server, caplog.at_level("INFO", "roundpen"):
        client = server.client(max_concurrent_calls=1)
        async with anyio.create_task_group() as group:
            group.start_soon(client.generate, HELLO)
            await until(lambda: "Trying again" in caplog.text)
            group.cancel_scope.cancel()
        await client.generate(HELLO)
    assert times[1] - times[0] >= 0.5
