"""A job's results for other programs to read. They are made from the trials, and can be made again."""

import csv
import io
import json
import re
from typing import Any

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.trial import Trial
from roundpen.core.text import printable
from roundpen.runs.writer import replace_file

COLUMNS = (
    *("task", "agent", "epoch", "status", "reward", "grading", "ending", "phase"),
    *("input_tokens", "output_tokens", "cost", "seconds", "answer", "error", "path", "expected"),
)
# A spreadsheet may split cells at a semicolon, a tab or a line end, so a formula can start after those too.
FORMULA_START = re.compile(r"(^|[;\t\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
PLAIN_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def write_tables(job: JobResults) -> None:
    lines = "".join(json.dumps(trial.model_dump(mode="json")) + "\n" for trial in job.trials)
    replace_file(job.path / "results.jsonl", lines.encode())
    writer = csv.writer(table := io.StringIO())
    writer.writerows([COLUMNS, *map(_row, job.trials)])
    replace_file(job.path / "results.csv", table.getvalue().encode("utf-8-sig"))


def as_json(job: JobResults) -> dict[str, Any]:
    """Return the statistics of the whole job and of each agent, as `--json` prints them."""
    agents = {agent: job.summary(agent).model_dump(mode="json") for agent in job.agents}
    rest = {"missing": job.missing, "agents": agents, "warnings": job.warnings, "job_dir": str(job.path)}
    return job.summary().model_dump(mode="json") | rest


def _row(trial: Trial) -> list[object]:
    facts = dict(trial.usage + trial.retried_usage) | dict(trial)
    return [_as_text(value) if isinstance(value := facts[column], str) else value for column in COLUMNS]


def _as_text(text: str) -> str:
    """Put a quote before anything that a spreadsheet would take for a formula."""
    return text if PLAIN_NUMBER.fullmatch(text) else FORMULA_START.sub(r"\1'", printable(text))
