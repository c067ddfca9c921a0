"""Limits on what a tree of agents may spend."""

from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import Field

from roundpen.core.validation import Number, check_fields

Limit = Annotated[Number, Field(gt=0), "a number above 0"]


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What one session may spend, its sub-agents included. None is no limit.

    The model is warned at 80% of a limit. At the limit, the run ends with the status "budget_exceeded".

    Args:
        tokens: Input and output tokens together.
        cost: US dollars.
        seconds: Wall time spent in runs.
        tool_calls: Calls of any tool but the one that finishes.

    Raises:
        SetupError: A limit is not a number above 0.
    """

    tokens: Limit | None = None
    cost: Limit | None = None
    seconds: Limit | None = None
    tool_calls: Limit | None = None

    def __post_init__(self) -> None:
        check_fields(self, Budget)

    @property
    def limits(self) -> dict[str, float]:
        """The limits that are set."""
        return {name: limit for name, limit in asdict(self).items() if limit is not None}
