"""Reads InfiAgent-DABench, whose questions, labels and tables are in separate files."""

from pathlib import Path

from roundpen.bench.tasks.question_sets import distinct
from roundpen.bench.tasks.questions import Question
from roundpen.bench.tasks.rows import Row, read_rows
from roundpen.core.errors import SetupError

DABENCH_QUESTIONS = "da-*-questions.jsonl"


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

    return distinct(path, ((row, question(row)) for row in read_rows(path)))
