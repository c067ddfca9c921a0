"""Scores and their intervals. The unit is the task, because trials of one task are not independent."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, pvariance, stdev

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
        errors: How many have no reward because the infrastructure failed.
        mean_reward: The score: each task's mean reward, averaged over the tasks that have a grade. Errors are
            left out. It is None if no trial has a grade.
        interval: The score's 95% interval. It is Wilson's with the task as the unit, so epochs narrow it only as
            far as they steady the tasks' means. Means outside 0 to 1 get Student's, which needs two tasks.
        mean_with_errors: The score with each error counted as 0. An agent can cause an error itself, for example
            by leaving code that hangs the tests.
        tasks: The number of tasks that have a grade.
        pass_at: For some values of k, the unbiased estimate of the chance of at least one pass in k tries, over
            the tasks with at least k graded epochs.
        errors_by_phase: The number of errors in each `Trial.phase`.
        retried: How many trials got a grade only after a retry.
        endings: The number of graded trials with each `Trial.ending`.
        grading: The number of graded trials with each `Trial.grading`.
        usage: Tokens and cost. They include attempts that were retried, but not one that was lost with its process.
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


def summarise(trials: Sequence[Trial]) -> Summary:
    statuses = Counter(trial.status for trial in trials)
    graded = [trial for trial in trials if trial.reward is not None]
    by_task = list(rewards_by_task(graded).values())
    means = [fmean(each) for each in by_task]
    with_errors = [fmean(each) for each in rewards_by_task(trials).values()]
    repeats = min(max(map(len, by_task), default=0), max((trial.epoch for trial in trials), default=0))
    return Summary(
        trials=len(trials),
        passed=statuses["passed"],
        failed=statuses["failed"],
        errors=statuses["error"],
        mean_reward=fmean(means) if means else None,
        interval=mean_interval(by_task),
        mean_with_errors=fmean(with_errors) if trials else None,
        tasks=len(by_task),
        pass_at={k: pass_at(k, by_task) for k in range(1, repeats + 1) if k in (1, 2, 5, 10, 100, repeats)},
        errors_by_phase=Counter(trial.phase for trial in trials if trial.phase),
        retried=sum(bool(trial.retried) for trial in graded),
        endings=Counter(trial.ending for trial in graded if trial.ending),
        grading=Counter(trial.grading for trial in graded if trial.grading),
        usage=sum((trial.usage + trial.retried_usage for trial in trials), Usage()),
        seconds=sum(trial.seconds for trial in trials),
    )


def rewards_by_task(trials: Iterable[Trial]) -> dict[str, list[float]]:
    """Group rewards by task. An error counts as 0, so pass only graded trials to leave errors out."""
    rewards: dict[str, list[float]] = {}
    for trial in trials:
        rewards.setdefault(trial.task, []).append(trial.reward or 0.0)
    return rewards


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
