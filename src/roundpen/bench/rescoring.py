"""Grades a job's stored answers again, into a new job. No agent runs, and the old job is only read."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import JobOptions, Task
from roundpen.bench.digests import FileDigests, list_source
from roundpen.bench.results.folder import PLAN, TRIAL, JobPlan, JobWriter, read_trial, stored_answer
from roundpen.bench.results.job import Job, load_job
from roundpen.bench.results.labels import labels_of
from roundpen.bench.results.trial import FORFEIT, NOT_RESCORED, Trial
from roundpen.bench.results.views.tables import write_tables
from roundpen.bench.run.attempt import GRADING_FIELDS, Attempt, ImageCache, TrialSpec
from roundpen.bench.scoring.scorers import reads_outputs
from roundpen.bench.solvers.script import Nop
from roundpen.bench.tasks.load import tasks_by_id
from roundpen.bench.tasks.questions import Question
from roundpen.core.errors import SetupError
from roundpen.core.events import AgentStarted, RunStarted
from roundpen.core.text import well_formed
from roundpen.core.usage import Usage
from roundpen.core.validation import Count, StrPath, check_arguments
from roundpen.report.saving import PAGE
from roundpen.runs.bundle import MANIFEST, RunBundle, sha256_of

RETRIES = 2

logger = logging.getLogger("roundpen")


async def rescore(
    job: Job | StrPath,
    tasks: StrPath | Task | Iterable[StrPath | Task],
    job_dir: StrPath,
    *,
    sandbox: CodeExecToolProvider | None = None,
    concurrency: Count = 4,
    on_trial: Callable[[Trial], object] | None = None,
) -> Job:
    """Grade the answers and output files of a job again, with new expected answers or scorers.

    No agent runs. Each trial is matched with the question of the same id, and is copied into the new job with its
    new grade. To go on after an interruption or a judge's error, make the same call again.

    A trial cannot be graded if its task is not among `tasks` or is not a question, if the prompt or the input files
    have changed, or if its answer was redacted or is damaged. It becomes an error that says why, has the `cause`
    "not_rescored", and counts as 0. A trial that never came to an answer stays as it was.

    Args:
        job: The stored job, or its folder. It is not changed.
        tasks: The questions as they are now, or their files. Those that the job did not run are ignored.
        job_dir: The new job's folder.
        sandbox: The sandbox in which `CodeTests` run. The default is local isolation, or else Docker.
        concurrency: How many trials are graded at once.
        on_trial: A sync function that gets each `Trial` of the new job.

    Returns:
        The new job. Check `job.summary().errors` for trials that were not graded.

    Raises:
        SetupError: `job` is not a job, it has none of the tasks, a judge cannot be set up, or `job_dir` holds
            something else. Nothing has been graded.

    Example:
        ```python
        from roundpen.bench import rescore

        job = await rescore("jobs/first", "questions.csv", "jobs/first-again")
        print(job.summary().mean_reward)
        ```
    """
    check_arguments(rescore, {name: value for name, value in locals().items() if name != "job"})
    old = await run_sync(load_job, job.path if isinstance(job, Job) else job)
    by_id = {
        name: task for name, task in (await run_sync(tasks_by_id, tasks)).items() if name in old.plan.tasks
    }
    if not by_id:
        raise SetupError(
            f"{old.path} has none of these tasks. Its first has the id {next(iter(old.plan.tasks))!r}."
        )
    path = Path(os.path.abspath(os.path.expanduser(job_dir)))  # noqa: ASYNC240
    await run_sync(_check_destination, old, path)
    plan = await _plan(old, by_id)
    factor = old.plan.conditions.get("timeout_factor", 1)
    options = JobOptions(sandbox=sandbox, retries=RETRIES, timeout_factor=factor)
    async with AsyncExitStack() as stack:
        for task in (each for each in by_id.values() if isinstance(each, Question)):
            task.check(options)
            await stack.enter_async_context(task.ready())
        writer = stack.enter_context(closing(await run_sync(JobWriter, path, plan)))
        rescorer = _Rescorer(old.path, by_id, writer, options, on_trial)
        try:
            await rescorer.run(old.trials, concurrency)
        finally:
            with anyio.CancelScope(shield=True):
                await run_sync(write_tables, new := Job(path, plan))
    return new


def _check_destination(old: Job, path: Path) -> None:
    """Allow only a folder that is apart from the old job, and that holds no trials but copies of its own."""
    if path.resolve().is_relative_to(old.path.resolve()):
        raise SetupError(
            f"{path} is in the job that is to be graded, which stays as it is. Choose a new folder."
        )
    originals = {trial.path: trial for trial in old.trials}
    for trial in load_job(path).trials if (path / PLAN).exists() else ():
        original = originals.get(trial.path)
        if not original or _manifest(old.path, original) != _manifest(path, trial):
            raise SetupError(f"{path} holds trials that are not from {old.path}. Choose a new folder.")


def _manifest(job: Path, trial: Trial) -> bytes | None:
    return file.read_bytes() if (file := job / trial.path / MANIFEST).is_file() else None


async def _plan(old: Job, tasks: Mapping[str, Task]) -> JobPlan:
    files = FileDigests()
    digests = {name: await task.digest(files) for name, task in tasks.items()}
    warnings = await run_sync(
        lambda: tuple({each: None for task in tasks.values() for each in task.warnings()})
    )
    # Labels may have been corrected. None is added, since the job of a redacted agent keeps only some.
    now = {name: labels_of(task.metadata) for name, task in tasks.items()}
    labels = {
        name: {key: now.get(name, {}).get(key, value) for key, value in then.items()}
        for name, then in old.plan.labels.items()
    }
    changes = {"tasks": old.plan.tasks | digests, "labels": labels, "warnings": warnings, "stopped": ()}
    return old.plan.model_copy(update=changes)


@dataclass
class _Rescorer:
    old: Path
    tasks: Mapping[str, Task]
    writer: JobWriter
    options: JobOptions
    on_trial: Callable[[Trial], object] | None
    #: Many questions share their input files, which are hashed once.
    hash_of: Callable[[Path], str] = field(default_factory=lambda: cache(sha256_of))

    async def run(self, trials: Iterable[Trial], concurrency: int) -> None:
        async def work() -> None:
            for trial in queue:
                rescored = await self._rescore(trial)
                try:
                    if self.on_trial:
                        self.on_trial(rescored)
                except Exception:
                    logger.exception("on_trial failed. The job goes on.")

        queue = iter(trials)
        try:
            async with anyio.create_task_group() as group:
                for _ in range(concurrency):
                    group.start_soon(work)
        except ExceptionGroup as errors:  # such as a full disk
            raise errors.exceptions[0] from None

    async def _rescore(self, trial: Trial) -> Trial:
        done = await run_sync(read_trial, self.writer.path, trial.task, trial.agent, trial.epoch)
        if done and done.status != "error":
            return done
        folder = await run_sync(self._copy, trial)
        # The old judge's cost belongs to the old job.
        trial = trial.model_copy(update={"grading_usage": done.grading_usage if done else Usage()})
        trial = await self._grade(trial, folder)
        # The score before reruns has to be by the new labels too. Retried attempts stay in the old job.
        replaced = tuple([await self._rescore_replaced(each) for each in trial.replaced])
        history = {
            "replaced": replaced,
            "attempts": tuple(each.path for each in replaced),
            "grading_usage": sum((each.grading_usage for each in replaced), trial.grading_usage),
        }
        return await run_sync(self.writer.keep, trial.model_copy(update=history), folder)

    async def _rescore_replaced(self, trial: Trial) -> Trial:
        if not re.fullmatch(r"attempts(/\w[\w.-]*){4}", trial.path):
            raise SetupError(f"{self.old} is damaged: a trial has an earlier attempt at {trial.path!r}.")
        folder = await run_sync(self._copy, trial)
        graded = await self._grade(trial.model_copy(update={"grading_usage": Usage()}), folder)
        return await run_sync(self.writer.store, graded, folder)

    def _copy(self, trial: Trial) -> Path:
        source, folder = self.old / trial.path, self.writer.new_folder()
        if source.is_dir():  # a replaced attempt may have been deleted
            shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True)
        folder.chmod(0o700)  # the old job may be read-only
        for name in (TRIAL, PAGE):
            (folder / name).unlink(missing_ok=True)
        return folder

    async def _grade(self, trial: Trial, folder: Path) -> Trial:
        if not trial.ending or trial.grading == FORFEIT:
            return trial
        try:
            question = await self._question_for(trial, folder)
        except SetupError as error:
            fields: dict[str, Any] = {name: value for name, value in trial if name not in GRADING_FIELDS}
            counts_as = min(0.0, trial.score or 0.0)
            return Trial(
                **fields,
                status="error",
                phase="verify",
                cause=NOT_RESCORED,
                error=str(error),
                counts_as=counts_as,
            )
        solver = Nop()
        solver.name = trial.agent
        spec = TrialSpec(question, solver, trial.epoch, self.options, stored=trial)
        graded = (await Attempt(spec, folder, ImageCache()).run()).trial
        if graded.status == "error" and graded.counts_as is None:
            # Even after a judge's outage, leaving the trial out could raise the score.
            graded = graded.model_copy(update={"counts_as": 0.0})
        return graded

    async def _question_for(self, trial: Trial, folder: Path) -> Question:
        """Return the question that grades a trial, or raise `SetupError` with the reason why none can."""
        if (task := self.tasks.get(trial.task)) is None:
            raise SetupError("Its task is not among those given.")
        if not isinstance(task, Question):
            raise SetupError("Its task is a Harbor task, whose tests need the container that the agent left.")
        inputs = {
            Path(file.name, entry.path): file / entry.path
            for file in map(Path, task.files)
            for entry in await list_source(file, exact=False)
            if entry.kind == "file"
        }
        await run_sync(self._check_record, task, inputs, folder)
        return task

    def _check_record(self, question: Question, inputs: Mapping[Path, Path], folder: Path) -> None:
        stored_answer(folder)
        bundle = RunBundle.open(folder)
        starts = [each for each in bundle.events() if isinstance(each, AgentStarted | RunStarted)]
        prompt = next((each.task for each in starts if isinstance(each, RunStarted)), "")
        if prompt.strip() != well_formed(question.prompt).strip():
            raise SetupError("The prompt has changed since it was answered.")
        names = next((each.inputs for each in starts if isinstance(each, AgentStarted)), ())
        hashes = {each.sha256 for each in bundle.manifest.inputs}  # a command's record has only the names
        if {Path(name).name for name in names} != {name.name for name in inputs} or (
            hashes and hashes != {*map(self.hash_of, inputs.values())}
        ):
            raise SetupError("The input files have changed since it was answered.")
        for output in bundle.manifest.outputs if reads_outputs(question.scorer) else ():
            if not (found := bundle.artifact(output)) or sha256_of(found.path) != output.sha256:
                raise SetupError(f"Its output {output.path} is missing or has been changed.")
