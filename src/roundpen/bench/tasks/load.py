"""Recognises the format of a path, reads its tasks, and selects among them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, SupportsIndex

from roundpen.bench.base import Task
from roundpen.bench.results.folder import PLAN
from roundpen.bench.scoring.judge import Judge
from roundpen.bench.tasks.dabench import DABENCH_QUESTIONS, read_dabench
from roundpen.bench.tasks.harbor.task import HarborTask
from roundpen.bench.tasks.question_sets import ReadingOptions, read_questions
from roundpen.bench.tasks.questions import Question
from roundpen.bench.tasks.rows import has_rows
from roundpen.clients.registry import EXAMPLE_MODEL
from roundpen.core.errors import InputNotFoundError, SetupError
from roundpen.core.validation import Count, StrPath, check_arguments
from roundpen.sandbox.sandbox import as_texts

SUITES = Path(__file__).with_name("suites")


def load_tasks(
    *sources: StrPath,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    limit: Count | None = None,
    columns: Mapping[str, str] | None = None,
    prompt_template: str | None = None,
    files: StrPath | Iterable[StrPath] = (),
    scorer: str | Callable[..., Any] | None = None,
    judge: Judge | None = None,
) -> list[Task]:
    """Read tasks from files and folders, and select among them.

    A source is one of these:

    - A question set in JSON Lines, JSON, CSV or Parquet, with a row for each `Question`. The files of GSM8K, MMLU,
      HumanEval and DABstep work as they are. A question set names files on your machine and its Python scorers
      run there, so read one from a stranger as you would a script.
    - A folder of InfiAgent-DABench, with `da-dev-questions.jsonl` and the labels and tables beside it.
    - A Harbor task's folder, which has a `task.toml`, or a folder with such tasks at any depth below it.
    - "starter": ten offline Harbor tasks that ship with Roundpen.

    A pattern is an id such as "sales-*", or a key of the metadata with a value, such as "level=easy". Patterns
    may have wildcards, and case does not matter.

    Args:
        *sources: The files and folders to read.
        only: Keep only the tasks that match. Patterns for one key are alternatives, and every key has to match.
        skip: Leave out the tasks that match any of these patterns.
        limit: Keep at most this many of the remaining tasks, from the start.
        columns: For question sets, the column that holds each field, such as `{"prompt": "problem"}`.
        prompt_template: For question sets, the whole prompt, with `{name}` where a column's text goes.
        files: For question sets, files and folders that every question gets.
        scorer: For question sets, the scorer of every question: a name or a function.
        judge: The judge of the questions whose scorer is "judge".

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
    check_arguments(
        load_tasks, {"columns": columns, "prompt_template": prompt_template, "files": files, "scorer": scorer}
    )
    if not isinstance(judge, Judge | None):
        raise SetupError(f"judge must be a Judge, such as Judge({EXAMPLE_MODEL!r}).")
    options = ReadingOptions(columns or {}, prompt_template, tuple(as_texts(files)), scorer, judge)
    tasks = [task for source in sources for task in _load(source, options)]
    _check_options_are_used(options, tasks)
    skipped = {task.id for pattern in as_texts(skip) for task in _select(tasks, [pattern])}
    return [task for task in _select(tasks, as_texts(only)) if task.id not in skipped][:limit]


def tasks_by_id(given: StrPath | Task | Iterable[StrPath | Task]) -> dict[str, Task]:
    """Load those of `given` that are paths, and check that each task has an id of its own."""
    sources = [given] if isinstance(given, str | os.PathLike | Task) else given
    tasks = [task for each in sources for task in ([each] if isinstance(each, Task) else load_tasks(each))]
    if not tasks:
        raise SetupError("A job needs a task.")
    if twice := [name for name, count in Counter(task.id for task in tasks).items() if count > 1]:
        raise SetupError(f"Two tasks have the id {twice[0]!r}. Rename one, or run them in separate jobs.")
    return {task.id: task for task in tasks}


def _load(source: StrPath, options: ReadingOptions) -> Sequence[Task]:
    path, shipped = Path(source).expanduser(), sorted(suite.name for suite in SUITES.iterdir())
    if os.fspath(source) in shipped and not (path.is_dir() and _task_folders(path)):
        path = SUITES / path
    if not path.exists():
        raise InputNotFoundError(f"{path} does not exist. Name a file, a folder, or {', '.join(shipped)}.")
    if path.name == "task.toml":
        path = path.parent
    if path.is_dir():
        if sets := sorted(path.glob(DABENCH_QUESTIONS)):
            return [question for each in sets for question in read_dabench(each)]
        if folders := _task_folders(path):
            return [HarborTask.read(folder) for folder in folders]
        raise SetupError(
            f"{path} holds no task.toml and no DABench files. For a question set, name its file."
        )
    if path.match(DABENCH_QUESTIONS):
        return read_dabench(path)
    if not has_rows(path):
        raise SetupError(
            f"{path} is not a question set. Save it as .jsonl or .csv. JSON and Parquet work too."
        )
    return read_questions(path, options)


def _check_options_are_used(options: ReadingOptions, tasks: Sequence[Task]) -> None:
    scorers = [task.scorer for task in tasks if isinstance(task, Question) and task._origin]
    if options != ReadingOptions() and not scorers:
        raise SetupError(
            "Columns, a prompt template, files and a scorer are for question sets, and none is named."
        )
    if options.judge and not any(isinstance(scorer, Judge) for scorer in scorers):
        raise SetupError(
            "A judge or a rubric is given, but no question has the scorer judge. Add --scorer judge."
        )


def _task_folders(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Find the tasks at any depth. A link may lead in a circle, and a job's folder may hold copies of tasks."""
    if (folder / "task.toml").exists() or (folder / "instruction.md").exists():
        return [folder]
    if (real := folder.resolve()) in above or ((folder / PLAN).exists() and (folder / "trials").is_dir()):
        return []
    below = [each for each in sorted(folder.glob("[!.]*")) if each.is_dir()]
    return [task for each in below for task in _task_folders(each, (*above, real))]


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
