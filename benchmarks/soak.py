"""Many sessions at once, broken at seeded moments. It fails if they leave anything or see each other's files.

The seed fixes which feature each session uses, and how far into which phase it is hit. The interleaving is the
machine's.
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
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import anyio
import psutil

from benchmarks.leftovers import LABEL, Leftovers, docker_cli
from benchmarks.soak_features import FEATURES, LARGE
from roundpen import (
    Agent,
    Budget,
    CodeExecToolProvider,
    DockerCodeExecToolProvider,
    LocalCodeExecToolProvider,
    SandboxError,
)
from roundpen.sandbox.files import background
from roundpen.testing import ScriptedClient, call
from tests.support.model_server import ModelServer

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
WRITE_OUTPUT = "open('cell.txt', 'w').write(open('seen.txt').read() + found)"


@dataclass
class Soak:
    name: str
    provider: CodeExecToolProvider
    folder: Path
    #: A model server that says back what it is sent.
    echo_url: str
    #: The seconds that each phase last took, so that faults spread over it at any load.
    phases: dict = field(default_factory=lambda: {"open": 1.0, "run": 1.0, "close": 0.1})
    endings: Counter = field(default_factory=Counter)
    features: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


class Trial:
    """One session, its feature and its fault."""

    def __init__(self, soak, seed, number, feature=None, fault=None):
        self.soak, self.mark, self.folder = soak, f"{soak.name}-{number}-mark", soak.folder / str(number)
        self.rng = rng = random.Random(f"{seed}:{number}")
        self.fault, self.moment = fault or rng.choice(list(FAULTS)), rng.random()
        self.phase = rng.choice(list(soak.phases)) if self.fault in ("scope.cancel", "task.cancel") else "run"
        self.handoff = rng.choice(["own", "shared", "fork"]) if rng.random() < 0.2 else None
        self.folder.mkdir()
        (self.folder / "input.mark").write_text(self.mark + "\n")
        make = feature or rng.choice(FEATURES)
        self.feature_name, self.feature = make.__name__, make(self)
        self.taken_out = {}
        self.is_due, self.scope = anyio.Event(), anyio.CancelScope()

    def agent(self):
        work, tools = call("shell", command=WORK.format(mark=self.mark)), [self.soak.provider]
        script = [call("python", code=self.feature.cell), work, call("python", code=WRITE_OUTPUT)]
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
        drafts = self.feature.drafts
        return Agent(
            ScriptedClient([*script, *drafts, "Done."], delay=0.05),
            "lead",
            tools=[*tools, *self.feature.tools],
            budget=budget,
            call_from_code=bool(self.feature.tools),
            check_answer=(lambda answer: "Try again." if answer in drafts else None) if drafts else None,
        )

    async def new_session(self):
        agent, runs = self.agent(), self.folder / "runs"
        inputs, outputs = [self.folder / "input.mark", *self.feature.inputs], self.folder / "out"
        if self.feature.is_branch:
            first_turn = replace(agent, max_turns=1, budget=None)
            async with first_turn.session(input_files=inputs, runs_dir=runs) as parent:
                await parent.run("Go.")
            return agent.session(resume=parent.run_dir, at_turn=1, output_dir=outputs)
        return agent.session(
            input_files=inputs,
            variables=self.feature.variables,
            output_dir=outputs,
            runs_dir=runs if self.rng.random() < 0.25 else None,
        )

    async def play(self):
        self.session = await self.new_session()
        task = asyncio.create_task(self.live())
        async with anyio.create_task_group() as group:
            group.start_soon(self.strike, task)
            await asyncio.wait([task], timeout=HANG)
            group.cancel_scope.cancel()
        ending = self.ending(task)
        self.soak.endings[self.fault, self.phase, ending] += 1
        self.soak.features[self.feature_name] += 1
        label = f"{self.mark}, {self.feature_name}, {self.fault} in {self.phase}"
        self.soak.problems += [f"{label}: {problem}" for problem in self.check(ending)]

    async def live(self):
        with self.scope:
            self.enter("open")
            async with self.session:
                self.enter("run", after="open")
                with suppress(SandboxError):  # the run will meet it too
                    self.taken_out = {name: await self.session.get(name) for name in self.feature.variables}
                result = await self.session.run(None if self.feature.is_branch else "Go.")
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
            if not cell.exists() or cell.read_text().split() != [self.mark] * 4:
                yield f"its output is missing or wrong: {result.history[-1][2:]}"
            if (result.answer, self.taken_out) != ("Done.", self.feature.variables):
                yield f"it answered {result.answer!r}, and gave back {self.taken_out}"
        texts = [path.read_text(errors="replace") for path in self.folder.rglob("*") if path.is_file()]
        marks = re.findall(rf"{self.soak.name}-\d+-mark", " ".join([*texts, repr(self.session.messages)]))
        if foreign := set(marks) - {self.mark}:
            yield f"saw the files of {sorted(foreign)}"


async def run_trials(soak, options, at_once, leftovers):
    for number, feature in enumerate(FEATURES, options.count):  # what is set up once for a process is no leak
        await Trial(soak, options.seed, number, feature, "none").play()
    soak.endings.clear()
    soak.features.clear()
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
    with (
        patch.multiple(background, MIN_SIZE=LARGE, MIN_TOTAL=LARGE),
        ModelServer(default=lambda request: request["messages"][-1]["content"]) as echo,
        tempfile.TemporaryDirectory() as folder,
        Leftovers(name, on_docker=backend == "docker") as leftovers,
    ):
        soak = Soak(name, provider, Path(folder), echo.url)
        anyio.run(run_trials, soak, options, options.at_once or AT_ONCE[backend], leftovers)
        soak.problems += leftovers.after_the_loop()
    print(
        f"{backend}: {soak.endings.total()} sessions, seed {options.seed}, {time.monotonic() - started:.0f} s"
    )
    for (fault, phase, ending), count in sorted(soak.endings.items()):
        print(f"{count:6}  {fault} in {phase}: {ending}")
    print("Features:", ", ".join(f"{name} {count}" for name, count in sorted(soak.features.items())))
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
