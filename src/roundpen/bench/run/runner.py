"""Running a job: every trial that its folder lacks, so many at a time."""

import logging
import math
import os
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from roundpen.backends.docker.engine import docker_problem
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import FileDigests, JobOptions, Task
from roundpen.bench.results.job import Job, JobPlan, JobWriter, read_trial
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.tables import write_results
from roundpen.bench.run.attempt import Attempt, Builds, Result, TrialSpec
from roundpen.bench.solvers.agent import describe_sandbox
from roundpen.bench.solvers.load import AgentSource, load_solvers
from roundpen.bench.solvers.script import Solver
from roundpen.bench.tasks.harbor.task import HarborTask
from roundpen.bench.tasks.load import load_tasks
from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath

DEFAULT_CONCURRENCY = 4
LISTED = 10
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0

logger = logging.getLogger("roundpen")

#: Makes one attempt, and leaves its bundle in the folder.
Execute = Callable[[TrialSpec, Path], Awaitable[Result]]


async def run_job(
    tasks: StrPath | Task | Iterable[StrPath | Task],
    agents: AgentSource | Iterable[AgentSource],
    job_dir: StrPath,
    *,
    epochs: int = 1,
    concurrency: int | None = None,
    retries: int = 2,
    sandbox: CodeExecToolProvider | None = None,
    strict: bool = False,
    timeout: float | None = None,
    allow_env: Iterable[str] = (),
    scheduler: str | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Job:
    """Try each agent on each task `epochs` times. Trials that `job_dir` has, other than errors, are kept.

    - `tasks`: tasks, or what `load_tasks` takes.
    - `agents`: `Agent` and `CommandAgent` objects, configs, "oracle" and "nop".
    - `concurrency`: the default is 4, or all the threads of the cluster at `scheduler`.
    - `retries`: further attempts after a failure of the infrastructure.
    - `sandbox`: where questions run, in place of each agent's own.
    - `strict`: end the agent's processes before a Harbor task's tests run.
    - `timeout`: seconds for the agent, in place of each task's own.
    - `allow_env`: the host variables that tasks may read.
    - `on_trial`: is given each trial, first those that are kept and then the others as they end.
    """
    _check_numbers(epochs=epochs, concurrency=concurrency, retries=retries, timeout=timeout)
    allowed = (allow_env,) if isinstance(allow_env, str) else tuple(allow_env)
    conditions = JobOptions(sandbox=sandbox, strict=strict, timeout=timeout, allow_env=allowed)
    by_id = await run_sync(_checked_tasks, tasks, conditions)
    solvers = {solver.name: solver for solver in await run_sync(load_solvers, agents)}
    plan = await _plan(by_id.values(), solvers.values(), conditions, epochs)
    path = Path(os.path.abspath(os.path.expanduser(job_dir)))  # noqa: ASYNC240

    def orders() -> Iterator[TrialSpec]:
        return (
            TrialSpec(by_id[task], solvers[agent], epoch, conditions) for task, agent, epoch in plan.trials()
        )

    async with _executor(scheduler, by_id.values(), solvers.values(), sandbox) as (execute, capacity):
        with closing(await run_sync(JobWriter, path, plan)) as writer:
            try:
                await _Run(writer, execute, retries, on_trial).all(orders(), concurrency or capacity)
            finally:
                with anyio.CancelScope(shield=True):
                    await run_sync(write_results, job := Job(path, plan))
    return job


@dataclass(frozen=True)
class _Run:
    writer: JobWriter
    execute: Execute
    retries: int
    on_trial: Callable[[Trial], object] | None

    async def all(self, orders: Iterable[TrialSpec], concurrency: int) -> None:
        def earlier(order: TrialSpec) -> Trial | None:
            return read_trial(self.writer.path, order.task.id, order.solver.name, order.epoch)

        async def work() -> None:
            for order, trial in queue:
                self._tell(await self._one(order, trial))

        wanted, found = [], await run_sync(lambda: [(each, earlier(each)) for each in orders])
        for order, trial in found:
            if trial and trial.status != "error":
                self._tell(trial)
            else:
                wanted.append((order, trial))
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

    async def _one(self, order: TrialSpec, earlier: Trial | None) -> Trial:
        while True:
            folder = await run_sync(self.writer.new_folder)
            result = await self.execute(order, folder)
            trial = _following(earlier, result.trial)
            if result.final or order.retries >= self.retries:
                with anyio.CancelScope(shield=True):
                    return await run_sync(self.writer.keep, trial, folder)
            logger.info("Trying %s again with %s. %s", trial.task, trial.agent, _cause(trial))
            await run_sync(shutil.rmtree, folder, True)
            await anyio.sleep(min(FIRST_PAUSE * 2**order.retries, LONGEST_PAUSE))
            order, earlier = replace(order, retries=order.retries + 1), trial

    def _tell(self, trial: Trial) -> None:
        try:
            if self.on_trial:
                self.on_trial(trial)
        except Exception:
            logger.exception("on_trial failed. The job goes on.")


def _following(earlier: Trial | None, trial: Trial) -> Trial:
    if earlier is None:
        return trial
    history = {
        "retried": (*earlier.retried, _cause(earlier)),
        "retried_usage": earlier.retried_usage + earlier.usage,
    }
    return trial.model_copy(update=history)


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
    """With the number of trials that it runs at once, unless it is told."""
    async with AsyncExitStack() as stack:
        if scheduler:
            from roundpen.bench.run.dask import open_cluster

            cluster = await stack.enter_async_context(open_cluster(scheduler, [*solvers, sandbox]))
            yield cluster.execute, cluster.threads
            return
        needs_docker = any(isinstance(task, HarborTask) for task in tasks)
        if needs_docker and (problem := await run_sync(docker_problem)):
            raise SetupError(f"Harbor tasks need Docker. {problem}")
        for solver in solvers:
            await stack.enter_async_context(solver.ready())
        builds = Builds()
        yield (lambda order, folder: Attempt(order, folder, builds).run()), DEFAULT_CONCURRENCY


def _check_numbers(*, epochs: int, concurrency: int | None, retries: int, timeout: float | None) -> None:
    for name, value, least in (
        ("epochs", epochs, 1),
        ("concurrency", concurrency, 1),
        ("retries", retries, 0),
    ):
        if value is not None and not (isinstance(value, int) and value >= least):
            raise SetupError(f"{name} must be a whole number, {least} or more. It is {value!r}.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise SetupError(f"timeout must be a number of seconds above 0. It is {timeout!r}.")


def _checked_tasks(
    given: StrPath | Task | Iterable[StrPath | Task], conditions: JobOptions
) -> dict[str, Task]:
    sources = [given] if isinstance(given, str | os.PathLike | Task) else given
    tasks = [task for each in sources for task in ([each] if isinstance(each, Task) else load_tasks(each))]
    if not tasks:
        raise SetupError("A job needs a task.")
    if twice := [name for name, count in Counter(task.id for task in tasks).items() if count > 1]:
        raise SetupError(f"Two tasks have the id {twice[0]!r}. Rename one, or run them in separate jobs.")
    refusals = []
    for task in tasks:
        try:
            task.check(conditions)
        except SetupError as error:
            refusals.append(f"Cannot run {task.id}. {error}")
    if len(refusals) > LISTED:
        refusals[LISTED:] = [f"And {len(refusals) - LISTED} more."]
    if refusals:
        raise SetupError("\n".join(refusals))
    return {task.id: task for task in tasks}


async def _plan(
    tasks: Collection[Task], solvers: Collection[Solver], conditions: JobOptions, epochs: int
) -> JobPlan:
    files, agents = FileDigests(), {}
    for solver in solvers:
        read = {path.name: await files.of(path) for path in solver.sources()}
        agents[solver.name] = solver.describe() | ({"files": read} if read else {})
    plan = JobPlan(
        agents=agents,
        conditions={
            "sandbox": describe_sandbox(conditions.sandbox),
            "strict": conditions.strict,
            "timeout": conditions.timeout,
        },
        model_variables={text: value for each in solvers for text, value in each.model_variables().items()},
        epochs=epochs,
        warnings=await run_sync(lambda: tuple({each: None for task in tasks for each in task.warnings()})),
        tasks={task.id: await task.digest(files) for task in tasks},
    )
    for warning in plan.warnings:
        logger.warning("%s", warning)
    return JobPlan.model_validate_json(plan.model_dump_json())  # as it will be read back
