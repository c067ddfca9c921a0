"""Finding tasks, and choosing among them."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from roundpen.bench.base import Task
from roundpen.bench.tasks.harbor.task import HarborTask
from roundpen.bench.tasks.question_sets import DABENCH_QUESTIONS, read_dabench, read_questions
from roundpen.bench.tasks.rows import LINES_SUFFIXES, TABLE_SUFFIXES
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.validation import StrPath
from roundpen.sandbox.sandbox import as_texts

SUITES = Path(__file__).with_name("suites")
FOLDER_DEPTH = 3


def load_tasks(
    *sources: StrPath,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    limit: int | None = None,
) -> list[Task]:
    """Tasks from question sets, DABench folders, Harbor task folders, folders of those, and "starter".

    Each of `only` is a pattern for ids, or `key=pattern` for metadata. A task has to match one pattern of
    each key, and none of `skip`. `limit` keeps the first so many.
    """
    if limit is not None and limit < 1:
        raise SetupError(f"limit must be 1 or more. It is {limit}.")
    tasks = [task for source in sources for task in _load(source)]
    skipped = {task.id for pattern in as_texts(skip) for task in _select(tasks, [pattern])}
    return [task for task in _select(tasks, as_texts(only)) if task.id not in skipped][:limit]


def _load(source: StrPath) -> Sequence[Task]:
    path, shipped = Path(source).expanduser(), sorted(suite.name for suite in SUITES.iterdir())
    if os.fspath(source) in shipped and not (path.is_dir() and _task_folders(path, FOLDER_DEPTH)):
        path = SUITES / path
    if not path.exists():
        raise InputNotFoundError(f"{path} does not exist. Name a file, a folder, or {', '.join(shipped)}.")
    if path.name == "task.toml":
        path = path.parent
    if path.is_dir():
        if sets := sorted(path.glob(DABENCH_QUESTIONS)):
            return [question for each in sets for question in read_dabench(each)]
        if folders := _task_folders(path, FOLDER_DEPTH):
            return [HarborTask.read(folder) for folder in folders]
        raise SetupError(
            f"{path} holds no task.toml and no DABench files. For a question set, name its file."
        )
    if path.match(DABENCH_QUESTIONS):
        return read_dabench(path)
    if path.suffix.lower() not in (*LINES_SUFFIXES, *TABLE_SUFFIXES):
        raise SetupError(f"{path} is not a question set. Save it as .jsonl or .csv.")
    return read_questions(path)


def _task_folders(folder: Path, depth: int) -> list[Path]:
    if (folder / "task.toml").exists() or (folder / "instruction.md").exists():
        return [folder]
    below = [each for each in sorted(folder.glob("[!.]*")) if each.is_dir()] if depth else []
    return [task for each in below for task in _task_folders(each, depth - 1)]


def _select(tasks: list[Task], only: Sequence[str]) -> list[Task]:
    patterns: dict[str, list[str]] = {}
    for each in only:
        key, _, pattern = each.partition("=") if "=" in each else ("id", "", each)
        patterns.setdefault(key := key.strip().casefold(), []).append(pattern := pattern.strip())
        if not any(_matches(task, key, [pattern]) for task in tasks):
            known = list(dict.fromkeys(value for task in tasks for value in _values(task, key)))
            choices = f"{key} is one of {', '.join(known[:10])}{', ...' * (len(known) > 10)}"
            raise SetupError(f"No task matches {each!r}: {choices if known else f'none has a {key}'}.")
    chosen = [task for task in tasks if all(_matches(task, *rule) for rule in patterns.items())]
    if only and not chosen:
        raise SetupError(f"No task matches all of {', '.join(map(repr, only))}.")
    return chosen


def _matches(task: Task, key: str, patterns: Sequence[str]) -> bool:
    pairs = ((value.casefold(), pattern.casefold()) for value in _values(task, key) for pattern in patterns)
    return any(value == pattern or fnmatchcase(value, pattern) for value, pattern in pairs)


def _values(task: Task, key: str) -> list[str]:
    if key == "id":
        return [task.id, task.id.rpartition("/")[2]]
    value = {name.casefold(): each for name, each in task.metadata.items()}.get(key, [])
    return [str(each).strip() for each in (value if isinstance(value, list) else [value])]
