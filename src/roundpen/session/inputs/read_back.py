"""Reading the tables back from the block that `profile` wrote, which is all that a record knows of its inputs."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

_NAME = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|\S+?"""
_TITLE = re.compile(
    rf"- (?P<label>(?:{_NAME})(?:\[(?:{_NAME})\])?)(?: \(| and \d|: ).*, (?P<width>[\d,]+) columns$", re.M
)
_COLUMN = re.compile(rf"^  ({_NAME}): ([\w-]+)(?:, |$)", re.M)
_COLUMNS_OF_A_TYPE = re.compile(r"^  ([\w-]+) columns: (.*)", re.M)


class Table(NamedTuple):
    """The type of each column, by its name, and the line of code that loads the table."""

    columns: dict[str, str]
    load_line: str | None


def entries_in(message: str) -> list[str]:
    """What a message's block says of each file or table."""
    block = message.partition("\n<inputs>\n")[2].partition("\n</inputs>")[0]
    return re.findall(r"^- .*(?:\n  .*)*", block, re.M)


def tables_in(entries: Iterable[str]) -> dict[str, Table]:
    """The tables whose entries name all their columns, by their labels."""
    tables = {}
    for entry in entries:
        if title := _TITLE.match(entry):
            columns = {_unquoted(name): kind for name, kind in _COLUMN.findall(entry)}
            for kind, names in _COLUMNS_OF_A_TYPE.findall(entry):
                columns |= dict.fromkeys(map(_unquoted, re.findall(rf"({_NAME})(?:, |$)", names)), kind)
            if f"{len(columns):,}" == title["width"]:
                tables[title["label"]] = Table(columns, entry.rpartition("\n  Load: ")[2])
    return tables


def _unquoted(name: str) -> str:
    with suppress(ValueError, SyntaxError):
        if name[0] in "'\"" and not (name.isprintable() and " " not in name and "\\" not in name):
            return str(ast.literal_eval(name))
    return name
