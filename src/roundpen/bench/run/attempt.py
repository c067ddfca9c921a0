"""One attempt at a trial, on the machine that runs it, and the rule that decides who is to blame for a failure.

Leaving a trial out of the score, or trying it again, would reward an agent for causing an error. So that is done only
for a failure before the agent starts, or for an `InfrastructureError`. Any other failure counts as giving up would,
and the agent does not run again.

What giving up is worth is found by a control: the same task, with a solver that does nothing.

    The control is graded.          The agent broke something. The trial has failed.
    Its grading fails too.          The task may be at fault. The trial is shown as an error, and still counts.
    It cannot even be set up.       The machine has broken down. The trial is left out, and retried.
"""

import os
import tempfile
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio

from roundpen.backends.docker.context import Build
from roundpen.backends.docker.images import ContainerImage, get_image
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import (
    Blameless,
    Grade,
    JobOptions,
    SharedError,
    Solver,
    SolverResult,
    Task,
    TaskEnvironment,
    TrialContext,
    TrialError,
    is_wrong_setting,
)
from roundpen.bench.results.folder import folder_name, stored_answer
from roundpen.bench.results.trial import FORFEIT, STEPS, Phase, Trial, TrialKey, choose_reward, status_of
from roundpen.bench.solvers.script import Nop
from roundpen.core.errors import (
    RoundpenError,
    SandboxError,
    SandboxLostError,
    SandboxStartError,
    SetupError,
    describe,
)
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.runs.bundle import MANIFEST
from roundpen.runs.keys import keys_in_variables, remove_keys
from roundpen.runs.redaction import Redactor

MAX_TEXT = 4000
#: The fields of a trial that change when it is graded again.
GRADING_FIELDS = {
    "status",
    "reward",
    "rewards",
    "counts_as",
    "cause",
    "reason",
    "grading",
    "expected",
    "phase",
    "error",
}

T = TypeVar("T")
#: The fields of a trial that say how it was graded or why it was not, and `final`.
Verdict = dict[str, Any]


@dataclass(frozen=True)
class TrialSpec:
    """A trial to run. `retries` is the number of its attempts that have failed so far.

    With `stored`, the solver does not run. That trial's bundle is in the attempt's folder, and is graded again.
    """

    task: Task
    solver: Solver
    epoch: int
    options: JobOptions
    retries: int = 0
    stored: Trial | None = None

    @property
    def key(self) -> TrialKey:
        return self.task.id, self.solver.name, self.epoch


@dataclass(frozen=True)
class AttemptResult:
    """The result of one attempt, and what it cost. It is `final` if no other attempt is due."""

    trial: Trial
    final: bool
    usage: Usage

    @classmethod
    def of(
        cls,
        spec: TrialSpec,
        *,
        final: bool = True,
        usage: Usage | None = None,
        grading_usage: Usage | None = None,
        **fields: object,
    ) -> Self:
        """Make the result. A trial that was only graded again keeps all that describes the agent's work."""
        usage, grading_usage = usage or Usage(), grading_usage or Usage()
        fields |= {
            "task": spec.task.id,
            "agent": spec.solver.name,
            "epoch": spec.epoch,
            "usage": usage,
            "grading_usage": grading_usage,
        }
        if stored := spec.stored:
            fields |= {name: value for name, value in stored if name not in GRADING_FIELDS}
            fields["grading_usage"] = stored.grading_usage + grading_usage
        return cls(Trial.model_validate(fields), final, usage + grading_usage)


class ImageCache:
    """Gets each image once. After a failure, the next try is made by the first trial that is retried."""

    def __init__(self) -> None:
        self._locks: dict[object, anyio.Lock] = {}
        self._images: dict[object, ContainerImage] = {}
        self._failures: dict[object, str] = {}

    async def get(self, source: str | Path | Build, timeout: float, retries: int) -> ContainerImage:
        async with self._locks.setdefault(source, anyio.Lock()):
            if source in self._images:
                return self._images[source]
            if failure := self._failures.get((source, retries)):
                raise SandboxStartError(failure)
            try:
                image = self._images[source] = await get_image(source, timeout)
            except SandboxStartError as error:
                self._failures[source, retries] = str(error)
                raise
            return image


