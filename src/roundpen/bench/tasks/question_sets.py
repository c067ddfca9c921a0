"""Turns the rows of a question set into questions, and notes what the model will not see."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from roundpen.bench.scoring.code_tests import CodeTests
from roundpen.bench.scoring.judge import DEFAULT_RUBRIC, Judge
from roundpen.bench.scoring.scorers import Scorer, ScorerFile
from roundpen.bench.tasks import layouts
from roundpen.bench.tasks.layouts import FIELDS, OPTIONAL_FIELDS, Draft
from roundpen.bench.tasks.questions import Question, QuestionFile
from roundpen.bench.tasks.rows import QUOTED, Row, as_list, as_text, column_name, read_rows, unpacked
from roundpen.core.errors import SetupError

#: Where DABstep's shared files may be, from the folder of its questions. Its own layout has the last.
DABSTEP_FOLDERS = ("context", "data/context", "../context")
DECIMAL_COMMA = re.compile(r"(?:\d,(?:\d{1,2}|\d{4,})|\b0,\d+)\D*$")
UNCLEAR_NUMBER = re.compile(r"[^\d.,]*([1-9]\d{0,2})([.,])(\d{3})\D*")
GRADING_FIELDS = ("answer", "answers", "test", "entry_point", "rubric")
#: Columns that only describe a question, so that keeping them from the model needs no warning.
LABELS = re.compile(
    r"level|difficulty|category|subject|topic|domain|tags?|type|source|src|split|language|\w+_id|unnamed:_0"
    r"|answer_index|cot_content"
)

logger = logging.getLogger("roundpen")


@dataclass(frozen=True)
class ReadingOptions:
    """How to read question sets. `load_tasks` describes the fields."""

    columns: Mapping[str, str] = field(default_factory=dict)
    prompt_template: str | None = None
    files: Sequence[str] = ()
    scorer: str | Callable[..., Any] | None = None
    judge: Judge | None = None


def read_questions(path: Path, options: ReadingOptions) -> list[Question]:
    """Read a question set. A column that no field takes becomes metadata."""
    return _Reader(path, options).read()


class _Reader:
    def __init__(self, path: Path, options: ReadingOptions) -> None:
        self._path, self._options = path, options
        self._shared = list(_found(map(os.path.expanduser, options.files), Path.cwd()))
        self._scorer_files: set[ScorerFile] = set()
        self._warnings: list[str] = []

    def read(self) -> list[Question]:
        drafts = self._drafts()
        if any(each.scorer == "dabstep" for each in drafts):
            self._add_dabstep_files()
        numbered = [(n, each) for n, each in enumerate(drafts, 1) if not self._is_held_out(each)]
        if drafts and not numbered:
            raise SetupError(
                f"{self._path} has no answers, so nothing can be graded. DABstep's are in its dev split."
            )
        if left_out := len(drafts) - len(numbered):
            self._warnings.append(f"{left_out} of its {len(drafts)} rows have no answer, and are left out.")
        questions = distinct(self._path, ((each.row, self._question(each, n)) for n, each in numbered))
        self._check_decimal_marks([(each.row, q) for (_, each), q in zip(numbered, questions, strict=True)])
        origin = self._origin([each for _, each in numbered])
        for question in questions:
            object.__setattr__(question, "_origin", origin)
        return questions

    def _drafts(self) -> list[Draft]:
        mapping = _checked_mapping(self._options.columns)
        template = self._options.prompt_template
        named = [] if template is None else layouts.placeholders(template)
        if template is not None and not named:
            raise SetupError(
                f"The prompt template {template!r:.100} is no file, and has no {{column}} in it."
            )
        prompts = [mapping["prompt"]] if mapping.get("prompt") else ["prompt", *FIELDS["prompt"], *named]
        rows = read_rows(self._path, header_has=list(dict.fromkeys(prompts)))
        self._check_columns(
            rows, [each for columns in mapping.values() for each in columns.split(",") if each]
        )
        drafts = layouts.read_drafts(rows, mapping, named)
        fields = {name for each in drafts for name in each.fields.cells}
        self._check_columns(rows, [name for name in named if name not in fields])
        return drafts

    def _check_columns(self, rows: Sequence[Row], names: Iterable[str]) -> None:
        for name in names:
            if rows and all(layouts.cell_at(row, name) is None for row in rows):
                columns = ", ".join({column: None for row in rows for column in row.cells})
                raise SetupError(f"{self._path} has no column {name!r}. It has {columns}.")

    def _add_dabstep_files(self) -> None:
        folders = (Path(os.path.abspath(self._path.parent / name)) for name in DABSTEP_FOLDERS)
        self._shared = self._shared or [folder for folder in folders if folder.is_dir()][:1]

    def _is_held_out(self, draft: Draft) -> bool:
        """DABstep publishes most of its questions without their answers."""
        return draft.scorer == "dabstep" and not draft.answers and self._options.scorer in (None, "dabstep")

    def _question(self, draft: Draft, number: int) -> Question:
        row, fields, template = draft.row, draft.fields, self._options.prompt_template
        for name in FIELDS.keys() - {"prompt"}:
            draft.take(name)
        name = fields.text("id", f"{unpacked(self._path).stem}-{number}")
        prompt = layouts.default_prompt(draft) if template is None else layouts.filled(template, draft)
        files = _files(fields, self._shared)
        try:
            scorer = self._scorer(draft)
        except SetupError as error:
            raise row.error(error) from None
        answer, *alternatives = map(str, draft.answers or [""])
        tolerance = fields.text("tolerance", "") if scorer == "numeric" or not self._options.scorer else ""
        if scorer == "dabstep" and not files:
            self._warnings.append("DABstep's folder context is not beside it. Give its files with --input.")
        if row.delimiter and len(QUOTED.findall(answer)) > 1 and as_list(answer):
            self._warnings.append(
                "A list in 'answer' is one answer. To accept each item, use --map answers=answer."
            )
        taken = draft.used - {"context", "guidelines"}
        try:
            return Question(
                name,
                prompt,
                answer,
                alternatives=alternatives,
                choices=draft.choices,
                files=files,
                scorer=scorer,
                tolerance=tolerance or None,
                metadata={key: _plain(value) for key, value in row.cells.items() if key not in taken},
            )
        except SetupError as error:
            advice = f" The row has {', '.join(row.cells)}. Use --map answer=COLUMN." * (
                "'answer' is" in str(error)
            )
            raise row.error(f"{error}{advice}") from None

    def _scorer(self, draft: Draft) -> Scorer:
        if callable(chosen := self._options.scorer):
            return chosen
        name = chosen or draft.scorer
        if ".py:" in name:
            return self._scorer_file(name, Path.cwd() if chosen else self._path.absolute().parent)
        if name.lower() == "tests":
            tests, entry_point = as_text(draft.take("test")), as_text(draft.take("entry_point"))
            if not (tests and entry_point):
                raise SetupError("the scorer tests needs the fields 'test' and 'entry_point'.")
            return CodeTests(tests, entry_point, starter=draft.starter)
        if name.lower() == "judge":
            judge = self._judge
            rubrics = [judge.rubric if judge.rubric != DEFAULT_RUBRIC else "", as_text(draft.take("rubric"))]
            return replace(judge, rubric="\n\n".join(filter(None, rubrics)) or DEFAULT_RUBRIC)
        return name.lower()

    @cached_property
    def _judge(self) -> Judge:
        """A judge with no model is refused when a job starts, so that its questions can still be listed."""
        return self._options.judge or Judge({})

    def _scorer_file(self, reference: str, folder: Path) -> ScorerFile:
        file, _, name = reference.rpartition(":")
        if (scorer := ScorerFile(folder / file, name)) not in self._scorer_files:
            scorer.load()
            self._scorer_files.add(scorer)
        return scorer

    def _check_decimal_marks(self, questions: Sequence[tuple[Row, Question]]) -> None:
        """A file with decimal commas, as is usual where `;` separates cells, reverses what 1,234 and 1.234 mean."""
        numbers = [
            (row, str(number))
            for row, each in questions
            for number in (each.answer, *each.alternatives, each.tolerance)
            if each.scorer == "numeric"
        ]
        has_decimal_commas = any(DECIMAL_COMMA.search(number) for _, number in numbers)
        for row, number in numbers:
            if (has_decimal_commas or row.delimiter == ";") and (unclear := UNCLEAR_NUMBER.fullmatch(number)):
                whole, mark, rest = unclear.groups()
                if has_decimal_commas or mark == ",":
                    raise row.error(
                        f"the number {number!r} could be {whole}{rest} or {whole}.{rest}0. Write one of those."
                    )
                self._warnings.append("The point in a number such as 2.500 is read as a decimal point.")

    def _origin(self, drafts: Sequence[Draft]) -> QuestionFile:
        hidden = tuple({name: None for each in drafts for name in each.row.cells if name not in each.used})
        note = f"The model does not see the column{'s' * (len(hidden) > 1)} {', '.join(hidden)}."
        if not all(map(LABELS.fullmatch, hidden)):
            self._warnings.append(note)
        elif hidden:
            logger.info("%s: %s", self._path.name, note)
        grading = (
            name
            for each in drafts
            for f in GRADING_FIELDS
            for name in each.columns.get(f, ())
            if name in each.used
        )
        warnings = (f"{self._path.name}: {each}" for each in dict.fromkeys(self._warnings))
        return QuestionFile(self._path, tuple(dict.fromkeys(grading)), hidden, tuple(warnings))


def _checked_mapping(columns: Mapping[str, str]) -> dict[str, str]:
    mapping = {}
    for given, column in columns.items():
        name = next((name for name in FIELDS if column_name(given) in FIELDS[name]), column_name(given))
        if name not in FIELDS | OPTIONAL_FIELDS:
            raise SetupError(
                f"There is no field {given!r} to map. Use {', '.join(FIELDS | OPTIONAL_FIELDS)}."
            )
        mapping[name] = ",".join(map(column_name, column.split(",")))
    return mapping


def _plain(value: Any) -> Any:
    """Turn each `Numeral` into an ordinary string, which any serialiser takes."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return (
        [*map(_plain, value)] if isinstance(value, list) else str(value) if isinstance(value, str) else value
    )


