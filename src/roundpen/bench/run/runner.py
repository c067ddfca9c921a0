"""Runs the trials that a job's folder lacks, several at a time, and retries those that end in an error."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from roundpen.backends.docker.engine import docker_problem
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import JobOptions, Solver, Task
from roundpen.bench.digests import FileDigests
from roundpen.bench.results.folder import JobPlan, JobWriter, read_trial
from roundpen.bench.results.job import Job
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.tables import write_tables
from roundpen.bench.run.attempt import Attempt, AttemptResult, ImageCache, TrialSpec
from roundpen.bench.solvers.agent import describe_sandbox
from roundpen.bench.solvers.load import AgentSource, load_solvers
from roundpen.bench.tasks.load import load_tasks
from roundpen.core.errors import SetupError
from roundpen.core.validation import Count, Positive, StrPath, check_arguments

DEFAULT_CONCURRENCY = 4
LISTED = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0

logger = logging.getLogger("roundpen")

#: Makes one attempt, and leaves its bundle in the folder.
Execute = Callable[[TrialSpec, Path], Awaitable[AttemptResult]]


async def run_job(
    tasks: StrPath | Task | Iterable[StrPath | Task],
    agents: AgentSource | Iterable[AgentSource],
    job_dir: StrPath,
    *,
    epochs: Count = 1,
    concurrency: Count | None = None,
    retries: Annotated[int, Field(ge=0), "a whole number, 0 or more"] = 2,
    sandbox: CodeExecToolProvider | None = None,
    strict: bool = False,
    timeout: Positive | None = None,
    allow_env: Iterable[str] = (),
    scheduler: str | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Job:
    """Run each agent on each task, grade the trials, and store them in a job's folder.

    A trial is one agent's try at one task, in a fresh sandbox. An agent that runs out of time, turns, budget or
    context, or leaves an output incomplete, is graded on what it left. A failure of the infrastructure, such as a
    model that stays down, is retried from the start. If it keeps failing, the trial is an error and is left out of
    the score.

    To go on with a job, make the same call again. Only the trials that are missing, damaged or errors are run.
    The call may add tasks, agents or epochs, and change `concurrency`, `retries` or `scheduler`. A task, model,
    prompt, budget or sandbox that has changed or is left out is refused.

    Args:
        tasks: One or several tasks, or files and folders as `load_tasks` takes them.
        agents: One or several agents, each with a name of its own. An agent is an `Agent`, a `CommandAgent`, a
            config as `load_config` takes it, "oracle" or "nop". The oracle runs each task's reference solution
            and should score 1. "nop" does nothing and should score 0. An agent's budget holds for each attempt.
        job_dir: The job's folder: a new or empty one, or that of a job to go on with.
        epochs: How many trials each agent gets at each task.
        concurrency: How many trials run at once. The default is 4, or on a cluster the number of its threads.
        retries: How many more attempts a trial gets after a failure of the infrastructure.
        sandbox: The sandbox for all questions, in place of each agent's own. A Harbor task runs in Docker as its
            task.toml says, and takes no other sandbox.
        strict: Before a Harbor task's tests run, end the agent's processes and undo its changes to files such
            as conftest.py.
        timeout: The seconds that an agent gets for each attempt, in place of the time that the task gives it.
        allow_env: The names of the host variables that Harbor tasks may read as `${NAME}`.
        scheduler: The address of a Dask scheduler, to run the trials on its workers. Keys and allowed variables
            are read on the workers, and an agent that holds an `api_key` is refused.
        on_trial: A sync function that gets each `Trial`: first those kept from before, and then the others as
            they end. If it raises, the error is logged and the job goes on.

    Returns:
        The job, with all its trials. Some may be errors, so check `job.summary().errors`.

    Raises:
        SetupError: An argument is wrong, a task cannot be run, or the folder is in use or holds a different job.
            No trial has started.
        RoundpenError: The connection to the scheduler was lost. The trials that had ended are stored.

    Example:
        ```python
        from roundpen import Agent, create_client
        from roundpen.bench import Question, run_job

        questions = [Question(f"times-{n}", f"What is 6 times {n}?", str(6 * n), scorer="numeric") for n in (7, 8)]
        agent = Agent(create_client("openai/gpt-6.1-sol"), "analyst")

        job = await run_job(questions, [agent, "oracle"], "jobs/sums", epochs=3)
        print(job.summary("analyst").mean_reward)
        print(job.write_report())
        ```
    """
    # `load_solvers` checks the agents, and Dask checks the scheduler.
    given = {name: value for name, value in locals().items() if name not in ("agents", "scheduler")}
    check_arguments(run_job, given)
    allowed = (allow_env,) if isinstance(allow_env, str) else tuple(allow_env)
    options = JobOptions(sandbox=sandbox, strict=strict, timeout=timeout, allow_env=allowed, retries=retries)
    by_id = await run_sync(_checked_tasks, tasks, options)
    solvers = {solver.name: solver for solver in await run_sync(load_solvers, agents)}
    plan = await _plan(by_id.values(), solvers.values(), options, epochs)
    path = Path(os.path.abspath(os.path.expanduser(job_dir)))  # noqa: ASYNC240
    specs = (TrialSpec(by_id[task], solvers[agent], epoch, options) for task, agent, epoch in plan.trials())
    async with _executor(scheduler, by_id.values(), solvers.values(), sandbox) as (execute, capacity):
        with closing(await run_sync(JobWriter, path, plan)) as writer:
            try:
                await _Runner(writer, execute, retries, on_trial).run(specs, concurrency or capacity)
            finally:
                with anyio.CancelScope(shield=True):
                    await run_sync(write_tables, job := Job(path, plan))
    return job


@dataclass(frozen=True)
class _Runner:
    writer: JobWriter
    execute: Execute
    retries: int
    on_trial: Callable[[Trial], object] | None

    async def run(self, specs: Iterable[TrialSpec], concurrency: int) -> None:
        def earlier(spec: TrialSpec) -> Trial | None:
            return read_trial(self.writer.path, spec.task.id, spec.solver.name, spec.epoch)

        async def work() -> None:
            for spec, trial in queue:
                self._report(await self._run_trial(spec, trial))

        wanted, found = [], await run_sync(lambda: [(each, earlier(each)) for each in specs])
        for spec, trial in found:
            if trial and trial.status != "error":
                self._report(trial)
            else:
                wanted.append((spec, trial))
        if kept := len(found) - len(wanted):
            logger.info(
                "Trials kept from before: %d of %d. A new folder would run them again.", kept, len(found)
            )
        queue = iter(wanted)
        try:
            async with anyio.create_task_group() as group:
                for _ in range(min(concurrency, len(wanted))):
                    group.start_soon(work)
        except ExceptionGroup as errors:  # such as a full disk
            raise errors.exceptions[0] from None

    async def _run_trial(self, spec: TrialSpec, earlier: Trial | None) -> Trial:
        while True:
            folder = await run_sync(self.writer.new_folder)
            result = await self.execute(spec, folder)
            trial = _with_history(earlier, result.trial)
            if result.final or spec.retries >= self.retries:
                with anyio.CancelScope(shield=True):
                    return await run_sync(self.writer.keep, trial, folder)
            logger.info("Trying %s again with %s. %s", trial.task, trial.agent, _cause(trial))
            await run_sync(shutil.rmtree, folder, True)
            await anyio.sleep(min(FIRST_PAUSE * 2**spec.retries, LONGEST_PAUSE))
            spec, earlier = replace(spec, retries=spec.retries + 1), trial

    def _report(self, trial: Trial) -> None:
        try:
            if self.on_trial:
                self.on_trial(trial)
        except Exception:
            logger.exception("on_trial failed. The job goes on.")


def _with_history(earlier: Trial | None, trial: Trial) -> Trial:
    """Add to a trial the errors and the usage of its earlier attempts."""
    if earlier is None:
        return trial
    retried, usage = (*earlier.retried, _cause(earlier)), earlier.retried_usage + earlier.usage
    return trial.model_copy(update={"retried": retried, "retried_usage": usage})


def _cause(trial: Trial) -> str:
    first_line = (trial.error or "").partition("\n")[0]
    return f"{trial.phase}: {first_line[:300]}"


@asynccontextmanager
async def _executor(
    scheduler: str | None,
    tasks: Iterable[Task],
    solvers: Iterable[Solver],
    sandbox: CodeExecToolProvider | None,
) -> AsyncIterator[tuple[Execute, int]]:
    """Yield the function that makes an attempt, here or on a cluster, and the default concurrency for it."""
    async with AsyncExitStack() as stack:
        if scheduler:
            from roundpen.bench.run.dask import open_cluster

            cluster = await stack.enter_async_context(open_cluster(scheduler, [*solvers, sandbox]))
            yield cluster.execute, cluster.threads
            return
        in_docker = [task.id for task in tasks if task.needs_docker]
        if in_docker and (problem := await run_sync(docker_problem)):
            raise SetupError(f"The task {in_docker[0]} needs Docker. {problem}")
        for solver in solvers:
            await stack.enter_async_context(solver.ready())
        images = ImageCache()
        yield (lambda spec, folder: Attempt(spec, folder, images).run()), DEFAULT_CONCURRENCY


def _checked_tasks(given: StrPath | Task | Iterable[StrPath | Task], options: JobOptions) -> dict[str, Task]:
    sources = [given] if isinstance(given, str | os.PathLike | Task) else given
    tasks = [task for each in sources for task in ([each] if isinstance(each, Task) else load_tasks(each))]
    if not tasks:
        raise SetupError("A job needs a task.")
    if twice := [name for name, count in Counter(task.id for task in tasks).items() if count > 1]:
        raise SetupError(f"Two tasks have the id {twice[0]!r}. Rename one, or run them in separate jobs.")
    refusals = []
    for task in tasks:
        try:
            task.check(options)
        except SetupError as error:
            refusals.append(f"Cannot run {task.id}. {error}")
    if len(refusals) > LISTED:
        refusals[LISTED:] = [f"And {len(refusals) - LISTED} more."]
    if refusals:
        raise SetupError("\n".join(refusals))
    return {task.id: task for task in tasks}


async def _plan(
    tasks: Collection[Task], solvers: Collection[Solver], options: JobOptions, epochs: int
) -> JobPlan:
    files, agents = FileDigests(), {}
    for solver in solvers:
        read = {path.name: await files.of(path) for path in solver.sources()}
        agents[solver.name] = solver.describe() | ({"files": read} if read else {})
    sandbox = describe_sandbox(options.sandbox)
    plan = JobPlan(
        agents=agents,
        conditions={"sandbox": sandbox, "strict": options.strict, "timeout": options.timeout},
        model_variables={text: value for each in solvers for text, value in each.model_variables().items()},
        epochs=epochs,
        warnings=await run_sync(lambda: tuple({each: None for task in tasks for each in task.warnings()})),
        tasks={task.id: await task.digest(files) for task in tasks},
    )
    for warning in plan.warnings:
        logger.warning("%s", warning)
    # The plan is compared with a stored one, so it has to pass through JSON too, where tuples become lists.
    return JobPlan.model_validate_json(plan.model_dump_json())