class Attempt(TrialContext):
    """Runs a task once, and keeps track of the phase, which decides what a failure means."""

    def __init__(self, spec: TrialSpec, folder: Path, images: ImageCache) -> None:
        self.options, self.folder = spec.options, folder
        self.warnings, self.usage, self.redactor = [], Usage(), Redactor("none")
        self._spec, self._images = spec, images
        self._phase: Phase = "setup"
        self._has_started = self.has_solved = False
        self._solved: SolverResult | None = None
        self._steps: list[str] = []
        self._agent_usage, self._grading_usage, self._agent_seconds = Usage(), Usage(), 0.0
        self._tasks_keys = keys_in_variables({name: os.getenv(name, "") for name in self.options.allow_env})
        self.redactor.add_keys(self._tasks_keys)

    async def provider(self) -> CodeExecToolProvider | None:
        if provider := self.options.sandbox or await self._spec.solver.sandbox():
            provider = provider if self._solved else await self.prepare_sandbox(provider)  # not for a scorer
            await self._build(provider.prepare())
        return provider

    async def prepare_sandbox(self, provider: CodeExecToolProvider) -> CodeExecToolProvider:
        return await self._build(self._spec.solver.prepare_sandbox(provider))

    async def image(self, source: str | Path | Build, timeout: float) -> ContainerImage:
        timeout *= self.options.timeout_factor
        return await self._build(self._images.get(source, timeout, self._spec.retries))

    async def solve(self, environment: TaskEnvironment) -> SolverResult:
        trial_folder, started = self.folder, time.monotonic()
        if environment.step is not None:
            self._steps.append(f"{STEPS}/{folder_name(environment.step)}")
            self.folder = trial_folder / self._steps[-1]
            await anyio.Path(self.folder).mkdir(parents=True, exist_ok=True)
        timeout = self.options.timeout or environment.timeout
        self._phase, self._has_started, self.usage = "agent", True, Usage()
        try:
            self._solved = await self._spec.solver.solve(
                environment, self, timeout and timeout * self.options.timeout_factor
            )
        except (
            SandboxStartError
        ) as error:  # the task's sandbox did start, and an earlier step may have wrecked it
            raise SandboxLostError(str(error)) from error
        finally:
            self.folder = trial_folder
            self.redactor.add_keys(self._tasks_keys)  # the solver may have set a redactor of its own
            self._agent_usage += self.usage
            self._agent_seconds += time.monotonic() - started
        self._phase, self.has_solved = "verify", True
        return self._solved

    @contextmanager
    def control(self) -> Iterator["Attempt"]:
        with tempfile.TemporaryDirectory(prefix="roundpen-control-") as folder:
            yield Attempt(replace(self._spec, solver=_Idle(self._spec.solver)), Path(folder), self._images)

    async def run(self) -> AttemptResult:
        if stored := self._spec.stored:
            return await self._run_on(stored)
        started = time.monotonic()
        verdict = await self._verdict(self._spec.task.run(self))
        if self.redactor.keys:
            await anyio.to_thread.run_sync(self._remove_keys)
        return AttemptResult.of(
            self._spec,
            **verdict,
            ending=self._solved.ending if self._solved else "error" if verdict.get("grading") else None,
            answer=self._for_record(self._solved.answer) if self._solved else None,
            usage=self._agent_usage,
            grading_usage=self._grading_usage,
            warnings=self.warnings,
            seconds=round(time.monotonic() - started, 3),
            agent_seconds=round(self._agent_seconds, 3),
            steps=[step for step in self._steps if (self.folder / step / MANIFEST).exists()],
        )

    async def _run_on(self, stored: Trial) -> AttemptResult:
        """Grade a stored trial again."""
        self._phase, self._has_started = "verify", True
        try:
            answer = await anyio.to_thread.run_sync(stored_answer, self.folder)
        except SetupError as error:
            verdict = await self._grading_error(TrialError(f"It cannot be graded again. {error}"))
        else:
            self._solved = SolverResult(stored.ending or "finished", answer)
            if stored.ending != "finished" and stored.status != "error":
                self._solved = replace(self._solved, cause=stored.cause, reason=stored.headline)
            verdict = await self._verdict(self._spec.task.regrade(answer, self))
        return AttemptResult.of(self._spec, **verdict, grading_usage=self._grading_usage)

    def _remove_keys(self) -> None:
        try:
            self.warnings += remove_keys(self.folder, self.redactor)
        except OSError as error:  # the agent's files may not cost it its grade
            self.warnings.append(f"Its files may still hold a key: {error.strerror}.")

    async def _build(self, building: Awaitable[T]) -> T:
        phase, self._phase = self._phase, "build"
        built = await building
        self._phase = phase
        return built

    async def _verdict(self, grading: Awaitable[Grade], retries: int = 0) -> Verdict:
        try:
            return self._graded(await grading)
        except Exception as raised:
            error = _first(raised)
        if isinstance(error, TrialError):
            self._grading_usage += error.usage
        if not (self._solved and self._spec.task.can_regrade):
            is_blameless = isinstance(error, Blameless) or not self._has_started
            return self._error(error) if is_blameless else await self._forfeit(error)
        if _is_final(error) or retries >= self.options.retries:
            return await self._grading_error(error)
        return await self._verdict(self._spec.task.regrade(self._solved.answer, self), retries + 1)

    def _graded(self, grade: Grade) -> Verdict:
        self._grading_usage += grade.usage
        reward, solved = self._reward_of(grade), self._solved or SolverResult("finished")
        cause = grade.cause if solved.ending == "finished" else solved.cause
        return {
            "status": status_of(reward),
            "reward": reward,
            "rewards": grade.rewards,
            "grading": grade.grading,
            "cause": cause,
            "reason": self._for_record("\n".join(filter(None, (solved.reason, grade.reason)))),
            "expected": self._for_record(grade.expected) if self.redactor.mode == "none" else None,
        }

    def _error(self, error: BaseException, **changes: object) -> Verdict:
        fields = error_fields(self._phase, error)
        return fields | {"error": self._for_record(fields["error"])} | changes

    async def _forfeit(self, error: BaseException) -> Verdict:
        """Judge a failure that the agent may have caused, by what happens to an agent that does nothing."""
        with self.control() as control:
            try:
                grade = await self._spec.task.run(control)
            except Exception as also:
                if isinstance(_first(also), Blameless) or not control.has_solved:
                    return self._error(error)
                return self._error(error, cause="grading_error", counts_as=0.0, final=True)
        cause = "agent_error" if self._phase == "agent" else "broke_grading"
        return {
            "status": "failed",
            "reward": min(0.0, self._reward_of(grade) or 0.0),
            "rewards": {name: min(0.0, reward) for name, reward in grade.rewards.items()},
            "grading": FORFEIT,
            "cause": "broke_sandbox" if isinstance(error, SandboxError) else cause,
            "reason": self._error(error)["error"],
        }

    async def _grading_error(self, error: BaseException) -> Verdict:
        """Report that a scorer failed. The answer may be why, so until it is graded it counts as giving up."""
        self._phase = "verify"
        if isinstance(error, Blameless):
            return self._error(error, final=True)
        with self.control() as control:
            try:
                reward = self._reward_of(await self._spec.task.regrade(None, control))
            except Exception:
                reward = None
        return self._error(error, cause="grading_error", counts_as=min(0.0, reward or 0.0), final=True)

    def _reward_of(self, grade: Grade) -> float | None:
        return choose_reward(grade.rewards, self.options.reward_key) if grade.rewards else grade.reward

    def _for_record(self, text: str | None) -> str | None:
        return clip(self.redactor.without_keys(self.redactor.redact(text)), MAX_TEXT) if text else None


class _Idle(Nop):
    """Does nothing, in the sandbox that another solver would get."""

    def __init__(self, solver: Solver) -> None:
        self._solver = solver

    async def sandbox(self) -> Any:
        return await self._solver.sandbox()

    async def prepare_sandbox(self, provider: CodeExecToolProvider) -> CodeExecToolProvider:
        return await self._solver.prepare_sandbox(provider)


def error_fields(phase: Phase, error: BaseException) -> Verdict:
    """Describe an error that is left out of the score, for `AttemptResult.of`."""
    text = clip(str(error) if isinstance(error, RoundpenError) else describe(error), MAX_TEXT)
    cause = "setup" if isinstance(error, SharedError) or is_wrong_setting(error) else "infrastructure"
    return {"status": "error", "phase": phase, "error": text, "cause": cause, "final": _is_final(error)}


def _is_final(error: BaseException) -> bool:
    return error.final if isinstance(error, TrialError) else is_wrong_setting(error)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
