"""`roundpen bench --dry-run`: shows what the agents would be asked."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from roundpen.bench.base import Task
from roundpen.bench.scoring.scorers import name_of_scorer
from roundpen.bench.tasks.questions import Question
from roundpen.core.text import printable
from roundpen.report.pages import counted


def print_dry_run(tasks: Sequence[Task], *, as_json: bool) -> None:
    described = [_describe(task) for task in tasks]
    origins = {
        task._origin.path: task._origin for task in tasks if isinstance(task, Question) and task._origin
    }
    hidden = {str(path): [*each.grading_columns, *each.other_columns] for path, each in origins.items()}
    warnings = list({each: None for task in tasks for each in task.warnings()})
    if as_json:
        print(json.dumps({"tasks": described, "hidden_columns": hidden, "warnings": warnings}))
        return
    lines = []
    for task in described:
        files = f"; files: {', '.join(task['files'])}" if task["files"] else ""
        lines += [f"--- {task['id']} (scorer: {task['scorer']}{files})", task["prompt"], ""]
    lines += (
        f"Columns of {path} that the model will not see: {', '.join(names)}"
        for path, names in hidden.items()
        if names
    )
    lines += (f"Warning: {each}" for each in warnings)
    print(printable("\n".join([*lines, f"{counted(len(tasks), 'task')}. Nothing was run."])))


def _describe(task: Task) -> dict[str, Any]:
    if isinstance(task, Question):
        files = [Path(file).name for file in task.files]
        return {"id": task.id, "prompt": task.prompt, "scorer": name_of_scorer(task.scorer), "files": files}
    return {"id": task.id, "prompt": getattr(task, "prompt", ""), "scorer": "its own tests", "files": []}
