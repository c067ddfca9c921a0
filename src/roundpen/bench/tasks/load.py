"""Recognises the format of a path, reads its tasks, and selects among them."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import SupportsIndex

from roundpen.bench.base import Task
from roundpen.bench.tasks.harbor.task import HarborTask
from roundpen.bench.tasks.question_sets import DABENCH_QUESTIONS, read_dabench, read_questions
from roundpen.bench.tasks.rows import LINES_SUFFIXES, TABLE_SUFFIXES
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.validation import Count, StrPath, check_arguments
from roundpen.sandbox.sandbox import as_texts

SUITES = Path(__file__).with_name("suites")
FOLDER_DEPTH = 3


def load_tasks(
    *sources: StrPath,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    limit: Count | None = None,
) -> list[Task]:
    """Read tasks from files and folders, and select among them.

    A source is one of these:

    - A question set in JSON Lines or CSV, with a row for each `Question`. It names files on your machine and its
      Python scorers run there, so read one from a stranger as you would a script.
    - A folder of InfiAgent-DABench, with `da-dev-questions.jsonl` and the labels and tables beside it.
    - A Harbor task's folder, which has a `task.toml`, or a folder with such tasks up to three levels below it.
    - "starter": ten offline Harbor tasks that ship with Roundpen.

    A pattern is an id such as "sales-*", or a key of the metadata with a value, such as "level=easy". Patterns
    may have wildcards, and case does not matter.

    Args:
        *sources: The files and folders to read.
        only: Keep only the tasks that match. Patterns for one key are alternatives, and every key has to match.
        skip: Leave out the tasks that match any of these patterns.
        limit: Keep at most this many of the remaining tasks, from the start.

    Returns:
        The tasks, in the order of their sources. Each has an `id` and `metadata`.

    Raises:
        InputNotFoundError: A source does not exist.
        SetupError: A source cannot be read as tasks, or a pattern matches no task.

    Example:
        ```python
        from roundpen.bench import load_tasks

        tasks = load_tasks("questions.csv", only="level=easy", limit=20)
        ```
    """
    limit = int(limit) if isinstance(limit, SupportsIndex) else limit  # numpy's integers are no `int`
    for source in sources:
        check_arguments(load_tasks, {"sources": source})
    check_arguments(load_tasks, {"only": only, "skip": skip, "limit": limit})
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
