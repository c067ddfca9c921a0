"""Runs the trials that a job's folder lacks, several at a time, and retries those that the agent had no part in."""

import logging
import shutil
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from roundpen.bench.results.folder import JobWriter, stored_answer
from roundpen.bench.results.trial import NOT_RESCORED, Trial, TrialKey
from roundpen.bench.run.attempt import AttemptResult, TrialSpec
from roundpen.bench.run.limits import JobLimits
from roundpen.core.errors import SetupError

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0

logger = logging.getLogger("roundpen")

#: Makes one attempt, and leaves its bundle in the folder.
Execute = Callable[[TrialSpec, Path], Awaitable[AttemptResult]]


@dataclass(frozen=True)
class Scheduler:
    """`stored` has the trials in the job's folder, and `rerun` those of them that the user wants to run again."""

    writer: JobWriter
    execute: Execute
    limits: JobLimits
    stored: Mapping[TrialKey, Trial]
    rerun: Collection[TrialKey]
    on_trial: Callable[[Trial], object] | None

    async def run(self, specs: Iterable[TrialSpec], concurrency: int) -> list[str]:
        """Run the trials. Return the reasons for which some were not started."""

        async def work() -> None:
            for spec in queue:
                if self.limits.allow(spec.solver.name):
                    self._report(await self._run_trial(spec))
                else:
                    stopped.add(spec.solver.name if spec.solver.name in self.limits.stops else None)

        wanted = await run_sync(lambda: [left for spec in specs if (left := self._what_is_left(spec))])
        keys = {spec.key for spec in wanted}
        kept = [trial for key, trial in self.stored.items() if key not in keys]
        for trial in kept:
            self._report(trial)
        if kept:
            total = len(kept) + len(wanted)
            logger.info(
                "Trials kept from before: %d of %d. A new folder would run them again.", len(kept), total
            )
        self.limits.carry(self.stored.values())
        queue, stopped = iter(wanted), set[str | None]()
        try:
            async with anyio.create_task_group() as group:
                for _ in range(min(concurrency, len(wanted))):
                    group.start_soon(work)
        except ExceptionGroup as errors:  # such as a full disk
            raise errors.exceptions[0] from None
        return [reason for agent, reason in self.limits.stops.items() if agent in stopped]

    def _what_is_left(self, spec: TrialSpec) -> TrialSpec | None:
        """Return the work that a trial still needs: all of it, only its grading, or none."""
        trial = self.stored.get(spec.key)
        if trial is None or spec.key in self.rerun:
            return spec
        if trial.phase == "verify" and trial.cause != NOT_RESCORED and spec.task.can_regrade:
            try:
                stored_answer(self.writer.path / trial.path)
            except SetupError:
                pass
            else:
                return replace(spec, stored=trial)
        return None if trial.is_settled else spec

    async def _run_trial(self, spec: TrialSpec) -> Trial:
        if spec.stored:
            trial = await self._regrade(spec, spec.stored)
        else:
            trial = await self._run_attempts(spec)
        self.limits.count_trial(trial, self.stored.get(spec.key))
        return trial

    async def _regrade(self, spec: TrialSpec, stored: Trial) -> Trial:
        folder = await run_sync(self.writer.new_folder)
        bundle = self.writer.path / stored.path
        await run_sync(lambda: shutil.copytree(bundle, folder, symlinks=True, dirs_exist_ok=True))
        result = await self.execute(spec, folder)
        with anyio.CancelScope(shield=True):
            trial = await run_sync(self.writer.keep, result.trial, folder)
        self.limits.count_attempt(trial.agent, result.usage)
        return trial

    async def _run_attempts(self, spec: TrialSpec) -> Trial:
        """Each attempt is stored as it ends, so that a job that is killed between two loses neither it nor its cost."""
        earlier = self.stored.get(spec.key)
        while True:
            folder = await run_sync(self.writer.new_folder)
            result = await self.execute(spec, folder)
            with anyio.CancelScope(shield=True):
                trial = await run_sync(self.writer.add_attempt, result.trial, folder, earlier)
            self.limits.count_attempt(trial.agent, result.usage)
            if result.final or spec.retries >= spec.options.retries or not self.limits.allow(trial.agent):
                return trial
            logger.info(
                "Trying %s again with %s. %s: %s", trial.task, trial.agent, trial.phase, trial.headline
            )
            await anyio.sleep(min(FIRST_PAUSE * 2**spec.retries, LONGEST_PAUSE))
            spec, earlier = replace(spec, retries=spec.retries + 1), trial

    def _report(self, trial: Trial) -> None:
        try:
            if self.on_trial:
                self.on_trial(trial)
        except Exception:
            logger.exception("on_trial failed. The job goes on.")
