"""Reads and writes a job's folder.

job.json                      The plan: the job's agents, tasks and epochs.
trials/AGENT/TASK/EPOCH/      A run bundle with a trial.json. The folder appears whole or not at all.
attempts/AGENT/TASK/EPOCH/N/  The same for each earlier attempt, which was retried or replaced.
"""

import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, product
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveInt

from roundpen.bench.digests import digest_of
from roundpen.bench.results.labels import Labels, find_key, group_tasks
from roundpen.bench.results.stats import Summary, summarise
from roundpen.bench.results.trial import FORFEIT, Trial, TrialKey, scored
from roundpen.core.errors import SetupError
from roundpen.core.events import RunFinished
from roundpen.core.host import try_lock
from roundpen.core.record import Record
from roundpen.runs.bundle import MANIFEST, RunBundle
from roundpen.runs.keys import mask_keys
from roundpen.runs.writer import replace_file
from roundpen.sandbox.files.ignore import IGNORE_FILE

FORMAT_VERSION = 1
PLAN, TRIAL, PARTIAL, LOCK = "job.json", "trial.json", ".partial", ".lock"
#: The journal of a command can have its answer cut to 200,000 characters, with this mark in the middle.
CUT_ANSWER = re.compile(r".{100000}\n\[\.{3} [\d,]+ characters left out \.{3}\]\n.{100000}", re.DOTALL)


class JobPlan(Record):
    """The contents of job.json: everything that could change a score.

    `tasks` has each task's digest, `agents` each solver's description, and `conditions` the job's options.
    `sample` has the `seed` of a sample and the number of tasks that it is `of`, and `labels` each task's short
    metadata. `stopped` says why the last command left trials unstarted.
    """

    format_version: int = FORMAT_VERSION
    agents: dict[str, dict[str, Any]] = Field(min_length=1)
    conditions: dict[str, Any]
    model_variables: dict[str, str] = Field(default_factory=dict)
    epochs: PositiveInt
    warnings: tuple[str, ...] = ()
    stopped: tuple[str, ...] = ()
    reward_key: str | None = None
    group_by: tuple[str, ...] = ()
    sample: dict[str, int] | None = None
    tasks: dict[str, str] = Field(min_length=1)
    labels: dict[str, Labels] = Field(default_factory=dict)

    def trials(self) -> Iterator[TrialKey]:
        """Yield each trial's task, agent and epoch. Agents take turns, so a stopped job is fair to them all."""
        for epoch, task, agent in product(range(1, self.epochs + 1), self.tasks, self.agents):
            yield task, agent, epoch

    def conflict_with(self, new: Self) -> str | None:
        """Say why the job cannot go on with the plan `new`, if so. It may only gain tasks, agents and epochs."""
        for name, settings in self.agents.items():
            if name not in new.agents:
                return f"it has the agent {name}, and this has {', '.join(new.agents)}"
            if change := _first_change(settings, new.agents[name]):
                return f"the agent {name} has changed: {change}"
        for text, model in self.model_variables.items():
            if change := _first_change(model, new.model_variables.get(text), text):
                return f"a model has changed: {change}"
        for name, digest in self.tasks.items():
            if new.tasks.get(name) != digest:
                return f"the task {name} has changed" if name in new.tasks else f"its task {name} is left out"
        if new.epochs < self.epochs:
            return f"it has {self.epochs} epochs, and this has {new.epochs}"
        return _first_change(self.conditions, new.conditions)


