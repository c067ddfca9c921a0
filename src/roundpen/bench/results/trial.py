"""The stored result of one agent's try at one task."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, FiniteFloat

from roundpen.core.messages import Text
from roundpen.core.record import Record
from roundpen.core.usage import Usage

Phase = Literal["build", "setup", "agent", "verify", "worker"]
#: The `grading` of a trial whose agent left nothing that could be graded.
FORFEIT = "forfeit"
STEPS = "steps"
#: The causes of errors that the agent had no part in.
BLAMELESS = ("setup", "infrastructure")
#: The cause for stored work that does not fit the task that `rescore` was given, so that it has to be done again.
NOT_RESCORED = "not_rescored"

#: A trial's task, agent and epoch.
TrialKey = tuple[str, str, int]


class Trial(Record):
    """The result of one agent's try at one task, as trial.json stores it.

    Later versions may add statuses, endings, causes, phases and kinds of grading. The agent's redaction holds for
    `answer`, `reason` and `error`.

    Attributes:
        task: The task's id.
        agent: The agent's name.
        epoch: Which of the agent's tries at this task it is, from 1.
        status: "passed" for a reward of 1 or more, and "failed" for a lower one. "error" means that the trial has
            no grade. "unscored" means that it has several `rewards`, and the job has not chosen one as the score.
        reward: The grade, usually from 0 to 1. Of several `rewards` it is the one that the job's `reward_key`
            names, or else the one named "reward".
        rewards: All the rewards that a Harbor task's tests wrote, by name.
        counts_as: What an error counts as in the score, if the agent may have caused it: the reward for giving up,
            and at most 0. It is None for an error that the agent had no part in, which is left out.
        cause: Why it did not pass. The answer may be at fault: "wrong_value", "wrong_form", "no_answer",
            "failed_tests", or "wrong_answer" if the scorer does not say how. The agent may have stopped early:
            "max_turns", "budget_exceeded", "timeout", "refusal", "context_overflow", "stuck", "bad_reply",
            "rejected_request" or "agent_error". It may have left nothing to grade: "broke_sandbox" or
            "broke_grading". An error that the agent may have caused has "grading_error" or "killed_worker". Any
            other has "infrastructure", or "setup" if no retry can cure it. "not_rescored" is for a trial that
            `rescore` could not grade.
        reason: More about the grade in words, such as a judge's reasons or why the agent stopped.
        grading: How the trial was graded. "host" is for questions, and "judge" for those that a model graded.
            "separate" is in a sandbox of its own. "strict" is in the agent's container, after its processes were
            ended. "shared" is beside the agent's processes, which could forge the reward. "forfeit" is for an agent
            that left nothing to grade.
        ending: How the agent stopped: "finished", "max_turns", "budget_exceeded", "timeout" or "error". It is
            graded on what it left in each case. "error" includes an answer with an output that is incomplete.
        answer: The agent's answer, cut to 4,000 characters. The whole answer was graded.
        expected: A question's expected answer. A redacted agent's trials have none.
        phase: Where an error happened: "build", "setup", "agent", "verify" or "worker".
        error: What the error was, cut to 4,000 characters.
        retried: The phase and the error of each attempt that was retried.
        replaced: The results that `rerun` has replaced, oldest first.
        attempts: The folders of all earlier attempts, retried or replaced, relative to the job's.
        warnings: Reasons to doubt this trial's grade.
        usage: The tokens and cost of the last attempt.
        grading_usage: The tokens and cost of a judge, in all attempts.
        retried_usage: The tokens and cost of the earlier attempts.
        seconds: How long the last attempt took, with its set-up and grading.
        agent_seconds: How much of that time the agent took.
        path: The trial's folder, relative to the job's. It is a run bundle, unless the trial has `steps`.
        steps: The folders of the steps' run bundles, relative to the trial's, for a task with several steps.
    """

    task: Text
    agent: Text
    epoch: int
    status: Literal["passed", "failed", "error", "unscored"]
    reward: FiniteFloat | None = None
    rewards: dict[Text, FiniteFloat] = Field(default_factory=dict)
    counts_as: FiniteFloat | None = None
    cause: str | None = None
    reason: Text | None = None
    grading: str | None = None
    ending: str | None = None
    answer: Text | None = None
    expected: Text | None = None
    phase: str | None = None
    error: Text | None = None
    retried: tuple[Text, ...] = ()
    replaced: tuple["Trial", ...] = ()
    attempts: tuple[str, ...] = ()
    warnings: tuple[Text, ...] = ()
    usage: Usage = Field(default_factory=Usage)
    grading_usage: Usage = Field(default_factory=Usage)
    retried_usage: Usage = Field(default_factory=Usage)
    seconds: float = 0
    agent_seconds: float = 0
    path: str = ""
    steps: tuple[str, ...] = ()

    @property
    def key(self) -> TrialKey:
        """The task, the agent and the epoch, which together name the trial in its job."""
        return self.task, self.agent, self.epoch

    @property
    def score(self) -> float | None:
        """What the trial counts as in the agent's score, or None if it is left out."""
        return self.counts_as if self.reward is None else self.reward

    @property
    def total_usage(self) -> Usage:
        """All that the trial has cost, with its earlier attempts and its judge."""
        return self.usage + self.retried_usage + self.grading_usage

    @property
    def is_settled(self) -> bool:
        """Whether the agent has had its try, so that going on with the job does not run it again."""
        return self.cause not in (*BLAMELESS, NOT_RESCORED)

    @property
    def headline(self) -> str:
        """The first line of the error, or else of the reason, cut to 600 characters."""
        return (self.error or self.reason or "").strip().partition("\n")[0][:600]


def scored(trial: Trial, reward_key: str | None) -> Trial:
    """Work out a stored trial's reward, status and cause.

    This is done on reading, so that another `reward_key` needs no new run. It also corrects the trials of older
    releases, which averaged their rewards, named no cause, and left every error out of the score.
    """
    cause: str | None
    replaced = tuple(scored(each, reward_key) for each in trial.replaced)
    if trial.status == "error":
        cause = trial.cause or ("grading_error" if trial.phase == "verify" else "infrastructure")
        counts_as = trial.counts_as if trial.cause or cause in BLAMELESS else 0.0
        if (
            counts_as is None and replaced
        ):  # or a rerun that ends in an error would take a failure out of the score
            counts_as = replaced[-1].score
        return trial.model_copy(update={"cause": cause, "counts_as": counts_as, "replaced": replaced})
    reward = choose_reward(trial.rewards, reward_key) if trial.rewards else trial.reward
    if trial.grading == FORFEIT:
        reward = reward or 0.0
    status = status_of(reward)
    cause = (trial.cause or _plain_cause(trial)) if status == "failed" else None
    return trial.model_copy(update={"reward": reward, "status": status, "cause": cause, "replaced": replaced})


def _plain_cause(trial: Trial) -> str:
    if trial.ending not in ("finished", None):
        return "agent_error" if trial.ending == "error" else str(trial.ending)
    return "failed_tests" if trial.rewards else "wrong_answer" if trial.answer else "no_answer"


def choose_reward(rewards: Mapping[str, float], key: str | None) -> float | None:
    """Return the reward that is the score: `key`, or else "reward", or else the only one. They are never blended."""
    if key is not None:
        return rewards.get(key, 0.0)
    return next(iter(rewards.values())) if len(rewards) == 1 else rewards.get("reward")


def status_of(reward: float | None) -> str:
    return "unscored" if reward is None else "passed" if reward >= 1 else "failed"
