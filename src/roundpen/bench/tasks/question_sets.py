"""Reads questions from JSON Lines and CSV files, and from a DABench folder."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from roundpen.bench.scoring.scorers import ScorerFile
from roundpen.bench.tasks.questions import Question
from roundpen.bench.tasks.rows import Row, read_rows
from roundpen.core.errors import SetupError

#: Each field, with the other names that its column may have.
FIELDS = {
    "id": (),
    "prompt": ("question",),
    "answer": ("expected", "expected_answer"),
    "files": ("file", "file_name", "input_file", "input_files"),
    "scorer": (),
    "tolerance": (),
}
DABENCH_QUESTIONS = "da-*-questions.jsonl"


def read_questions(path: Path) -> list[Question]:
    """Read a question set. A column that is not in `FIELDS` becomes metadata."""

    @cache
    def scorer_file(reference: str) -> ScorerFile:
        file, _, name = reference.rpartition(":")
        scorer = ScorerFile(path.absolute().parent / file, name)
        scorer.load()
        return scorer

    rows = read_rows(path, header_has=("prompt", *FIELDS["prompt"]))
    return _distinct(path, ((row, _question(row, n, scorer_file)) for n, row in enumerate(rows, 1)))


def read_dabench(path: Path) -> list[Question]:
    """Read DABench's file of questions at `path`, with the labels and the tables beside it."""
    stem = path.name.removesuffix("questions.jsonl")
    labels = {row.text("id"): row for row in read_rows(path.with_name(f"{stem}labels.jsonl"))}

    def question(row: Row) -> Question:
        if not (label := labels.get(name := row.text("id"))):
            raise row.error(f"{stem}labels.jsonl has no label for question {name}.")
        parts = label.cells.get("common_answers")
        if not isinstance(parts, list) or not all(isinstance(p, list) and len(p) == 2 for p in parts):
            raise label.error("'common_answers' must be a list of [name, value].")
        sections = {"": "question", "Constraints: ": "constraints", "Answer format: ": "format"}
        prompt = "\n\n".join(title + row.text(key) for title, key in sections.items() if key in row.cells)
        answer = " ".join(f"@{key}[{value}]" for key, value in parts)
        table = path.with_name(f"{stem}tables") / row.text("file_name")
        metadata = {key: row.cells[key] for key in row.cells if key in ("level", "concepts", "file_name")}
        try:
            return Question(name, prompt, answer, files=[table], scorer="dabench", metadata=metadata)
        except SetupError as error:
            raise row.error(error) from None

    return _distinct(path, ((row, question(row)) for row in read_rows(path)))


def _question(row: Row, number: int, scorer_file: Callable[[str], ScorerFile]) -> Question:
    for name, others in FIELDS.items():
        given = [each for each in (name, *others) if each in row.cells]
        if len(given) > 1:
            raise row.error(f"{given[0]!r} and {given[1]!r} mean the same. Keep one.")
        if given:
            row.cells[name] = row.cells.pop(given[0])
    for name in row.cells.keys() - FIELDS.keys():
        if meant := get_close_matches(name, FIELDS.keys() - row.cells.keys() - {"id"}, n=1, cutoff=0.85):
            raise row.error(
                f"there is no field {name!r}. If it is {meant[0]!r}, write that; if not, rename it."
            )
    tolerance = row.text("tolerance", "") or None
    name = row.text("id", f"{row.path.stem}-{number}")
    scorer = row.text("scorer", "numeric" if tolerance else "exact")
    prompt, answer, files = row.text("prompt"), row.text("answer", ""), _files(row)
    try:
        return Question(
            name,
            prompt,
            answer,
            files=files,
            scorer=scorer_file(scorer) if ".py:" in scorer else scorer.lower(),
            tolerance=tolerance,
            metadata={key: value for key, value in row.cells.items() if key not in FIELDS},
        )
    except SetupError as error:
        raise row.error(error) from None


def _files(row: Row) -> list[Path]:
    folder, names = row.path.absolute().parent, row.cells.get("files", [])
    if isinstance(names, str):
        names = [names.strip()] if os.path.exists(folder / names.strip()) else re.split("[,;|\n]", names)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise row.error("'files' must be a path or a list of paths.")
    files: list[Path] = []
    for name in filter(None, map(str.strip, names)):
        is_literal = os.path.exists(folder / name)
        found = [name] if is_literal else sorted(glob.glob(name, root_dir=folder, recursive=True))
        if not found:
            raise row.error(f"no file matches {name!r}. Paths start at {folder}.")
        files += [folder / each for each in found]
    if any(row.path.resolve().is_relative_to(file.resolve()) for file in files):
        raise row.error(f"the input files include {row.path.name}, so the agent would get the answers.")
    return list(dict.fromkeys(files))


def _distinct(path: Path, questions: Iterable[tuple[Row, Question]]) -> list[Question]:
    found: dict[str, tuple[Row, Question]] = {}
    for row, question in questions:
        if (first := found.setdefault(question.id, (row, question))[0]) is not row:
            raise row.error(f"the id {question.id!r} is on line {first.line} too.")
    if not found:
        raise SetupError(f"{path} holds no questions.")
    return [question for _, question in found.values()]
