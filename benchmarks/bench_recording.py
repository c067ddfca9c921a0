"""What recording adds to a turn that changed nothing, with a large input, early and late in a long run."""

import itertools
import math
import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

from benchmarks.measure import Figure, medians
from roundpen import Agent, LocalCodeExecToolProvider, Reply
from roundpen.core.messages import AssistantMessage
from roundpen.recording import checkpointer
from roundpen.runs.checkpoints import CheckpointStore
from roundpen.testing import call

INPUT_MB = 200
TURNS = 1000
SAMPLES = 40
ALLOWED = 0.010


class Idle:
    """It answers at once, so no checkpoint can hide behind it."""

    model_slug, context_window = "idle", 10**9
    turns = itertools.count()  # the same call on every turn would end the run as stuck

    async def generate(self, request):
        return Reply(
            message=AssistantMessage(tool_calls=(call("python", code=f"pass  # {next(self.turns)}"),))
        )


async def figures():
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "input.bin").write_bytes(os.urandom(1024**2) * INPUT_MB)
        # Left to itself, so fast a run would skip checkpoints to stay within their share of its time.
        stack.enter_context(mock.patch.object(checkpointer, "FREE_SECONDS", math.inf))
        agent = Agent(Idle(), "agent", tools=[LocalCodeExecToolProvider()], max_turns=10 * TURNS)

        async def at_turn(turns, **options):
            session = agent.session(input_files=folder / "input.bin", output_dir=folder / "out", **options)
            await stack.enter_async_context(session)
            await session.step("Do nothing.")
            for _ in range(turns - 1):
                await session.step()
            return session

        plain = await at_turn(10)
        early, late = [await at_turn(turns, runs_dir=folder / "runs") for turns in (10, TURNS)]
        unrecorded, at_10, at_1000 = await medians(plain.step, early.step, late.step, samples=SAMPLES)
        assert CheckpointStore(late.run_dir, "agent").load().turns > TURNS
    name = f"Recording: added to an idle turn, {INPUT_MB} MB input"
    yield Figure(name, at_10 - unrecorded, "allowed", ALLOWED, at_most=1)
    yield Figure(f"Recording: a turn after {TURNS:,}", at_1000, "after 10", at_10, at_most=1.15)
