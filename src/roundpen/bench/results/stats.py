"""Scores and how far to trust them. The task is the unit: its repeats are not independent of each other."""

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
    """Of some trials.

    `mean_reward` averages the `tasks` that have a graded trial, and `interval` is its 95% interval. Errors
    are in neither; `mean_with_errors` counts each as 0. `retried` counts the graded trials that took more
    than one attempt, and `usage` includes all attempts.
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
    """An error counts as 0, so leave it out if it should not."""
    rewards: dict[str, list[float]] = {}
    for trial in trials:
        rewards.setdefault(trial.task, []).append(trial.reward or 0.0)
    return rewards


def pass_at(k: int, by_task: Sequence[Sequence[float]]) -> float:
    """The chance that at least one of k tries passes, without bias, over the tasks that had as many."""
    counts = [(len(each), sum(reward < 1 for reward in each)) for each in by_task if len(each) >= k]
    return fmean(1 - math.comb(failures, k) / math.comb(tries, k) for tries, failures in counts)


def mean_interval(by_task: Sequence[Sequence[float]]) -> Interval | None:
    """Wilson's interval, for as many coin flips as would vary like the tasks' means do.

    With one pass or fail for each task, that is the number of tasks. Repeats raise it only as far as they
    steady those means. Rewards outside 0 to 1 get Student's interval.
    """
    means = [fmean(each) for each in by_task]
    if not means or not all(0 <= mean <= 1 for mean in means):
        return _student(means)
    tasks, p = len(means), fmean(means)
    widest = p * (1 - p)
    # One imagined task of the widest spread keeps a few that happen to agree from promising too much.
    spread = (tasks * pvariance(means) + widest) / (tasks + 1)
    n = tasks * widest / spread if spread else tasks
    n = min(n, sum(map(len, by_task)))
    centre, margin = p + Z**2 / (2 * n), Z * math.sqrt(widest / n + Z**2 / (4 * n**2))
    low, high = ((centre + sign * margin) / (1 + Z**2 / n) for sign in (-1, 1))
    return (low if p > 0 else 0.0), (high if p < 1 else 1.0)


def difference_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """For the mean of second less first. As Bonett and Price do, it imagines one more flip each way."""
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
    """With t = sqrt(freedom) * tan(angle), the angle's density goes as cos(angle) ** (freedom - 1)."""
    width = math.pi / 2 / steps
    scale = 2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    angle = mass = 0.0
    while mass + (step := scale * math.cos(angle + width / 2) ** (freedom - 1) * width) < CONFIDENCE:
        angle, mass = angle + width, mass + step
    return math.sqrt(freedom) * math.tan(angle + width * (CONFIDENCE - mass) / step)
