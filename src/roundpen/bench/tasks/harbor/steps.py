"""A task as a list of steps, and how their rewards are combined. A task without `steps` is one step with no name."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from roundpen.bench.tasks.harbor.config import (
    AgentPhase,
    Artifact,
    Healthcheck,
    StepConfig,
    TaskConfig,
    Verifier,
    read_task_file,
)

CANARY = re.compile(r"\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)(?:\n|\Z))+\s*", re.IGNORECASE)

Rewards = Mapping[str, float]
Phase = TypeVar("Phase", AgentPhase, Verifier)


@dataclass(frozen=True)
class Step:
    """One instruction and its tests, with the task's settings for whatever the step leaves out.

    `folder` is relative to the task's.
    """

    name: str | None
    folder: Path
    prompt: str
    agent: AgentPhase
    verifier: Verifier
    artifacts: tuple[Artifact, ...]
    healthcheck: Healthcheck | None = None
    min_reward: float | Rewards | None = None

    def layers(self, task: Path, name: str) -> list[Path]:
        """Return the task's folder of this name and then the step's, whose files replace the task's."""
        return [each for each in dict.fromkeys([task / name, task / self.folder / name]) if each.is_dir()]

    def has(self, task: Path, name: str, file: str) -> bool:
        return any((each / file).is_file() for each in self.layers(task, name))

    def may_go_on(self, rewards: Rewards) -> bool:
        if self.min_reward is None:
            return True
        wanted = self.min_reward if isinstance(self.min_reward, Mapping) else {"reward": self.min_reward}
        return all(rewards.get(key, -math.inf) >= least for key, least in wanted.items())


def read_steps(task: Path, config: TaskConfig) -> tuple[Step, ...]:
    def prompt(folder: Path) -> str:
        return CANARY.sub("", read_task_file(task / folder / "instruction.md"))

    def read(step: StepConfig) -> Step:
        folder = Path("steps", step.name)
        verifier = _overridden(config.verifier, step.verifier).model_copy(
            update={
                "env": config.verifier.env | step.verifier.env,
                "collect": config.verifier.collect + step.verifier.collect,
            }
        )
        if step.verifier.environment_mode == "shared":
            verifier = verifier.model_copy(update={"environment": None})
        agent, artifacts = _overridden(config.agent, step.agent), config.artifacts + step.artifacts
        return Step(
            step.name, folder, prompt(folder), agent, verifier, artifacts, step.healthcheck, step.min_reward
        )

    if config.steps:
        return tuple(map(read, config.steps))
    return (Step(None, Path(), prompt(Path()), config.agent, config.verifier, config.artifacts),)


def _overridden(task: Phase, step: Phase) -> Phase:
    given = step.model_fields_set | ({"allowed_hosts"} if step.network_mode else set())
    return task.model_copy(update={key: getattr(step, key) for key in given})


def combine(
    graded: Sequence[Rewards], count: int, strategy: str, control: Sequence[Rewards] = ()
) -> dict[str, float]:
    """Return the rewards of a task with `count` steps, of which the first ones were `graded`.

    Harbor leaves out a step that was not graded, so an agent would gain by ending the run before a hard one. Here
    it counts as 0, or as the lowest reward so far if that is negative. That includes the rewards of a `control`, in
    which an agent did nothing.
    """
    keys = dict.fromkeys(key for rewards in (*graded, *control) for key in rewards)
    lowest = {key: min(0.0, *(rewards.get(key, 0.0) for rewards in (*graded, *control))) for key in keys}
    steps = [*graded, *[lowest] * (count - len(graded))]
    if strategy == "final":
        return dict(steps[-1])
    return {key: fmean(rewards.get(key, 0.0) for rewards in steps) for key in keys}
