"""One attempt at a trial, here on this machine."""

import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio

from roundpen.backends.docker.engine import open_engine
from roundpen.backends.docker.images import ContainerImage, Images
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import Grade, JobOptions, Task, TaskEnvironment, TrialError
from roundpen.bench.results.trial import Phase, Trial
from roundpen.bench.solvers.script import Solver, SolverResult
from roundpen.core.errors import RoundpenError, SandboxStartError, SetupError, describe
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.runs.bundle import ARTIFACTS
from roundpen.runs.redaction import Redactor

MAX_TEXT = 4000
#: A Dockerfile that declares this argument is built on Roundpen's minimal image.
BASE_ARGUMENT = re.compile(rb"^ARG ROUNDPEN_BASE\b", re.MULTILINE)


@dataclass(frozen=True)
class TrialSpec:
    """A trial that is to be run. `retries` counts its attempts so far."""

    task: Task
    solver: Solver
    epoch: int
    conditions: JobOptions
    retries: int = 0


@dataclass(frozen=True)
class Result:
    """`final` says that another attempt would change nothing."""

    trial: Trial
    final: bool

    @classmethod
    def of(cls, order: TrialSpec, *, final: bool = True, **facts: object) -> "Result":
        who = {"task": order.task.id, "agent": order.solver.name, "epoch": order.epoch}
        return cls(Trial.model_validate(who | facts), final)


class Builds:
    """Each image is made once. One that fails is tried once for each round of retries, however many wait for it."""

    def __init__(self) -> None:
        self._locks: dict[object, anyio.Lock] = {}
        self._images: dict[object, ContainerImage] = {}
        self._failures: dict[object, str] = {}

    async def get(self, source: str | Path, timeout: float, retries: int) -> ContainerImage:
        async with self._locks.setdefault(source, anyio.Lock()):
            if source in self._images:
                return self._images[source]
            if failure := self._failures.get((source, retries)):
                raise SandboxStartError(failure)
            try:
                image = self._images[source] = await _make(source, timeout)
            except SandboxStartError as error:
                self._failures[source, retries] = str(error)
                raise
            return image


async def _make(source: str | Path, timeout: float) -> ContainerImage:
    async with open_engine() as api:
        images = Images(api, timeout)
        if isinstance(source, str):
            return await images.named(source)
        wants_base = BASE_ARGUMENT.search(await anyio.Path(source, "Dockerfile").read_bytes())
        arguments = {"ROUNDPEN_BASE": (await images.named("roundpen-minimal")).name} if wants_base else {}
        return await images.built(source, arguments)


@dataclass
class Attempt:
    """What a task uses to run itself, and what is known of how far it got. `folder` becomes the trial's."""

    order: TrialSpec
    folder: Path
    builds: Builds
    phase: Phase = "setup"
    outcome: SolverResult | None = None
    usage: Usage = field(default_factory=Usage)
    agent_seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    #: That of the agent's own record, since the trial's result lies in the same folder.
    redactor: Redactor = field(default_factory=lambda: Redactor("none"))

    @property
    def conditions(self) -> JobOptions:
        return self.order.conditions

    @property
    def solver(self) -> Solver:
        return self.order.solver

    @property
    def outputs(self) -> Path:
        return self.folder / ARTIFACTS

    async def image(self, source: str | Path, timeout: float) -> ContainerImage:
        """By its name, or from a folder with a Dockerfile."""
        self.phase = "build"
        image = await self.builds.get(source, timeout, self.order.retries)
        self.phase = "setup"
        return image

    async def prepare(self, provider: CodeExecToolProvider) -> None:
        self.phase = "build"
        await provider.prepare()
        self.phase = "setup"

    async def play(self, stage: TaskEnvironment) -> SolverResult:
        self.phase, started = "agent", time.monotonic()
        self.outcome = await self.solver.play(stage, self, self.conditions.timeout or stage.timeout)
        self.phase, self.agent_seconds = "verify", time.monotonic() - started
        return self.outcome

    async def run(self) -> Result:
        started = time.monotonic()
        try:
            verdict = _verdict(grade := await self.order.task.run(self))
            if grade.expected and self.redactor.mode == "none":
                verdict["expected"] = self._for_record(grade.expected)
        except Exception as error:
            verdict = failure_facts(self.phase, error)
            verdict["error"] = self._for_record(verdict["error"])
        outcome = self.outcome
        return Result.of(
            self.order,
            **verdict,
            ending=outcome and outcome.ending,
            answer=self._for_record(outcome.answer) if outcome and outcome.answer else None,
            usage=self.usage,
            warnings=self.warnings,
            seconds=round(time.monotonic() - started, 3),
            agent_seconds=round(self.agent_seconds, 3),
        )

    def _for_record(self, text: str) -> str:
        return clip(self.redactor.without_keys(self.redactor.redact(text)), MAX_TEXT)


def _verdict(grade: Grade) -> dict[str, Any]:
    status = "passed" if grade.reward >= 1 else "failed"
    return {"status": status, "reward": grade.reward, "rewards": grade.rewards, "grading": grade.grading}


def failure_facts(phase: Phase, error: BaseException) -> dict[str, Any]:
    is_misset = isinstance(error, SetupError) and not isinstance(error, SandboxStartError)
    text = str(error) if isinstance(error, RoundpenError) else describe(error)
    final = error.final if isinstance(error, TrialError) else is_misset
    return {"status": "error", "phase": phase, "error": clip(text, MAX_TEXT), "final": final}
