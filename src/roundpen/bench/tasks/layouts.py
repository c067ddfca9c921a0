"""Works out what the columns of a question set mean, by their names or by the user's mapping.

The layouts of GSM8K, MMLU, HumanEval and DABstep are recognised here. A row's own `scorer` cell says that its author
wrote it for Roundpen, so its answer is then taken as it stands.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from roundpen.bench.scoring.checker import compiles, completed
from roundpen.bench.scoring.choices import LETTERS, lettered
from roundpen.bench.scoring.numbers import as_number
from roundpen.bench.tasks.rows import Numeral, Row, as_list, as_text, column_name

#: The fields of any question, each with the other names that its column may have.
FIELDS = {
    "id": (),
    "prompt": ("question",),
    "answer": ("expected", "expected_answer"),
    "files": ("file", "file_name", "input_file", "input_files"),
    "scorer": (),
    "tolerance": (),
}
#: The fields of some questions, each with its usual columns. Where one has no use, its column is metadata.
OPTIONAL_FIELDS = {
    "answers": ("answers", "accepted_answers"),
    "choices": ("choices", "options"),
    "context": ("context",),
    "guidelines": ("guidelines",),
    "rubric": ("rubric",),
    "test": ("test",),
    "entry_point": ("entry_point",),
}
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")
ASK_FOR_A_LETTER = 'End your answer with the line "Answer: X", where X is the letter of one choice.'
ASK_FOR_CODE = (
    "Complete this Python function. Give the whole function as your answer, with any imports it needs."
)


@dataclass
class Draft:
    """A row on its way to being a question.

    Attributes:
        row: The row as it was read.
        fields: The same row, with a cell for each field that it has.
        columns: The columns that each field came from.
        used: The columns that the question takes something from.
        answers: The accepted answers.
        choices: The texts of the choices.
        starter: The code to complete.
        scorer: The scorer that the row names, or that its layout calls for.
    """

    row: Row
    fields: Row
    columns: dict[str, list[str]]
    used: set[str] = field(default_factory=set)
    answers: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    starter: str = ""
    scorer: str = ""

    def take(self, name: str) -> Any:
        """Return a field's value, or None, and note that its columns are used."""
        self.used.update(self.columns.get(name, ()))
        return self.fields.cells.get(name)

    def stand_in(self, name: str, column: str) -> None:
        """Fill a field from the column that a well-known layout has for it, unless the row has the field."""
        if name not in self.columns and column in self.row.cells:
            self.fields.cells[name], self.columns[name] = self.row.cells[column], [column]


def read_drafts(rows: Sequence[Row], mapping: Mapping[str, str], known: Collection[str]) -> list[Draft]:
    """Interpret a file's rows. `known` are columns that the user has named elsewhere, so they are no typos."""
    drafts = [_draft(row, mapping, known) for row in rows]
    _answers_to_letters([each for each in drafts if each.choices])
    return drafts


def cell_at(row: Row, column: str) -> Any:
    """Return a cell, or a value within it for a name such as `answers.text`."""
    if column in row.cells:
        return row.cells[column]
    value: Any = row.cells
    for key in column.split("."):
        value = (
            {column_name(name): each for name, each in value.items()}.get(key)
            if isinstance(value, dict)
            else None
        )
    return value


def default_prompt(draft: Draft) -> str:
    if "prompt" not in draft.fields.cells:
        columns = ", ".join(draft.row.cells)
        raise draft.row.error(
            f"'prompt' is missing or empty. The row has {columns}. Use --map prompt=COLUMN."
        )
    draft.take("prompt")
    context, guidelines = as_text(draft.take("context")), as_text(draft.take("guidelines"))
    parts = [
        context and f"Context:\n{context}",
        f"{ASK_FOR_CODE}\n\n```python\n{draft.starter.strip()}\n```"
        if draft.starter
        else draft.fields.text("prompt"),
        f"{lettered(draft.choices)}\n\n{ASK_FOR_A_LETTER}" if draft.choices and draft.take("choices") else "",
        guidelines and f"Guidelines: {guidelines}",
    ]
    return "\n\n".join(filter(None, parts))


def placeholders(template: str) -> list[str]:
    return [column_name(name) for name in PLACEHOLDER.findall(template) if name]


