"""Before a job starts: checks that its tasks can run, and describes the job for job.json."""

import logging
from collections.abc import Callable, Collection, Iterable

from anyio.to_thread import run_sync

from roundpen.bench.base import JobOptions, Solver, Task
from roundpen.bench.digests import FileDigests
from roundpen.bench.results.folder import JobPlan
from roundpen.bench.results.labels import Labels, find_key, labels_of
from roundpen.bench.solvers.agent import describe_sandbox
from roundpen.core.errors import SandboxStartError, SetupError

LISTED = 10

logger = logging.getLogger("roundpen")


def check_tasks(tasks: Iterable[Task], check: Callable[[Task], None]) -> None:
    """Raise one `SetupError` that lists the tasks that `check` refuses."""
    refusals = []
    for task in tasks:
        try:
            check(task)
        except SandboxStartError as error:  # the engine is down, and so it is for all the tasks
            raise SetupError(f"Cannot run {task.id}. {error}") from None
        except SetupError as error:
            refusals.append(f"Cannot run {task.id}. {error}")
    if len(refusals) > LISTED:
        refusals[LISTED:] = [f"And {len(refusals) - LISTED} more."]
    if refusals:
        raise SetupError("\n".join(refusals))


async def plan_job(
    tasks: Collection[Task],
    solvers: Collection[Solver],
    options: JobOptions,
    *,
    epochs: int,
    group_by: Iterable[str] = (),
    sample: dict[str, int] | None = None,
) -> JobPlan:
    files, agents = FileDigests(), {}
    for solver in solvers:
        read = {path.name: await files.of(path) for path in solver.sources()}
        agents[solver.name] = solver.describe() | ({"files": read} if read else {})
    labels = {task.id: labels_of(task.metadata) for task in tasks}
    keys = tuple(dict.fromkeys(find_key(name, labels.values()) for name in group_by))
    plan = JobPlan(
        agents=agents,
        conditions={
            "sandbox": describe_sandbox(options.sandbox),
            "strict": options.strict,
            "timeout": options.timeout,
            **({"timeout_factor": options.timeout_factor} if options.timeout_factor != 1 else {}),
        },
        model_variables={text: value for each in solvers for text, value in each.model_variables().items()},
        epochs=epochs,
        warnings=await run_sync(lambda: tuple({each: None for task in tasks for each in task.warnings()})),
        reward_key=options.reward_key,
        group_by=keys,
        sample=sample,
        tasks={task.id: await task.digest(files) for task in tasks},
        labels=_only(keys, labels) if any(solver.is_redacted for solver in solvers) else labels,
    )
    for warning in plan.warnings:
        logger.warning("%s", warning)
    # The plan is compared with a stored one, so it has to pass through JSON too, where tuples become lists.
    return JobPlan.model_validate_json(plan.model_dump_json())


def _only(keys: Collection[str], labels: dict[str, Labels]) -> dict[str, Labels]:
    return {task: {key: each[key] for key in keys if key in each} for task, each in labels.items()}
