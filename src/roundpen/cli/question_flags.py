"""The flags that say how to read and grade question sets, which `bench` and `rescore` share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from roundpen.clients.registry import parse_model_name
from roundpen.core.documents import read_text
from roundpen.core.errors import SetupError

MAX_TEXT_FILE = 2**20


@dataclass(frozen=True, kw_only=True)
class QuestionFlags:
    """Each field is a flag."""

    columns: Annotated[
        list[str] | None,
        Option("--map", metavar="FIELD=COLUMN", help="The column that holds a field, as in prompt=problem."),
    ] = None
    prompt_template: Annotated[
        str | None,
        Option(metavar="TEXT|FILE", help="The whole prompt, with {column} for each column's text."),
    ] = None
    inputs: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="PATH", help="A file, folder or glob that every question gets."),
    ] = None
    scorer: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="For every question: exact, numeric, choice, regex, dabench, dabstep, tests, judge or FILE.py:NAME.",
        ),
    ] = None
    judge_model: Annotated[str | None, Option(metavar="NAME", help="The model of the scorer judge.")] = None
    judge_base_url: Annotated[
        str | None, Option(metavar="URL", help="The judge's server, if it is not that of --base-url.")
    ] = None
    judge_api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the judge's key.")
    ] = None
    rubric: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="What the judge is to count as correct.")
    ] = None

    def given(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return the flags as arguments for `load_tasks`. `model` has the flags of the agents' model."""
        return {
            "columns": self._mapping(),
            "prompt_template": self.prompt_template
            and _text_or_file(self.prompt_template, "prompt template"),
            "files": self.inputs or (),
            "scorer": self.scorer,
            "judge": self._judge(model),
        }

    def _mapping(self) -> dict[str, str]:
        mapping: dict[str, str] = {}
        for each in self.columns or ():
            name, equals, column = each.partition("=")
            if not equals or name in mapping:
                raise SetupError(
                    f"--map {each}: give each field once, as FIELD=COLUMN, such as prompt=problem."
                )
            mapping[name] = column
        return mapping

    def _judge(self, model: Mapping[str, Any]) -> object:
        from roundpen.bench import Judge

        if not (name := self.judge_model) and not (
            self.judge_base_url or self.judge_api_key_env or self.rubric
        ):
            return None
        server = {"base_url": self.judge_base_url, "api_key_env": self.judge_api_key_env}
        # As for a fallback model, the agents' server and its key serve any name that is not another provider's.
        url = model.get("base_url")
        if name and url and not self.judge_base_url and parse_model_name(name, base_url=url)[0] == "openai":
            server = {"base_url": url, "api_key_env": self.judge_api_key_env or model.get("api_key_env")}
        table = {key: value for key, value in ({"name": name} | server).items() if value}
        return (
            Judge(table) if self.rubric is None else Judge(table, rubric=_text_or_file(self.rubric, "rubric"))
        )


def _text_or_file(value: str, what: str) -> str:
    """A single word with no placeholder is taken for a file's name, so that a mistyped one is not used as text."""
    path = os.path.expanduser(value)
    is_file = os.path.isfile(path) or (len(value.split()) == 1 and "{" not in value)
    return read_text(Path(path), f"{what} {value}", MAX_TEXT_FILE).strip() if is_file else value


#: The default of a command's parameter `question_flags`.
NO_QUESTION_FLAGS = QuestionFlags()
