"""Finding a name or a date that the model copied from an earlier output into a call, such as the best region's.

Code is full of names that the data has too. So a name counts only if a short output showed it as a result, and now
shows another in its place. A date counts if any output showed it, and no longer does.
"""

import ast
import re
from collections.abc import Iterator
from itertools import zip_longest

from roundpen.core.messages import ToolCall
from roundpen.recording.rerun import INCIDENTAL
from roundpen.recording.stale.effects import python_in, text_of

#: The most words that an output may have, to be taken for the source of a name.
FEW_WORDS = 40
#: The same for an output that has no new version to compare it with.
VERY_FEW_WORDS = 4

_DATE = re.compile(r"\b\d{4}-\d\d-\d\d|\b\d{4}-\d\d\b(?!-\d)|\b\d\d?[./]\d\d?[./]\d{4}\b")
_WORD = re.compile(r"\b[^\W\d_][\w-]*")
_QUOTED = re.compile(r"""(?<!\w)(?=(["'])([^"'\n]+)\1)""")


class OldNames:
    """The names and dates that the recorded outputs so far showed, less those in `given`, which the user wrote."""

    def __init__(self, given: str) -> None:
        self._given = {*_WORD.findall(given.lower()), *_DATE.findall(given), "true", "false", "none", "nan"}
        self._old: set[str] = set()

    def add(self, recorded: str, now: str) -> None:
        """A ranking may keep all its names, so those of its first line that has changed count too."""
        recorded, now = INCIDENTAL.sub("", recorded), INCIDENTAL.sub("", now)
        self._old |= {*_DATE.findall(recorded)} - {*_DATE.findall(now)}
        if len(words := _WORD.findall(recorded)) <= FEW_WORDS:
            lines = zip_longest(recorded.splitlines(), now.splitlines(), fillvalue="")
            replaced = ({*_WORD.findall(old)} - {*_WORD.findall(new)} for old, new in lines)
            self._old.update({*words} - {*_WORD.findall(now)}, next(filter(None, replaced), ()))

    def add_unrepeated(self, recorded: str, code: str) -> None:
        """For an output that has no new version. A list in it is more likely one of columns than a result."""
        if len({*_WORD.findall(recorded)} - {*_WORD.findall(code)}) <= VERY_FEW_WORDS and "[" not in recorded:
            self._old |= {*_names_and_dates(recorded)} - {*_names_and_dates(code)}

    def copied_into(self, call: ToolCall) -> list[str]:
        found = (each for each in _candidates(call) if each in self._old) if self._old else ()
        return list(dict.fromkeys(each for each in found if each.lower() not in self._given))


def _names_and_dates(text: str) -> list[str]:
    return [*_WORD.findall(text), *_DATE.findall(text)]


def _candidates(call: ToolCall) -> Iterator[str]:
    """Of a call's strings, the dates, the words with a capital, and each word that is a string by itself."""
    tree = python_in(call)
    values = (
        (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)) if tree else [text_of(call)]
    )
    for text in (each for each in values if isinstance(each, str)):
        yield from _DATE.findall(text)
        yield from (word for word in _WORD.findall(text) if word[0].isupper() and word[1:])
        yield from (each for each in (text, *(quoted for _, quoted in _QUOTED.findall(text))) if each[1:])