@dataclass(frozen=True)
class JobResults:
    """The trials in a job's folder and their statistics. The views read this, and `Job` adds `write_report`."""

    path: Path
    plan: JobPlan

    @cached_property
    def trials(self) -> list[Trial]:
        """The trials that have ended, by epoch, then task, then agent. They are read once, on first use."""
        stored = (read_trial(self.path, *key) for key in self.plan.trials())
        return [scored(trial, self.plan.reward_key) for trial in stored if trial]

    @property
    def agents(self) -> list[str]:
        """The names of the job's agents, in the order in which they were given."""
        return list(self.plan.agents)

    @property
    def missing(self) -> int:
        """The number of trials that have yet to run, including any whose files are damaged."""
        return len(self.plan.tasks) * len(self.plan.agents) * self.plan.epochs - len(self.trials)

    @property
    def stopped(self) -> list[str]:
        """Why the last run of the job left trials unstarted: a limit, or an error that all would meet."""
        return list(self.plan.stopped)

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt the score, such as a task that shows its solution or a fallback model that replied."""
        found = (f"{trial.task}: {warning}" for trial in self.trials for warning in trial.warnings)
        return list(dict.fromkeys([*self.plan.warnings, *found]))

    def summary(self, agent: str | None = None) -> Summary:
        """Compute the score and the other statistics of one agent, or of the whole job.

        Args:
            agent: The agent's name. The default is to pool the trials of all agents.

        Returns:
            The statistics of the trials that have ended.

        Raises:
            SetupError: The job has no agent of that name.
        """
        if agent not in self._summaries:
            self._summaries[agent] = self._summarise(self._trials_of(agent), len(self.plan.tasks), agent)
        return self._summaries[agent]

    def summary_by(self, key: str, agent: str | None = None) -> dict[str, Summary]:
        """Compute the statistics for each value of a key of the tasks' metadata.

        A task with a list of values is in the group of each, and one with no value in the group "(none)".

        Args:
            key: The key, such as "level".
            agent: The agent's name. The default is to pool the trials of all agents.

        Returns:
            The statistics by value.

        Raises:
            SetupError: The job has no such key or no such agent.
        """
        by_task = defaultdict(list)
        for trial in self._trials_of(agent):
            by_task[trial.task].append(trial)
        groups = group_tasks(self.plan.labels, find_key(key, self.plan.labels.values()))
        return {
            value: self._summarise([trial for task in tasks for trial in by_task[task]], len(tasks), agent)
            for value, tasks in groups.items()
        }

    @cached_property
    def _summaries(self) -> dict[str | None, Summary]:
        """The views ask for each many times, and a large job's takes a noticeable while."""
        return {}

    def _trials_of(self, agent: str | None) -> list[Trial]:
        if agent is not None and agent not in self.plan.agents:
            raise SetupError(f"{self.path} has no agent {agent!r}. It has {', '.join(self.agents)}.")
        return [trial for trial in self.trials if agent in (None, trial.agent)]

    def _summarise(self, trials: list[Trial], tasks: int, agent: str | None) -> Summary:
        return summarise(trials, planned=tasks * self.plan.epochs * (1 if agent else len(self.agents)))


