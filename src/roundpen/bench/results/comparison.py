"""Two agents on the same tasks."""

from statistics import fmean

from roundpen.bench.results.job import Job, load_job
from roundpen.bench.results.stats import Interval, difference_interval, rewards_by_task
from roundpen.core.errors import SetupError
from roundpen.core.record import Record
from roundpen.core.validation import StrPath


class Comparison(Record):
    """Over the `tasks` that both had graded. `difference` is the second mean less the first.

    `better` and `worse` have the two rewards of each task that moved, and `left_out` says why a task is no pair.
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


def compare(
    first: Job | StrPath,
    second: Job | StrPath,
    *,
    first_agent: str | None = None,
    second_agent: str | None = None,
) -> Comparison:
    """A job with several agents needs one named. A job of two, given twice, compares those."""
    one, other = (job if isinstance(job, Job) else load_job(job) for job in (first, second))
    if one.path == other.path and len(one.agents) == 2 and not (first_agent or second_agent):
        first_agent, second_agent = one.agents
    first_agent, second_agent = _agent(one, first_agent, "first"), _agent(other, second_agent, "second")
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
    )


def _agent(job: Job, name: str | None, which: str) -> str:
    if name in job.agents or (name is None and len(job.agents) == 1):
        return name or job.agents[0]
    raise SetupError(f"{job.path} has the agents {', '.join(job.agents)}. Name one with --{which}-agent.")


def _means(job: Job, agent: str) -> dict[str, float]:
    graded = (trial for trial in job.trials if trial.agent == agent and trial.reward is not None)
    return {task: fmean(rewards) for task, rewards in rewards_by_task(graded).items()}
