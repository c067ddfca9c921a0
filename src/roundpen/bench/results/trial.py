"""The stored result of one agent's try at one task."""

from typing import Literal

from pydantic import Field, FiniteFloat

from roundpen.core.messages import Text
from roundpen.core.record import Record
from roundpen.core.usage import Usage

Phase = Literal["build", "setup", "agent", "verify", "worker"]


class Trial(Record):
    """Statuses, phases and kinds of grading are sets that may grow.

    - `status`: "passed" (a reward of 1 or more), "failed", or "error", which has no reward.
    - `ending`: how the agent stopped: "finished", "max_turns", "budget_exceeded", "timeout" or "error".
    - `grading`: "host", "separate", "strict" or "shared".
    - `expected`: a question's own answer, beside the agent's `answer`.
    - `phase`: where the infrastructure failed, and `error` how. `retried` are the failures before that.
    - `usage`: of the attempt that counts. `retried_usage` is what the earlier ones spent.
    - `path`: the trial's run bundle, from the job's folder.
    """

    task: Text
    agent: Text
    epoch: int
    status: Literal["passed", "failed", "error"]
    reward: FiniteFloat | None = None
    rewards: dict[Text, FiniteFloat] = Field(default_factory=dict)
    grading: str | None = None
    ending: str | None = None
    answer: Text | None = None
    expected: Text | None = None
    phase: str | None = None
    error: Text | None = None
    retried: tuple[Text, ...] = ()
    warnings: tuple[Text, ...] = ()
    usage: Usage = Field(default_factory=Usage)
    retried_usage: Usage = Field(default_factory=Usage)
    seconds: float = 0
    agent_seconds: float = 0
    path: str = ""
