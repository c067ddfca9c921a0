"""One attempt at a trial, on the machine that runs it. A trial takes several attempts if some end in errors."""

import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import anyio

from roundpen.backends.docker.engine import open_engine
from roundpen.backends.docker.images import ContainerImage, Images
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import (
    JobOptions,
    Solver,
    SolverResult,
    Task,
    TaskEnvironment,
    TrialContext,
    TrialError,
)
from roundpen.bench.results.trial import Phase, Trial
from roundpen.core.errors import RoundpenError, SandboxStartError, SetupError, describe
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.runs.redaction import Redactor

MAX_TEXT = 4000
#: A Dockerfile that declares this argument is built on Roundpen's minimal image.
BASE_ARGUMENT = re.compile(rb"^ARG ROUNDPEN_BASE\b", re.MULTILINE)


@dataclass(frozen=True)
class TrialSpec:
    """A trial to run. `retries` is the number of its attempts that have failed so far."""

    task: Task
    solver: Solver
    epoch: int
    options: JobOptions
    retries: int = 0


@dataclass(frozen=True)
class AttemptResult:
    """The result of one attempt. It is `final` if another attempt would change nothing."""

    trial: Trial
    final: bool

    @classmethod
    def of(cls, spec: TrialSpec, *, final: bool = True, **fields: object) -> Self:
        key = {"task": spec.task.id, "agent": spec.solver.name, "epoch": spec.epoch}
        return cls(Trial.model_validate(key | fields), final)


class ImageCache:
    """Gets each image once. After a failure, the next try is made by the first trial that is retried."""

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
                image = self._images[source] = await _get_image(source, timeout)
            except SandboxStartError as error:
                self._failures[source, retries] = str(error)
                raise
            return image


async def _get_image(source: str | Path, timeout: float) -> ContainerImage:
    async with open_engine() as api:
        images = Images(api, timeout)
        if isinstance(source, str):
            return await images.named(source)
        wants_base = BASE_ARGUMENT.search(await anyio.Path(source, "Dockerfile").read_bytes())
        arguments = {"ROUNDPEN_BASE": (await images.named("roundpen-minimal")).name} if wants_base else {}
        return await images.built(source, arguments)


class Attempt(TrialContext):
    """Runs a task once, and keeps track of the phase so that an error can say where it happened."""

    def __init__(self, spec: TrialSpec, folder: Path, images: ImageCache) -> None:
        self.options, self.folder = spec.options, folder
        self.warnings, self.usage, self.redactor = [], Usage(), Redactor("none")
        self._spec, self._images = spec, images
        self._phase: Phase = "setup"
        self._solved: SolverResult | None = None
        self._agent_seconds = 0.0

    async def provider(self) -> CodeExecToolProvider | None:
        if provider := self.options.sandbox or await self._spec.solver.sandbox():
            self._phase = "build"
            await provider.prepare()
            self._phase = "setup"
        return provider

    async def image(self, source: str | Path, timeout: float) -> ContainerImage:
        self._phase = "build"
        image = await self._images.get(source, timeout, self._spec.retries)
        self._phase = "setup"
        return image

    async def solve(self, environment: TaskEnvironment) -> SolverResult:
        self._phase, started = "agent", time.monotonic()
        timeout = self.options.timeout or environment.timeout
        self._solved = await self._spec.solver.solve(environment, self, timeout)
        self._phase, self._agent_seconds = "verify", time.monotonic() - started
        return self._solved

    async def run(self) -> AttemptResult:
        started = time.monotonic()
        fields: dict[str, Any]
        try:
            grade = await self._spec.task.run(self)
            fields = asdict(grade) | {"status": "passed" if grade.reward >= 1 else "failed", "expected": None}
            if grade.expected and self.redactor.mode == "none":
                fields["expected"] = self._for_record(grade.expected)
        except Exception as error:
            fields = error_fields(self._phase, error)
            fields["error"] = self._for_record(fields["error"])
        solved = self._solved
        return AttemptResult.of(
            self._spec,
            **fields,
            ending=solved and solved.ending,
            answer=self._for_record(solved.answer) if solved and solved.answer else None,
            usage=self.usage,
            warnings=self.warnings,
            seconds=round(time.monotonic() - started, 3),
            agent_seconds=round(self._agent_seconds, 3),
        )

    def _for_record(self, text: str) -> str:
        return clip(self.redactor.without_keys(self.redactor.redact(text)), MAX_TEXT)


def error_fields(phase: Phase, error: BaseException) -> dict[str, Any]:
    """Describe an error for `AttemptResult.of`. A wrong setting is final, since a retry would meet it again."""
    is_wrong_setting = isinstance(error, SetupError) and not isinstance(error, SandboxStartError)
    text = str(error) if isinstance(error, RoundpenError) else describe(error)
    final = error.final if isinstance(error, TrialError) else is_wrong_setting
    return {"status": "error", "phase": phase, "error": clip(text, MAX_TEXT), "final": final}
