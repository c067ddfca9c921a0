"""Compares two agents on the same tasks."""

from collections.abc import Iterator
from statistics import fmean

from roundpen.bench.results.job import Job, load_job
from roundpen.bench.results.stats import Interval, difference_interval, scores_by_task
from roundpen.core.errors import SetupError
from roundpen.core.record import Record
from roundpen.core.validation import StrPath
from roundpen.report.pages import counted


class Comparison(Record):
    """How two agents did on the same tasks, as `compare` returns it.

    Attributes:
        first: The first agent's name.
        second: The second agent's name.
        tasks: The number of paired tasks: those that are the same in both jobs and have a grade in both.
        first_mean: The first agent's score on the paired tasks.
        second_mean: The second agent's score on them.
        difference: The second score minus the first.
        interval: The difference's 95% interval, which is Bonett and Price's for paired proportions. Means outside
            0 to 1 get Student's, which needs two tasks. If it includes 0, the tasks do not tell the agents apart.
        better: The first and the second mean reward of each task on which the second agent did better.
        worse: The same for each task on which it did worse.
        left_out: The reason for each task that is not paired.
        warnings: Reasons to doubt the comparison, such as trials that were run again.
    """

    first: str
    second: str
    tasks: int
    first_mean: float
    second_mean: float
    difference: float
    interval: Interval | None
    better: dict[str, tuple[float, float]]
    worse: dict[str, tuple[float, float]]
    left_out: dict[str, str]
    warnings: tuple[str, ...] = ()


def compare(
    first: Job | StrPath,
    second: Job | StrPath,
    *,
    first_agent: str | None = None,
    second_agent: str | None = None,
) -> Comparison:
    """Compare two agents task by task, on the tasks that both had graded and that did not change in between.

    To compare the two agents of one job, give that job twice.

    Args:
        first: The first job, or its folder.
        second: The second job, or its folder.
        first_agent: The agent's name, if the first job has several.
        second_agent: The agent's name, if the second job has several.

    Returns:
        Both scores, their difference with its interval, and the tasks that got better or worse.

    Raises:
        SetupError: A folder is not a job, an agent has to be named, or the jobs have no graded task in common.

    Example:
        ```python
        from roundpen.bench import compare

        comparison = compare("jobs/before", "jobs/after")
        print(comparison.difference, comparison.interval, list(comparison.worse))
        ```
    """
    one, other = (job if isinstance(job, Job) else load_job(job) for job in (first, second))
    if one.path == other.path and len(one.agents) == 2 and not (first_agent or second_agent):
        first_agent, second_agent = one.agents
    first_agent, second_agent = _agent(one, first_agent, "first"), _agent(other, second_agent, "second")
    if None not in (keys := (one.plan.reward_key, other.plan.reward_key)) and keys[0] != keys[1]:
        raise SetupError(f"The jobs are scored by different rewards: {keys[0]!r} and {keys[1]!r}.")
    before, after = _means(one, first_agent), _means(other, second_agent)
    pairs, left_out = {}, {}
    for task in one.plan.tasks | other.plan.tasks:
        if task not in one.plan.tasks or task not in other.plan.tasks:
            left_out[task] = "in one job only"
        elif one.plan.tasks[task] != other.plan.tasks[task]:
            left_out[task] = "changed between the jobs"
        elif task not in before or task not in after:
            left_out[task] = "not graded in both"
        else:
            pairs[task] = before[task], after[task]
    if not pairs:
        task, reason = next(iter(left_out.items()))
        raise SetupError(f"The two jobs have no graded task in common. {task}, for one, is {reason}.")
    first_mean, second_mean = map(fmean, zip(*pairs.values(), strict=True))
    return Comparison(
        first=first_agent,
        second=second_agent,
        tasks=len(pairs),
        first_mean=first_mean,
        second_mean=second_mean,
        difference=second_mean - first_mean,
        interval=difference_interval(list(pairs.values())),
        better={task: pair for task, pair in pairs.items() if pair[1] > pair[0]},
        worse={task: pair for task, pair in pairs.items() if pair[1] < pair[0]},
        left_out=left_out,
        warnings=(*_doubts(one, first_agent), *_doubts(other, second_agent)),
    )


def _agent(job: Job, name: str | None, which: str) -> str:
    if name in job.agents or (name is None and len(job.agents) == 1):
        return name or job.agents[0]
    raise SetupError(f"{job.path} has the agents {', '.join(job.agents)}. Name one with --{which}-agent.")


def _means(job: Job, agent: str) -> dict[str, float]:
    if job.summary(agent).unscored:
        raise SetupError(f"{job.path} has several rewards and no score. Run it again with --reward-key.")
    trials = [trial for trial in job.trials if trial.agent == agent]
    return {task: fmean(scores) for task, scores in scores_by_task(trials).items()}


def _doubts(job: Job, agent: str) -> Iterator[str]:
    summary = job.summary(agent)
    if summary.missing:
        yield f"{agent} in {job.path.name} has yet to run {counted(summary.missing, 'trial')}."
    if summary.rerun:
        yield f"{agent} in {job.path.name} got another try at {counted(summary.rerun, 'trial')}, by a rerun."
