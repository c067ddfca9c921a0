"""Many sessions at once, broken at seeded moments. It fails if they leave anything or see each other's files.

The seed fixes what each session does and how far into which phase it is hit. The interleaving is the machine's.
"""

import argparse
import asyncio
import math
import random
import re
import secrets
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import anyio
import psutil

from benchmarks.leftovers import LABEL, Leftovers, docker_cli
from roundpen import (
    Agent,
    Budget,
    CodeExecToolProvider,
    DockerCodeExecToolProvider,
    LocalCodeExecToolProvider,
    SandboxError,
)
from roundpen.testing import ScriptedClient, call

AT_ONCE = {"local": 100, "docker": 30}
HANG = 600
#: Each fault, and how a session that meets it may end, besides finishing.
FAULTS = {
    "none": (),
    "command timeout": (),
    "cell timeout": (),
    "budget": ("budget_exceeded",),
    "session.cancel": ("cancelled",),
    "scope.cancel": ("interrupted",),
    "task.cancel": ("interrupted",),
    "kill": ("error",),
}
#: Leaves a detached process and a temporary file, then copies every marked file that it can see.
WORK = (
    "setsid bash -c 'exec -a {mark} sleep 3000' >/dev/null 2>&1 & echo {mark} | tee /tmp/a.mark >/dev/shm/a.mark;"
    "cat *.mark /tmp/*.mark /dev/shm/*.mark >seen.txt"
)


@dataclass
class Soak:
    name: str
    provider: CodeExecToolProvider
    folder: Path
    #: The seconds that each phase last took, so that faults spread over it at any load.
    phases: dict = field(default_factory=lambda: {"open": 1.0, "run": 1.0, "close": 0.1})
    endings: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


class Trial:
    """One session and its fault."""

    def __init__(self, soak, seed, number):
        self.soak, self.mark, self.folder = soak, f"{soak.name}-{number}-mark", soak.folder / str(number)
        self.rng = rng = random.Random(f"{seed}:{number}")
        self.fault, self.moment = rng.choice(list(FAULTS)), rng.random()
        self.phase = rng.choice(list(soak.phases)) if self.fault in ("scope.cancel", "task.cancel") else "run"
        self.handoff = rng.choice(["own", "shared", "fork"]) if rng.random() < 0.2 else None
        self.session = self.agent().session(
            input_files=self.folder / "input.mark",
            output_dir=self.folder / "out",
            runs_dir=self.folder / "runs" if rng.random() < 0.25 else None,
        )
        self.is_due, self.scope = anyio.Event(), anyio.CancelScope()

    def agent(self):
        work, tools = call("shell", command=WORK.format(mark=self.mark)), [self.soak.provider]
        script = [work, call("python", code="open('cell.txt', 'w').write(open('seen.txt').read())")]
        if self.fault == "command timeout":
            script.append(call("shell", command="trap '' TERM; sleep 3000", timeout=1))
        if self.fault == "cell timeout":
            script.append(call("python", code="import time; time.sleep(3000)", timeout=1))
        if self.handoff:
            child = Agent(ScriptedClient([work, "Done."]), "child", tools=tools)
            tools = [*tools, child.to_tool(sandbox=self.handoff)]
            script.append([call("child", task="Go.", input_files=["input.mark"])] * 2)
        seconds = 0.01 + self.moment * self.soak.phases["run"]
        budget = Budget(seconds=seconds) if self.fault == "budget" else None
        return Agent(ScriptedClient([*script, "Done."], delay=0.05), "lead", tools=tools, budget=budget)

    async def play(self):
        self.folder.mkdir()
        (self.folder / "input.mark").write_text(self.mark + "\n")
        task = asyncio.create_task(self.live())
        async with anyio.create_task_group() as group:
            group.start_soon(self.strike, task)
            await asyncio.wait([task], timeout=HANG)
            group.cancel_scope.cancel()
        ending = self.ending(task)
        self.soak.endings[self.fault, self.phase, ending] += 1
        self.soak.problems += [f"{self.mark}, {self.fault} in {self.phase}: {x}" for x in self.check(ending)]

    async def live(self):
        with self.scope:
            self.enter("open")
            async with self.session:
                self.enter("run", after="open")
                result = await self.session.run("Go.")
                self.enter("close", after="run" if self.fault == "none" else None)
            self.enter(None, after="close")
            return result.status
        return "interrupted"

    def enter(self, phase, after=None):
        if after:
            self.soak.phases[after] = time.monotonic() - self.since
        self.since = time.monotonic()
        if phase == self.phase:
            self.is_due.set()

    async def strike(self, task):
        await self.is_due.wait()
        await anyio.sleep(self.moment * self.soak.phases[self.phase])
        cancel = {"session.cancel": self.session, "scope.cancel": self.scope, "task.cancel": task}
        if self.fault in cancel:
            cancel[self.fault].cancel()
        elif self.fault == "kill":
            await anyio.to_thread.run_sync(self.kill)

    def kill(self):
        """The container, or one of the processes that lead from ours down to the session's detached one."""
        if container := self.session.sandbox.details.get("container_id"):
            docker_cli("kill", container, check=False)  # it may have ended already
            return
        us = psutil.Process()
        for process in us.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[:1] == [self.mark] and us in (line := process.parents())[1:]:
                    self.rng.choice(line[: line.index(us)]).kill()
                    return

    def ending(self, task):
        if not task.done():
            return "hung"
        if task.cancelled():
            return "interrupted"
        return repr(task.exception()) if task.exception() else task.result()

    def check(self, ending):
        result = self.session.result
        if ending not in ("finished", *FAULTS[self.fault]):
            yield f"ended as {ending}: {result and result.error}"
        elif ending == "error" and not isinstance(result.exception, SandboxError):
            yield f"the loss was reported as {result.exception!r}"
        if ending == "finished" and self.fault != "kill":
            cell = self.folder / "out/cell.txt"
            if not cell.exists() or cell.read_text().split() != [self.mark] * 3:
                yield f"its output is missing or wrong: {result.history[-1][2:]}"
        texts = [path.read_text(errors="replace") for path in self.folder.rglob("*") if path.is_file()]
        marks = re.findall(rf"{self.soak.name}-\d+-mark", " ".join([*texts, repr(self.session.messages)]))
        if foreign := set(marks) - {self.mark}:
            yield f"saw the files of {sorted(foreign)}"


