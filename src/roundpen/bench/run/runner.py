"""`run_job`: plans a job, opens its folder and the place where its trials run, and hands them to the scheduler."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Annotated

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import JobOptions, Solver, Task
from roundpen.bench.results.folder import JobWriter
from roundpen.bench.results.job import Job
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.tables import write_tables
from roundpen.bench.run.attempt import Attempt, ImageCache, TrialSpec
from roundpen.bench.run.limits import JobLimits
from roundpen.bench.run.planning import check_tasks, plan_job
from roundpen.bench.run.scheduler import Execute, Scheduler
from roundpen.bench.run.selection import named_trials, sample_tasks
from roundpen.bench.solvers.load import AgentSource, load_solvers
from roundpen.bench.tasks.load import tasks_by_id
from roundpen.core.validation import Count, Number, Positive, StrPath, check_arguments
from roundpen.sandbox.sandbox import as_texts

DEFAULT_CONCURRENCY = 4


async def run_job(
    tasks: StrPath | Task | Iterable[StrPath | Task],
    agents: AgentSource | Iterable[AgentSource],
    job_dir: StrPath,
    *,
    epochs: Count = 1,
    sample: Count | None = None,
    seed: int = 0,
    rerun: Iterable[str] = (),
    concurrency: Count | None = None,
    retries: Annotated[int, Field(ge=0), "a whole number, 0 or more"] = 2,
    max_cost: Positive | None = None,
    max_error_rate: Annotated[Number, Field(ge=0, le=1), "a share from 0 to 1"] | None = None,
    sandbox: CodeExecToolProvider | None = None,
    strict: bool = False,
    timeout: Positive | None = None,
    timeout_factor: Positive = 1,
    allow_env: Iterable[str] = (),
    allow_compose: Iterable[str] = (),
    reward_key: str | None = None,
    group_by: Iterable[str] = (),
    scheduler: str | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Job:
    """Run each agent on each task, grade the trials, and store them in a job's folder.

    A trial is one agent's try at one task, in a fresh sandbox. Whatever the agent or its model does is graded, and
    earns no second attempt: running out of time, refusing, or wrecking its sandbox. Only a failure that it had no
    part in, such as a model that stays down, is retried from the start, and left out of the score if it persists.
    If a scorer fails, the answer is kept and only the scoring is tried again. When several trials of an agent in a
    row meet the same error, such as a refused key, its other trials are not started.

    To go on with a job, make the same call again. It runs only what is missing, damaged or was left out. The call may
    add tasks, agents or epochs, and change the limits and how results are shown. A task, model, prompt, budget,
    timeout or sandbox that has changed or is left out is refused.

    Args:
        tasks: One or several tasks, or files and folders as `load_tasks` takes them.
        agents: One or several agents, each with a name of its own. An agent is an `Agent`, a `CommandAgent`, a
            config as `load_config` takes it, "oracle" or "nop". The oracle runs each task's reference solution
            and should score 1. "nop" does nothing and should score 0. An agent's budget holds for each attempt, and
            in a task with steps for each step.
        job_dir: The job's folder: a new or empty one, or that of a job to go on with.
        epochs: How many trials each agent gets at each task.
        sample: Run only this many of the tasks, drawn at random. A larger sample holds a smaller one.
        seed: The seed of that draw.
        rerun: Stored trials to run again, as patterns like those of `load_tasks`. The keys "agent", "epoch",
            "status" and "cause" work too. The replaced attempts are kept, and the score before is shown as well.
        concurrency: How many trials run at once. The default is 4, or on a cluster the number of its threads.
        retries: How many more attempts a trial gets after a failure of the infrastructure.
        max_cost: Start no attempt once the job has cost this many US dollars, with its retries, its judges and the
            earlier calls. Attempts that are under way go on. A model whose cost is unknown stops the job too.
        max_error_rate: Start no attempt once more than this share of all the job's trials have ended in an error.
        sandbox: The sandbox for all questions, in place of each agent's own. A Harbor task runs as its task.toml
            says: in Docker, or in the cluster that a Kubernetes provider names.
        strict: Before a Harbor task's tests run, end the agent's processes and undo its changes to files such
            as conftest.py.
        timeout: The seconds that an agent gets for each attempt, in place of the time that the task gives it.
        timeout_factor: Multiplies the agent's time, and a Harbor task's time for its build, checks and tests.
        allow_env: The names of the host variables that Harbor tasks may read as `${NAME}`.
        allow_compose: What the Compose files of Harbor tasks may use: keys such as "privileged", and absolute paths
            of host folders.
        reward_key: Which of a task's named rewards is the score. The default is "reward", or else the only one.
            Changing it runs no trial again.
        group_by: The keys of the tasks' metadata by which the results show scores. The default is to choose keys
            that have a few values.
        scheduler: The address of a Dask scheduler, to run the trials on its workers. Keys and allowed variables
            are read on the workers, and an agent that holds an `api_key` is refused.
        on_trial: A sync function that gets each `Trial`: first those kept from before, and then the others as
            they end. If it raises, the error is logged and the job goes on.

    Returns:
        The job. It may have stopped early or hold errors, so check `job.missing` and `job.summary().errors`.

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
    options = JobOptions(
        sandbox=sandbox,
        strict=strict,
        timeout=timeout,
        timeout_factor=timeout_factor,
        allow_env=as_texts(allow_env),
        allow_compose=as_texts(allow_compose),
        reward_key=reward_key,
        retries=retries,
    )
    offered = list((await run_sync(tasks_by_id, tasks)).values())
    chosen = await run_sync(sample_tasks, offered, sample, seed) if sample else offered
    await run_sync(check_tasks, chosen, lambda task: task.check(options))
    solvers = await run_sync(load_solvers, agents)
    drawn = {"of": len(offered), "seed": seed} if len(chosen) < len(offered) else None
    plan = await plan_job(chosen, solvers, options, epochs=epochs, group_by=as_texts(group_by), sample=drawn)

    by_id, by_name = {task.id: task for task in chosen}, {solver.name: solver for solver in solvers}
    specs = [TrialSpec(by_id[task], by_name[agent], epoch, options) for task, agent, epoch in plan.trials()]
    limits = JobLimits(len(specs), max_cost, max_error_rate)
    limits.warn_of_uncounted(solvers)
    path = Path(os.path.abspath(os.path.expanduser(job_dir)))  # noqa: ASYNC240
    async with _executor(scheduler, chosen, solvers, options) as (execute, capacity):
        with closing(await run_sync(JobWriter, path, plan)) as writer:
            stored = await run_sync(lambda: {trial.key: trial for trial in Job(path, plan).trials})
            again = named_trials(stored.values(), by_id, as_texts(rerun))
            try:
                trials = Scheduler(writer, execute, limits, stored, again, on_trial)
                if reasons := await trials.run(specs, concurrency or capacity):
                    await run_sync(writer.note_stop, reasons)
            finally:
                with anyio.CancelScope(shield=True):
                    await run_sync(write_tables, job := Job(path, writer.plan))
    return job


@asynccontextmanager
async def _executor(
    scheduler: str | None, tasks: Sequence[Task], solvers: Sequence[Solver], options: JobOptions
) -> AsyncIterator[tuple[Execute, int]]:
    """Yield the function that makes an attempt, here or on a cluster, and the default concurrency for it."""
    async with AsyncExitStack() as stack:
        if scheduler:
            from roundpen.bench.run.dask import open_cluster

            cluster = await stack.enter_async_context(open_cluster(scheduler, [*solvers, *tasks, options]))
            yield cluster.execute, cluster.threads
            return
        await run_sync(check_tasks, tasks, lambda task: task.check_machine(options))
        for each in (*(solver.ready() for solver in solvers), *(task.ready() for task in tasks)):
            await stack.enter_async_context(each)
        images = ImageCache()
        yield (lambda spec, folder: Attempt(spec, folder, images).run()), DEFAULT_CONCURRENCY