def filled(template: str, draft: Draft) -> str:
    """Put a row's texts in a template. A name is a field, or else a column."""

    def text(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0][0]
        name = column_name(match[1])
        columns = draft.columns.get(name, [name])
        if {*columns} & {each for secret in ("answer", "answers") for each in draft.columns.get(secret, ())}:
            raise draft.row.error(
                f"the prompt template has {match[0]}, which would show the model the answer."
            )
        draft.used.update(columns)
        if draft.choices and columns == draft.columns["choices"]:
            return lettered(draft.choices)
        return as_text(draft.fields.cells.get(name, cell_at(draft.row, name)))

    return PLACEHOLDER.sub(text, template).strip()


def _draft(row: Row, mapping: Mapping[str, str], known: Collection[str]) -> Draft:
    columns = _columns(row, mapping, known)
    values = {name: [cell_at(row, column) for column in each] for name, each in columns.items()}
    cells = {
        name: each[0] if len(each) == 1 else each
        for name, each in values.items()
        if any(v is not None for v in each)
    }
    draft = Draft(row, replace(row, cells=cells), columns)
    own = draft.scorer = draft.fields.text("scorer", "")
    if own.lower() in ("", "tests") and {"test", "entry_point"} <= cells.keys():
        _as_humaneval(draft)
    draft.answers = _answers(draft)
    if own.lower() in ("", "choice") and draft.scorer != "tests":
        _as_multiple_choice(draft)
    if own.lower() in ("", "numeric") and len(draft.answers) == 1:
        _as_gsm8k(draft)
    if (
        "guidelines" in cells
        and {"task_id", "level"} & row.cells.keys()
        and not own
        and "tolerance" not in cells
    ):
        draft.stand_in("id", "task_id")
        draft.scorer = draft.scorer or "dabstep"
    if not draft.scorer:
        needs_a_judge = "rubric" in cells and not draft.answers
        draft.scorer = "judge" if needs_a_judge else "numeric" if "tolerance" in cells else "exact"
    return draft


def _columns(row: Row, mapping: Mapping[str, str], known: Collection[str]) -> dict[str, list[str]]:
    columns = {name: [*filter(None, each.split(","))] for name, each in mapping.items()}
    free = row.cells.keys() - {column for each in columns.values() for column in each}
    for name in FIELDS.keys() - mapping.keys():
        given = [each for each in (name, *FIELDS[name]) if each in free]
        if len(given) > 1:
            raise row.error(f"{given[0]!r} and {given[1]!r} mean the same. Keep one.")
        if given:
            columns[name] = given
    for name in OPTIONAL_FIELDS.keys() - mapping.keys():
        if given := [each for each in OPTIONAL_FIELDS[name] if each in free]:
            columns[name] = given[:1]
    if "answers" in mapping:
        columns["answer"] = []
    for name in free - {column for each in columns.values() for column in each} - {*known, *mapping}:
        if meant := get_close_matches(name, FIELDS.keys() - columns.keys() - {"id"}, n=1, cutoff=0.85):
            raise row.error(
                f"there is no field {name!r}. If it is {meant[0]!r}, write that; if not, rename it."
            )
    return columns


def _answers(draft: Draft) -> list[str]:
    """In CSV a list looks like text, and may be the one right answer. So there only `answers` holds several."""
    value = draft.take("answer")
    if value is None and (value := draft.take("answers")) is not None:
        value = _items(value)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(each, list | dict) for each in items):
        raise draft.row.error(
            "'answer' must be text, a number, or a list of those. Use --map answer=COLUMN.KEY."
        )
    if draft.starter:  # its indentation matters
        return [each for each in items if as_text(each)]
    return [each if isinstance(each, Numeral) else as_text(each) for each in items if as_text(each)]


def _items(value: Any) -> list[Any]:
    """Read a cell that is meant to be a list. People type one with its items on lines, or between bars or `;`."""
    if (items := as_list(value)) is not None:
        return items
    separator = next((each for each in "\n|;" if each in value), None) if isinstance(value, str) else None
    return as_text(value).split(separator) if separator else [value]


def _as_humaneval(draft: Draft) -> None:
    draft.stand_in("id", "task_id")
    draft.stand_in("answer", "canonical_solution")
    draft.scorer, code = "tests", draft.fields.cells.get("prompt")
    if isinstance(code, str) and "def " in code and compiles(completed(code)):
        draft.starter = code.replace("\r\n", "\n")


