"""The work that is timed, the same for every harness, and the loop that does it on request.

Each harness runs in a process of its own: `python -m benchmarks.peers.with_NAME`. A request is a line of
JSON, `[[method, *arguments], repeats]`, and its answer is the seconds that one call took.
"""

import asyncio
import json
import os
import shlex
import sys
import time
from contextlib import AsyncExitStack

PYTHON = "/opt/venv/bin/python"  # a login shell would lose it from the PATH
PANDAS_STEP = "import pandas as pd; print(pd.Series([1, 2, 3]).sum())"


class Driver:
    """A harness adds `open(image)`, and the `run`, `send` and `pass_on` of what that yields."""

    def __init__(self):
        self.stack, self.boxes = AsyncExitStack(), []

    async def python(self, box, code):
        return await self.run(box, python_command(code))

    async def start(self, image):
        self.boxes.append(await self.stack.enter_async_context(self.open(image)))

    async def command(self):
        assert (await self.run(self.boxes[0], "echo hi")).strip() == "hi"

    async def pandas_step(self):
        assert (await self.python(self.boxes[0], PANDAS_STEP)).strip() == "6"

    async def life_cycle(self, image):
        async with self.open(image) as box:
            assert (await self.run(box, "echo hi")).strip() == "hi"

    async def upload(self, folder):
        return await self._copy(self.boxes[0], lambda to: self.send(self.boxes[0], folder, to))

    async def hand_over(self):
        parent, child = self.boxes
        return await self._copy(child, lambda to: self.pass_on(parent, self.uploaded, child, to))

    async def _copy(self, box, copy):
        destination, started = f"to-{os.urandom(4).hex()}", time.perf_counter()
        await copy(destination)
        taken = time.perf_counter() - started
        size = await self.run(box, f"find /workspace/{destination} -name '*.bin' | xargs cat | wc -c")
        assert size.strip() == "4096000", size
        if box is self.boxes[0]:
            self.uploaded = destination
        return taken


def python_command(code):
    return shlex.join([PYTHON, "-c", code])


def serve(driver):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)  # a harness may draw its progress

    async def answer():
        async with driver.stack:
            while line := await asyncio.to_thread(sys.stdin.readline):
                (method, *arguments), repeats = json.loads(line)
                started = time.perf_counter()
                for _ in range(repeats):  # back to back, so that no work hides in another harness's time
                    own_time = await getattr(driver, method)(*arguments)
                print(own_time or (time.perf_counter() - started) / repeats, file=answers)

    asyncio.run(answer())
