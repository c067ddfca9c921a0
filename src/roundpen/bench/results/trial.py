"""The stored result of one agent's try at one task."""

from typing import Literal

from pydantic import Field, FiniteFloat

from roundpen.core.messages import Text
from roundpen.core.record import Record
from roundpen.core.usage import Usage

Phase = Literal["build", "setup", "agent", "verify", "worker"]


class Trial(Record):
    """The result of one agent's try at one task, as trial.json stores it.

    Later versions may add statuses, endings, phases and kinds of grading. The agent's redaction holds for
    `answer` and `error`.

    Attributes:
        task: The task's id.
        agent: The agent's name.
        epoch: Which of the agent's tries at this task it is, from 1.
        status: "passed" for a reward of 1 or more, and "failed" for a lower one. "error" means that the
            infrastructure failed, so the trial has no reward and is not in the score.
        reward: The grade, usually from 0 to 1. For a Harbor task it is `reward` in reward.json, or the mean of
            that file's numbers if it has no such key, or else the number in reward.txt.
        rewards: All the rewards that a Harbor task's tests wrote, by name.
        grading: How the trial was graded. "host" is for questions. "separate" is in a container of its own.
            "strict" is in the agent's container, after its processes were ended. "shared" is beside the agent's
            processes, which could forge the reward.
        ending: How the agent stopped: "finished", "max_turns", "budget_exceeded", "timeout" or "error". It is
            graded on what it left in each case. "error" includes an answer with an output that is incomplete.
        answer: The agent's answer, cut to 4,000 characters. The whole answer was graded.
        expected: A question's expected answer. A redacted agent's trials have none.
        phase: Where the infrastructure failed: "build", "setup", "agent", "verify" or "worker".
        error: How the infrastructure failed, cut to 4,000 characters.
        retried: The phase and the error of each earlier attempt.
        warnings: Reasons to doubt this trial's grade.
        usage: The tokens and cost of the last attempt.
        retried_usage: The tokens and cost of the earlier attempts.
        seconds: How long the last attempt took, with its set-up and grading.
        agent_seconds: How much of that time the agent took.
        path: The trial's folder, relative to the job's. It is a run bundle.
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