def _as_gsm8k(draft: Draft) -> None:
    _, mark, final = draft.answers[0].rpartition("####")
    if mark and draft.scorer in ("", "numeric") and as_number(final) is not None:
        draft.answers, draft.scorer = [re.sub(r",(?=\d{3}\b)", "", final.strip())], "numeric"


def _as_multiple_choice(draft: Draft) -> None:
    if "choices" not in draft.columns:
        _find_lettered_columns(draft)
    if (value := draft.fields.cells.get("choices")) is None:
        return
    if isinstance(value, dict):  # {"A": ..., "B": ...}, or {"text": [...], "label": [...]}
        labels = value.get("label") or sorted(value)
        if [as_text(each).upper() for each in labels] != list(LETTERS[: len(labels)]):
            raise draft.row.error("the choices must be a list, or be labelled A, B and so on.")
        value = value["text"] if "text" in value else [value[label] for label in labels]
    choices = [as_text(each) for each in _items(value)]
    while choices and not choices[-1] and LETTERS[len(choices) - 1 : len(choices)] not in draft.answers:
        choices.pop()
    if len(choices) > 1:
        draft.stand_in("id", "question_id")
        draft.choices, draft.scorer = choices, "choice"
    elif draft.columns["choices"] != ["options"] and as_number(as_text(value)) is None:
        raise draft.row.error(
            "the choices are not a list of two or more. Separate them with | or write JSON."
        )


def _find_lettered_columns(draft: Draft) -> None:
    """Take the columns A, B and so on as the choices, if the answer is one of those letters."""
    names = list(LETTERS.lower())
    present = [name for name in names[:10] if name in draft.row.cells]
    answers = {each.lower() for each in draft.answers}
    if len(present) < 2 or not answers or not answers <= {*names[: names.index(present[-1]) + 2]}:
        return
    # pandas reads the choice "None" as a gap, and then saves it as an empty cell.
    columns = names[: names.index(max(present[-1], *answers)) + 1]
    if len(columns) - len(present) <= 1:
        draft.columns["choices"] = columns
        draft.fields.cells["choices"] = [draft.row.cells.get(name) for name in columns]


def _answers_to_letters(drafts: Sequence[Draft]) -> None:
    """Turn answers into letters. The file as a whole shows whether 1 is an index from 0 or the text of a choice."""
    readings = [[_readings(draft, answer) for answer in draft.answers] for draft in drafts]
    everywhere = [
        way for way in ("letter", "index", "text") if all(way in each for row in readings for each in row)
    ]
    for draft, row in zip(drafts, readings, strict=True):
        letters: list[str] = []
        for answer, ways in zip(draft.answers, row, strict=True):
            if len(meant := {ways[everywhere[0]]} if everywhere else {*ways.values()}) > 1:
                raise draft.row.error(
                    f"the answer {answer!r} could be {' or '.join(sorted(meant))}. Write its letter."
                )
            if not meant:
                last = len(draft.choices) - 1
                raise draft.row.error(
                    f"the answer {answer!r:.100} is not a choice's text, a letter up to {LETTERS[min(last, 25)]} or an "
                    f"index from 0 to {last}. If the column holds no choices, use --map choices=."
                )
            letters += meant
        draft.answers = letters


def _readings(draft: Draft, answer: str) -> dict[str, str]:
    """Return the letter that an answer stands for, by each way of reading it that fits."""
    texts = dict(zip(LETTERS, draft.choices, strict=False))
    same = [letter for letter, text in texts.items() if text == answer]
    same = same or [letter for letter, text in texts.items() if text.casefold() == answer.casefold()]
    readings = {"text": same[0]} if same else {}
    if (letter := answer.strip("().").upper()) in texts:
        readings["letter"] = letter
    is_quoted_text = "text" in readings and not (isinstance(answer, Numeral) or draft.row.delimiter)
    if (
        (index := re.fullmatch(r"(\d\d?)(?:\.0)?", answer))
        and int(index[1]) < len(texts)
        and not is_quoted_text
    ):
        readings["index"] = LETTERS[int(index[1])]
    return readings
