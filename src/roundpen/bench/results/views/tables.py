"""A job's results for other programs to read. They are made from the trials, and can be made again."""

import csv
import io
import json
import re
from typing import Any

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.labels import keys_in
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.figures import grouping_keys
from roundpen.core.text import printable
from roundpen.runs.writer import replace_file

COLUMNS = (
    *("task", "agent", "epoch", "status", "reward", "grading", "ending", "phase"),
    *("input_tokens", "output_tokens", "cost", "seconds", "answer", "error", "path"),
    *("cause", "reason", "score", "first_score", "judge_cost", "expected"),
)
# A spreadsheet may split cells at a semicolon, a tab or a line end, so a formula can start after those too.
FORMULA_START = re.compile(r"(^|[;\t\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def write_tables(job: JobResults) -> None:
    lines = "".join(json.dumps(trial.model_dump(mode="json")) + "\n" for trial in job.trials)
    replace_file(job.path / "results.jsonl", lines.encode())
    rewards = dict.fromkeys(f"rewards.{name}" for trial in job.trials for name in trial.rewards)
    columns = [*COLUMNS, *rewards, *(f"metadata.{key}" for key in keys_in(job.plan.labels.values()))]
    writer = csv.writer(table := io.StringIO())
    writer.writerow(map(_as_text, columns))
    for trial in job.trials:
        cells = map(_facts(job, trial).get, columns)
        writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    replace_file(job.path / "results.csv", table.getvalue().encode("utf-8-sig"))


def as_json(job: JobResults) -> dict[str, Any]:
    """Return the statistics of the whole job and of each agent, as `--json` prints them."""

    def statistics(agent: str | None) -> dict[str, Any]:
        groups = {
            key: {value: each.model_dump(mode="json") for value, each in job.summary_by(key, agent).items()}
            for key in grouping_keys(job)
        }
        return job.summary(agent).model_dump(mode="json") | {"by_metadata": groups}

    return statistics(None) | {
        "agents": {agent: statistics(agent) for agent in job.agents},
        "not_graded": [
            trial.model_dump(include={"task", "agent", "epoch", "cause", "error"})
            for trial in job.trials
            if trial.status == "error"
        ],
        "partial": job.missing > 0,
        "stopped": job.stopped,
        "sample": job.plan.sample,
        "warnings": job.warnings,
        "job_dir": str(job.path),
    }


def _facts(job: JobResults, trial: Trial) -> dict[str, object]:
    return {
        **dict(trial.usage + trial.retried_usage),
        **dict(trial),
        "score": trial.score,
        "first_score": trial.replaced[0].score if trial.replaced else trial.score,
        "judge_cost": trial.grading_usage.cost,
        **{f"rewards.{name}": reward for name, reward in trial.rewards.items()},
        **{f"metadata.{key}": ", ".join(each) for key, each in job.plan.labels.get(trial.task, {}).items()},
    }


def _as_text(text: str) -> str:
    """Put a quote before anything that a spreadsheet would take for a formula."""
    return text if PLAIN_NUMBER.fullmatch(text) else FORMULA_START.sub(r"\1'", printable(text))
