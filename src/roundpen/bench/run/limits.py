"""Decides when a job starts no more attempts: at its cost limit, with too many errors, or at a shared failure.

Attempts that are under way are left to end. Cancelling them would drop the slow trials, and so bias the score.
"""

import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from roundpen.bench.base import Solver
from roundpen.bench.results.trial import Trial
from roundpen.core.usage import Usage
from roundpen.report.pages import counted, format_cost

#: How many of an agent's trials in a row have to end in the same error before the others are not tried.
ALIKE_IN_SETUP, ALIKE_OTHERWISE = 3, 10

logger = logging.getLogger("roundpen")


@dataclass
class JobLimits:
    """Keeps count of a job's cost and errors. `stops` has the reason for each stopped agent, or under None for all."""

    planned: int
    max_cost: float | None = None
    max_error_rate: float | None = None
    stops: dict[str | None, str] = field(default_factory=dict)
    _spent: float = 0.0
    _errors: int = 0
    _graded: set[str] = field(default_factory=set)
    _streaks: dict[str, tuple[str | None, int]] = field(default_factory=dict)

    def allow(self, agent: str) -> bool:
        return None not in self.stops and agent not in self.stops

    def warn_of_uncounted(self, solvers: Iterable[Solver]) -> None:
        if self.max_cost and (names := [solver.name for solver in solvers if not solver.counts_its_cost]):
            logger.warning(
                "The cost of %s is unknown, so the limit cannot count it. Use --gateway.", ", ".join(names)
            )

    def carry(self, stored: Collection[Trial]) -> None:
        """Count what earlier commands spent on the job, and note the agents that have a grade."""
        self._graded |= {trial.agent for trial in stored if trial.status != "error"}
        usages = [
            usage for trial in stored for usage in (trial.usage, trial.retried_usage, trial.grading_usage)
        ]
        if self.max_cost and any(map(_is_unpriced, usages)):
            logger.warning("Some stored trials have an unknown cost, which the cost limit cannot count.")
        self._spend(sum(usage.cost or 0 for usage in usages))

    def count_attempt(self, agent: str, usage: Usage) -> None:
        if self.max_cost and _is_unpriced(usage) and None not in self.stops:
            logger.warning("A trial of %s used a model whose price is unknown.", agent)
            self.stops[None] = (
                "The job stopped, since its cost is unknown. Give the model's prices, or no cost limit."
            )
        self._spend(usage.cost or 0)

    def count_trial(self, trial: Trial, earlier: Trial | None) -> None:
        """Count a trial whose last attempt has ended. `earlier` is what an earlier command had stored for it."""
        self._errors += trial.status == "error"
        if self.max_error_rate is not None and self._errors > self.max_error_rate * self.planned:
            self.stops.setdefault(
                None,
                f"The job stopped, since {self._errors} of its {counted(self.planned, 'trial')} ended in an error, "
                f"which is over the limit of {self.max_error_rate * 100:g}%.",
            )
        if trial.status != "error":
            self._graded.add(trial.agent)
        # An answer can make the grading fail, so that is taken for a shared failure only while nothing has a grade.
        kind = None if trial.is_settled and trial.agent in self._graded else _kind_of_error(trial)
        if kind and earlier and kind == _kind_of_error(earlier):
            return  # otherwise a few tasks that always fail would stop each command before it reached the others
        last, count = self._streaks.get(trial.agent, (None, 0))
        self._streaks[trial.agent] = kind, (count := count + 1 if kind == last else 1)
        if kind and count >= (ALIKE_IN_SETUP if trial.cause == "setup" else ALIKE_OTHERWISE):
            self.stops.setdefault(
                trial.agent,
                f"The trials of {trial.agent} stopped, since {count} in a row met the same error. {trial.headline}",
            )

    def _spend(self, cost: float) -> None:
        self._spent = round(self._spent + cost, 12)
        if self.max_cost and self._spent >= self.max_cost:
            self.stops.setdefault(None, f"The job stopped at its cost limit of {format_cost(self.max_cost)}.")


def _is_unpriced(usage: Usage) -> bool:
    return usage.calls > 0 and usage.cost is None


def _kind_of_error(trial: Trial) -> str | None:
    """Return what alike errors have in common: their text without its ids and figures."""
    if trial.status != "error":
        return None
    return " ".join(word for word in trial.headline.split() if not re.search(r"\d", word)) or trial.phase
