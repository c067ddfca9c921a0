import asyncio
import random
import selectors
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import pytest

from roundpen import Agent, AssistantMessage, Reply, Request, UserMessage
from roundpen.clients.base import BaseClient
from roundpen.clients.failures import ServerError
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
    assert 0 < server.refused < len(server.arrivals) / 10


class SkippingSelector(selectors.DefaultSelector):
    """Moves a simulated clock forward, where an event loop would sleep."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


class Simulated(BaseClient):
    """A client and its server in one, which allows `per_second` requests in any second, refused ones included."""

    def __init__(self, *, per_second, refusal_takes=0, reply_takes=0, advice=""):
        super().__init__("simulated")
        self.per_second, self.refusal_takes, self.reply_takes = per_second, refusal_takes, reply_takes
        self.advice, self.arrivals, self.refused = advice, [], 0

    def _open(self):
        return nullcontext("link")

    async def _call(self, link, request):
        self.arrivals.append(now := anyio.current_time())
        if sum(arrival > now - 1 for arrival in self.arrivals) > self.per_second:
            self.refused += 1
            await anyio.sleep(self.refusal_takes)
            raise ServerError({"code": 429, "message": self.advice})
        await anyio.sleep(self.reply_takes)
        return Reply(message=AssistantMessage(content="Hi"))


@pytest.fixture
def simulate(monkeypatch):
    """Run sessions that start together, in simulated time."""

    def run(client, *, sessions, calls=1):
        async def session():
            for _ in range(calls):
                await client.generate(HELLO)

        async def main():
            async with client.connected():
                await asyncio.gather(*(session() for _ in range(sessions)))

        selector = SkippingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now
        monkeypatch.setattr("roundpen.clients.rate_limit.time", SimpleNamespace(monotonic=loop.time))
        monkeypatch.setattr("roundpen.clients.failures.random", random.Random(0))
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(main())

    return run


@pytest.mark.parametrize("advice", ["", "Try again in 1s"])
@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("reply_takes", [0.01, 0.8, 20])
@pytest.mark.parametrize("refusal_takes", [0.01, 0.3, 0.5, 0.8])
def test_under_a_tenth_is_refused_even_if_refusals_are_slow(
    refusal_takes, reply_takes, calls, advice, simulate
):
    client = Simulated(per_second=5, refusal_takes=refusal_takes, reply_takes=reply_takes, advice=advice)
    simulate(client, sessions=50, calls=calls)
    assert 0 < client.refused < len(client.arrivals) / 10


@pytest.mark.parametrize(("reply_takes", "seconds"), [(0.01, 0.2), (20, 3)])
def test_a_server_with_no_limit_soon_gets_every_call(reply_takes, seconds, simulate):
    simulate(client := Simulated(per_second=1000, reply_takes=reply_takes), sessions=200)
    assert client.arrivals[-1] - client.arrivals[0] < seconds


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
