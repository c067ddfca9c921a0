"""Counting what a tree of agents spends, against the budgets that it answers to."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from roundpen.core.budget import Budget
from roundpen.core.usage import Usage

WARN_AT = 0.8
UNITS = {"tokens": "tokens", "cost": "dollars of cost", "seconds": "seconds", "tool_calls": "tool calls"}


class UsageTracker:
    """One account. What is entered here is entered in each account above it too, and all their budgets hold."""

    def __init__(self, budget: Budget | None = None, parent: "UsageTracker | None" = None) -> None:
        self.budget = budget
        self.usage = Usage()
        self.by_agent: dict[str, Usage] = {}
        self._chain: list[UsageTracker] = [self, *(parent._chain if parent else ())]
        self._limits = budget.limits if budget else {}
        self._totals = dict.fromkeys(UNITS, 0.0)
        self._running_since: float | None = None
        self._refused_a_call = False

    @property
    def nearest_budget(self) -> Budget | None:
        return next((account.budget for account in self._chain if account.budget), None)

    def record(self, agent: str, usage: Usage) -> None:
        for account in self._chain:
            account._enter(agent, usage)

    def carry(self, by_agent: Mapping[str, Usage], tool_calls: int, seconds: float) -> None:
        """Enter what was spent before a resume, in this account alone: those above it carry their own."""
        for agent, usage in by_agent.items():
            self._enter(agent, usage)
        self._totals["tool_calls"] += tool_calls
        self._totals["seconds"] += seconds

    def take_tool_call(self) -> bool:
        """Count a call, if every budget has room for it."""
        for account in self._chain:
            if account._totals["tool_calls"] >= account._limits.get("tool_calls", math.inf):
                account._refused_a_call = True
                return False
        for account in self._chain:
            account._totals["tool_calls"] += 1
        return True

    @contextmanager
    def clock_running(self) -> Iterator[float]:
        """Count the block's time. Yields the seconds that this account has left."""
        self._running_since = time.monotonic()
        try:
            yield self._limits.get("seconds", math.inf) - self._totals["seconds"]
        finally:
            self._totals["seconds"], self._running_since = self._spent("seconds"), None

    def exceeded(self) -> str | None:
        """Which budget has run out, in words. The last tool call leaves the model free to finish."""
        for account, name, spent, limit in self._standing():
            if spent >= limit and (name != "tool_calls" or account._refused_a_call):
                return f"The budget of {_amount(limit)} {UNITS[name]} is used up."
        return None

    def nearly_spent(self) -> str | None:
        for _, name, spent, limit in self._standing():
            if spent >= WARN_AT * limit:
                return f"{_amount(spent)} of {_amount(limit)} {UNITS[name]}"
        return None

    def unmetered_limit(self, usage: Usage) -> str | None:
        """Which limit cannot be enforced on a call that reported `usage`, and why."""
        limited = {name for _, name, _, _ in self._standing()}
        if "cost" in limited and usage.cost is None:
            return "cost limit cannot be enforced: its price or its usage is unknown. Give the client prices"
        if "tokens" in limited and not usage.total_tokens:
            return "token limit cannot be enforced: it reports no usage. Limit seconds or tool calls"
        return None

    def _enter(self, agent: str, usage: Usage) -> None:
        self.usage += usage
        self.by_agent[agent] = self.by_agent.get(agent, Usage()) + usage
        self._totals["tokens"] += usage.total_tokens
        self._totals["cost"] += usage.cost or 0

    def _standing(self) -> Iterator[tuple["UsageTracker", str, float, float]]:
        for account in self._chain:
            for name, limit in account._limits.items():
                yield account, name, account._spent(name), limit

    def _spent(self, name: str) -> float:
        if name == "seconds" and self._running_since is not None:
            return self._totals[name] + time.monotonic() - self._running_since
        return self._totals[name]


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