async def run_trials(soak, options, at_once, leftovers):
    async with soak.provider.open():  # what is set up once for a process is no leak
        leftovers.start()
    deadline = time.monotonic() + 60 * options.minutes
    numbers = takewhile(lambda _: time.monotonic() < deadline, range(options.count))

    async def work():
        for number in numbers:
            await Trial(soak, options.seed, number).play()

    async with anyio.create_task_group() as group:
        for _ in range(at_once):
            group.start_soon(work)
    soak.problems += await leftovers.while_the_loop_runs()


def soak_backend(backend, options):
    name, started = f"soak{secrets.token_hex(4)}", time.monotonic()
    settings = {"env": {"SOAK": name}, "memory_mb": 1024, "max_processes": 256}
    if backend == "docker":
        docker_cli("image", "inspect", options.image)  # a soak pulls nothing
        provider = DockerCodeExecToolProvider(options.image, labels={LABEL: name}, **settings)
    else:
        provider = LocalCodeExecToolProvider(**settings)
    with tempfile.TemporaryDirectory() as folder, Leftovers(name, on_docker=backend == "docker") as leftovers:
        soak = Soak(name, provider, Path(folder))
        anyio.run(run_trials, soak, options, options.at_once or AT_ONCE[backend], leftovers)
        soak.problems += leftovers.after_the_loop()
    print(
        f"{backend}: {soak.endings.total()} sessions, seed {options.seed}, {time.monotonic() - started:.0f} s"
    )
    for (fault, phase, ending), count in sorted(soak.endings.items()):
        print(f"{count:6}  {fault} in {phase}: {ending}")
    print(*soak.problems, f"Problems: {len(soak.problems)}\n", sep="\n", flush=True)
    return len(soak.problems)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--backend", choices=AT_ONCE, help="default: each in turn")
    parser.add_argument("--count", type=int, default=1000, help="sessions on each backend")
    parser.add_argument("--at-once", type=int, help="default: 100 locally, 30 on Docker")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no session after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--image", default="roundpen-data")
    options = parser.parse_args()
    if any(
        value is not None and not value > 0 for value in (options.count, options.at_once, options.minutes)
    ):
        parser.error("--count, --at-once and --minutes must be above 0.")
    backends = [options.backend] if options.backend else AT_ONCE
    sys.exit(1 if sum(soak_backend(backend, options) for backend in backends) else 0)


if __name__ == "__main__":
    main()
