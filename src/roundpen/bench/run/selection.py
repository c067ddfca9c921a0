"""Chooses what to run: a seeded sample of tasks, and the stored trials that are to be run again."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from roundpen.bench.base import Task
from roundpen.bench.digests import digest_of
from roundpen.bench.results.labels import labels_of
from roundpen.bench.results.trial import Trial, TrialKey
from roundpen.core.errors import SetupError


def sample_tasks(tasks: Sequence[Task], size: int | None, seed: int) -> list[Task]:
    """Draw `size` tasks, and return them in their own order.

    The draw depends only on the seed and the ids. It is the same on every machine, and a larger sample holds a
    smaller one, so a job can grow.
    """
    drawn = {task.id for task in sorted(tasks, key=lambda task: digest_of([seed, task.id]))[:size]}
    return [task for task in tasks if task.id in drawn]


def named_trials(
    trials: Iterable[Trial], tasks: Mapping[str, Task], patterns: Sequence[str]
) -> set[TrialKey]:
    """Find the trials that match. Patterns for one key are alternatives, and every key has to match."""
    if not patterns:
        return set()
    facts = {trial.key: _facts(trial, tasks[trial.task]) for trial in trials}
    by_key: dict[str, set[TrialKey]] = {}
    for each in patterns:
        key, _, pattern = each.casefold().partition("=") if "=" in each else ("id", "", each.casefold())
        key, pattern = key.strip(), pattern.strip()
        found = {
            trial
            for trial, values in facts.items()
            if any(value == pattern or fnmatchcase(value, pattern) for value in values.get(key, ()))
        }
        if not found:
            raise SetupError(f"No stored trial matches {each!r}, so it cannot be run again.")
        by_key.setdefault(key, set()).update(found)
    if not (named := set.intersection(*by_key.values())):
        raise SetupError(f"No stored trial matches all of {', '.join(map(repr, patterns))}.")
    return named


def _facts(trial: Trial, task: Task) -> dict[str, list[str]]:
    ids = [trial.task, trial.task.rpartition("/")[2]]
    own = {name: [str(getattr(trial, name))] for name in ("agent", "epoch", "status", "cause")}
    facts = {**labels_of(task.metadata), **own, "id": ids, "task": ids}
    return {key.casefold(): [value.casefold() for value in values] for key, values in facts.items()}