def _files(row: Row, shared: Sequence[Path]) -> list[Path]:
    folder, names = row.path.absolute().parent, row.cells.get("files", [])
    if isinstance(names, str):
        is_one = os.path.exists(folder / names.strip())
        names = [names.strip()] if is_one else as_list(names) or re.split("[,;|\n]", names)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise row.error("'files' must be a path or a list of paths.")
    try:
        files = [*_found(names, folder), *shared]
    except SetupError as error:
        raise row.error(error) from None
    if any(row.path.resolve().is_relative_to(file.resolve()) for file in files):
        raise row.error(f"the input files include {row.path.name}, so the agent would get the answers.")
    return list(dict.fromkeys(files))


def _found(names: Iterable[str], folder: Path) -> Iterator[Path]:
    for name in filter(None, map(str.strip, names)):
        is_literal = os.path.exists(folder / name)
        found = [name] if is_literal else sorted(glob.glob(name, root_dir=folder, recursive=True))
        if not found:
            raise SetupError(f"no file matches {name!r}. Paths start at {folder}.")
        yield from (folder / each for each in found)


def distinct(path: Path, questions: Iterable[tuple[Row, Question]]) -> list[Question]:
    found: dict[str, tuple[Row, Question]] = {}
    for row, question in questions:
        if (first := found.setdefault(question.id, (row, question))[0]) is not row:
            raise row.error(f"the id {question.id!r} is on {first.place} too.")
    if not found:
        raise SetupError(f"{path} holds no questions.")
    return [question for _, question in found.values()]