def read_plan(folder: Path) -> JobPlan:
    try:
        fields = json.loads((folder / PLAN).read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return _without_keys(JobPlan.model_validate(fields))
    except (FileNotFoundError, NotADirectoryError):
        raise SetupError(f"{folder} is not a job: it has no {PLAN}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise SetupError(f"{folder / PLAN} is damaged, so nothing says what its trials were.") from None
    raise SetupError(f"{folder} has format version {version}, which this Roundpen cannot read. Upgrade it.")


def _without_keys(plan: JobPlan) -> JobPlan:
    """Older releases stored a command as it was typed."""
    agents = {
        name: each | {"command": mask_keys(each["command"])} if "command" in each else each
        for name, each in plan.agents.items()
    }
    return plan.model_copy(update={"agents": agents})


def read_trial(job: Path, task: str, agent: str, epoch: int) -> Trial | None:
    """Read a stored trial. Return None if it is missing or damaged."""
    path = _trial_path(task, agent, epoch)
    try:
        trial = Trial.model_validate_json((job / path / TRIAL).read_bytes())
        if trial.status != "error" and trial.grading != FORFEIT:  # a wrecked sandbox may leave no record
            for bundle in trial.steps or ["."]:
                json.loads((job / path / bundle / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return None
    return trial if (trial.task, trial.agent, trial.epoch, trial.path) == (task, agent, epoch, path) else None


def stored_answer(folder: Path) -> str | None:
    """Read the whole answer from a trial's run bundle. Raise `SetupError` if the bundle does not hold it."""
    bundle = RunBundle.open(folder)
    if bundle.manifest.redaction != "none":
        raise SetupError("Its agent is redacted, so its answer was not stored.")
    ends = [each for each in bundle.events() if isinstance(each, RunFinished) and "/" not in each.agent]
    if not ends:
        raise SetupError("Its journal does not hold the end of the run.")
    if CUT_ANSWER.fullmatch(ends[-1].answer or ""):
        raise SetupError("Its answer was too long to be stored whole.")
    return ends[-1].answer


class JobWriter:
    """Locks a job's folder against other processes until it is closed, and stores trials. Its methods block."""

    def __init__(self, path: Path, plan: JobPlan) -> None:
        self.path, self.plan = path, plan
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not (path / PLAN).exists() and any(not each.name.startswith(".") for each in path.iterdir()):
                raise SetupError(f"{path} holds other files, and is not a job. Choose a new or empty folder.")
            self._lock = os.open(path / LOCK, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise SetupError(f"Cannot use {path} as the job's folder: {reason}.") from None
        try:
            self._claim(plan)
        except BaseException:
            os.close(self._lock)
            raise

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path / PARTIAL))

    def keep(self, trial: Trial, folder: Path, aside: Path | None = None) -> Trial:
        """Store a trial by moving its attempt's `folder` into place. Any earlier one goes `aside`, or is removed."""
        return self.store(trial.model_copy(update={"path": _trial_path(*trial.key)}), folder, aside)

    def store(self, trial: Trial, folder: Path, aside: Path | None = None) -> Trial:
        """Like `keep`, but at the `path` that the trial has, which may be that of an earlier attempt."""
        (folder / TRIAL).write_text(trial.model_dump_json(indent=2) + "\n", encoding="utf-8")
        final, earlier = self.path / trial.path, folder.with_suffix(".earlier")
        final.parent.mkdir(parents=True, exist_ok=True)
        if final.exists():
            final.rename(aside or earlier)
        folder.rename(final)
        shutil.rmtree(earlier, ignore_errors=True)
        return scored(trial, self.plan.reward_key)

    def add_attempt(self, trial: Trial, folder: Path, earlier: Trial | None) -> Trial:
        """Store a trial like `keep`, but move the `earlier` attempt aside, and add it to the trial's history."""
        if earlier is None:
            return self.keep(trial, folder)
        attempts = self.path / "attempts" / Path(earlier.path).relative_to("trials")
        attempts.mkdir(parents=True, exist_ok=True)
        place = next(each for number in count(1) if not (each := attempts / str(number)).exists())
        return self.keep(
            _with_history(trial, earlier, place.relative_to(self.path).as_posix()), folder, place
        )

    def note_stop(self, reasons: Sequence[str]) -> None:
        self.plan = self.plan.model_copy(update={"stopped": tuple(reasons)})
        self._write_plan()

    def close(self) -> None:
        shutil.rmtree(self.path / PARTIAL, ignore_errors=True)
        os.close(self._lock)

    def _claim(self, plan: JobPlan) -> None:
        if not try_lock(self._lock):
            raise SetupError(f"Another process is running {self.path}. Wait for it, or stop it.")
        if (self.path / PLAN).exists() and (conflict := read_plan(self.path).conflict_with(plan)):
            raise SetupError(f"{self.path} is another job: {conflict}. Undo that, or choose a new folder.")
        self._write_plan()
        (self.path / IGNORE_FILE).write_text("*\n")
        shutil.rmtree(self.path / PARTIAL, ignore_errors=True)
        (self.path / PARTIAL).mkdir(exist_ok=True)

    def _write_plan(self) -> None:
        replace_file(self.path / PLAN, self.plan.model_dump_json(indent=2).encode() + b"\n")


def _with_history(trial: Trial, earlier: Trial, path: str) -> Trial:
    """Add to a trial what its earlier attempt, now stored at `path`, came to and what it cost."""
    retried, replaced = earlier.retried, earlier.replaced
    if earlier.is_settled:
        replaced += (earlier.model_copy(update={"path": path, "replaced": (), "attempts": ()}),)
    else:
        retried += (f"{earlier.phase}: {earlier.headline}",)
    history = {
        "retried": retried,
        "replaced": replaced,
        "attempts": (*earlier.attempts, path),
        "retried_usage": earlier.retried_usage + earlier.usage,
        "grading_usage": earlier.grading_usage + trial.grading_usage,
    }
    return trial.model_copy(update=history)


def _trial_path(task: str, agent: str, epoch: int) -> str:
    return f"trials/{folder_name(agent)}/{folder_name(task)}/{epoch}"


def folder_name(name: str) -> str:
    """Make a safe folder name. Different names get different folders, even where case is ignored."""
    plain = re.sub(r"[^a-z0-9._-]+", "-", name.lower())[:80].strip(".-")
    return plain if plain == name else f"{plain}_{digest_of(name)[:8]}"


def _first_change(old: Any, new: Any, key: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        changes = (_first_change(old.get(k), new.get(k), f"{key}.{k}".lstrip(".")) for k in {**old, **new})
        return next(filter(None, changes), None)
    return None if old == new else f"{key} was {json.dumps(old)[:80]}, and is {json.dumps(new)[:80]}"
