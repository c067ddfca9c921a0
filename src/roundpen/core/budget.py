"""Limits on what a tree of agents may spend."""

from dataclasses import asdict, dataclass

from roundpen.core.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one session may spend, its sub-agents included. None is no limit.

    `tokens` counts input and output, `cost` is in US dollars, and `seconds` is the wall time spent in runs.
    """

    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None
    tool_calls: int | None = None

    def __post_init__(self) -> None:
        for name, limit in self.limits.items():
            if not isinstance(limit, int | float) or not limit > 0:
                raise SetupError(f"A budget's {name} must be a number above 0, or None. It is {limit!r}.")

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set."""
        return {name: limit for name, limit in asdict(self).items() if limit is not None}
