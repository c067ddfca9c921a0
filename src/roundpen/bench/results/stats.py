"""Scores and their intervals. The unit is the task, because trials of one task are not independent."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import NormalDist, fmean, pvariance, stdev

from pydantic import Field

from roundpen.bench.results.trial import Trial
from roundpen.core.record import Record
from roundpen.core.usage import Usage

Interval = tuple[float, float]

CONFIDENCE = 0.95
Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Summary(Record):
    """The score and other statistics of a set of trials, as `Job.summary` returns them.

    Attributes:
        trials: The number of trials that have ended.
        passed: How many have a reward of 1 or more.
        failed: How many have a lower reward.
        errors: How many have no grade.
        left_out: How many of the errors are left out of the score, since the agent had no part in them. The others
            count as giving up.
        unscored: How many have several rewards, of which the job has not chosen one as the score.
        missing: How many trials have yet to run. Unless it is 0, the score is partial.
        mean_reward: The score: each task's mean reward, averaged over the tasks. It is None if no trial has a grade,
            or if any is unscored.
        interval: The score's 95% interval. It is Wilson's with the task as the unit, so epochs narrow it only as
            far as they steady the tasks' means. Means outside 0 to 1 get Student's, which needs two tasks.
        mean_with_errors: The score with the errors that are left out counted as 0.
        rerun: How many trials were run again at the user's wish.
        mean_before_reruns: The score with the first result of each of those. It is None if there are none.
        rewards: The mean of each named reward, computed like the score. A trial that lacks one counts as 0 in it.
        causes: The number of failures and errors with each `Trial.cause`, the most frequent first.
        tasks: The number of tasks in the score.
        pass_at: For some values of k, the unbiased estimate of the chance of at least one pass in k tries, over
            the tasks with at least k epochs in the score.
        errors_by_phase: The number of errors in each `Trial.phase`.
        retried: How many trials got a grade only after a retry.
        endings: The number of graded trials with each `Trial.ending`.
        grading: The number of graded trials with each `Trial.grading`.
        usage: The agent's tokens and cost. They include earlier attempts, but not one that was lost with its process.
        grading_usage: The judges' tokens and cost.
        seconds: The sum of the trials' times.
    """

    trials: int
    passed: int
    failed: int
    errors: int
    mean_reward: float | None
    interval: Interval | None
    mean_with_errors: float | None
    tasks: int
    pass_at: dict[int, float]
    errors_by_phase: dict[str, int]
    retried: int
    endings: dict[str, int]
    grading: dict[str, int]
    usage: Usage
    seconds: float
    left_out: int = 0
    unscored: int = 0
    missing: int = 0
    rerun: int = 0
    mean_before_reruns: float | None = None
    rewards: dict[str, float] = Field(default_factory=dict)
    causes: dict[str, int] = Field(default_factory=dict)
    grading_usage: Usage = Field(default_factory=Usage)


def summarise(trials: Sequence[Trial], planned: int = 0) -> Summary:
    statuses = Counter(trial.status for trial in trials)
    graded = [trial for trial in trials if trial.status != "error"]
    by_task = list(scores_by_task(trials).values())
    firsts = [trial.replaced[0] if trial.replaced else trial for trial in trials]
    rerun = sum(bool(trial.replaced) for trial in trials)
    repeats = min(max(map(len, by_task), default=0), max((trial.epoch for trial in trials), default=0))
    return Summary(
        trials=len(trials),
        passed=statuses["passed"],
        failed=statuses["failed"],
        errors=statuses["error"],
        left_out=sum(trial.status == "error" and trial.score is None for trial in trials),
        unscored=statuses["unscored"],
        missing=max(planned - len(trials), 0),
        mean_reward=_mean_of_means(by_task),
        interval=mean_interval(by_task),
        mean_with_errors=None if statuses["unscored"] else _mean(trials, lambda trial: trial.score or 0.0),
        rerun=rerun,
        mean_before_reruns=_mean_of_means(scores_by_task(firsts).values()) if rerun else None,
        rewards=_mean_rewards(trials),
        causes=dict(Counter(trial.cause for trial in trials if trial.cause).most_common()),
        tasks=len(by_task),
        pass_at={k: pass_at(k, by_task) for k in range(1, repeats + 1) if k in (1, 2, 5, 10, 100, repeats)},
        errors_by_phase=Counter(trial.phase for trial in trials if trial.phase),
        retried=sum(bool(trial.retried) for trial in graded),
        endings=Counter(trial.ending for trial in graded if trial.ending),
        grading=Counter(trial.grading for trial in graded if trial.grading),
        usage=sum((trial.usage + trial.retried_usage for trial in trials), Usage()),
        grading_usage=sum((trial.grading_usage for trial in trials), Usage()),
        seconds=sum(trial.seconds for trial in trials),
    )


def scores_by_task(trials: Sequence[Trial]) -> dict[str, list[float]]:
    """Group by task what the trials count as.

    There is no score while nothing has a grade. Nor is there one while a trial is unscored, since the agent's work
    can decide which rewards the tests write.
    """
    statuses = {trial.status for trial in trials}
    if "unscored" in statuses or statuses == {"error"}:
        return {}
    return _by_task((trial.task, trial.score) for trial in trials if trial.score is not None)


def _mean_rewards(trials: Sequence[Trial]) -> dict[str, float]:
    tested = [
        each
        for each in trials
        if each.grading not in ("host", "judge") and (each.rewards or each.score is not None)
    ]
    names = dict.fromkeys(name for trial in trials for name in trial.rewards)
    return {name: _mean(tested, partial(_named_reward, name)) or 0.0 for name in names}


def _named_reward(name: str, trial: Trial) -> float:
    return trial.rewards.get(name, 0.0)


def _mean(trials: Iterable[Trial], value: Callable[[Trial], float]) -> float | None:
    return _mean_of_means(_by_task((trial.task, value(trial)) for trial in trials).values())


def _mean_of_means(by_task: Iterable[Sequence[float]]) -> float | None:
    means = [fmean(each) for each in by_task]
    return fmean(means) if means else None


def _by_task(values: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    grouped: dict[str, list[float]] = {}
    for task, value in values:
        grouped.setdefault(task, []).append(value)
    return grouped


def pass_at(k: int, by_task: Sequence[Sequence[float]]) -> float:
    """Estimate the chance that at least one of k tries passes, over the tasks with at least k tries."""
    counts = [(len(each), sum(reward < 1 for reward in each)) for each in by_task if len(each) >= k]
    return fmean(1 - math.comb(failures, k) / math.comb(tries, k) for tries, failures in counts)


def mean_interval(by_task: Sequence[Sequence[float]]) -> Interval | None:
    """Compute Wilson's interval for the mean of the tasks' mean rewards.

    Its sample size `n` is the number of pass-or-fail results whose mean would vary as much as this one does. With
    one such result for each task, that is the number of tasks. Repeated trials raise it only as far as they steady
    the tasks' means. Means outside 0 to 1 get Student's interval.
    """
    means = [fmean(each) for each in by_task]
    if not means or not all(0 <= mean <= 1 for mean in means):
        return _student(means)
    tasks, p = len(means), fmean(means)
    widest = p * (1 - p)
    # Add one task with the largest possible variance, or a few tasks that agree by chance would look certain.
    spread = (tasks * pvariance(means) + widest) / (tasks + 1)
    n = tasks * widest / spread if spread else tasks
    n = min(n, sum(map(len, by_task)))
    centre, margin = p + Z**2 / (2 * n), Z * math.sqrt(widest / n + Z**2 / (4 * n**2))
    low, high = ((centre + sign * margin) / (1 + Z**2 / n) for sign in (-1, 1))
    return (low if p > 0 else 0.0), (high if p < 1 else 1.0)


def difference_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Compute Bonett and Price's interval for the mean of second minus first. It adds one difference each way."""
    differences = [second - first for first, second in pairs]
    if not pairs or not all(0 <= reward <= 1 for pair in pairs for reward in pair):
        return _student(differences)
    padded = [*differences, -1.0, 1.0]
    centre, margin = fmean(padded), Z * math.sqrt(pvariance(padded) / len(padded))
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def _student(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    margin = _t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def _t_quantile(freedom: int, steps: int = 100_000) -> float:
    """Compute the two-sided quantile of Student's t distribution by numerical integration.

    With t = sqrt(freedom) * tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    width = math.pi / 2 / steps
    scale = 2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    angle = mass = 0.0
    while mass + (step := scale * math.cos(angle + width / 2) ** (freedom - 1) * width) < CONFIDENCE:
        angle, mass = angle + width, mass + step
    return math.sqrt(freedom) * math.tan(angle + width * (CONFIDENCE - mass) / step)
