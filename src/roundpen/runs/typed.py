"""Recognising a model's own words when they come back, in a result or in an output file."""

import posixpath
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property

from roundpen.core.messages import ToolCall
from roundpen.runs.evidence import FILE_WRITERS, texts_in
from roundpen.runs.figures import STRONG_DIGITS, Figure, figures_in
from roundpen.runs.numbers import Number, numbers_in

#: So many words in a row, in a file and in a call, show that the call typed that part of the file.
PHRASE = 3
PROSE = (".md", ".markdown", ".txt", ".rst", ".html", ".htm")

_WORD = re.compile(r"[^\W_]+(?:\.\d+)?")
_ESCAPE = re.compile(r"\\[nrt]")
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
#: What stands before a number that steers code and is not printed by it, once closed brackets are taken out.
_PARAMETER = re.compile(
    r"""
      \w[ ]?(?:\*\*?|//?|[<>]=?|[=!+-]=)[ ]?$ | \w[ ][-+][ ]$    # an operand
    | \b(?!(?:print|display|write|dumps|append|dict|str|int|float|Series|array)\d*\()
      \w++(?:=?[(\[])[^()\[\]]*$                               # an argument or an index
    | \{[^{}"']*:[<>^+,]*\d*$                                  # a format
    | (?:\b(?:head|tail)[ ]-n?|(?i:limit))[ ]?$ | ^\s*\#         # a number of lines, or a comment
    """,
    re.VERBOSE,
)


class Echoes:
    """Tells whether a result only repeats what was typed before it. Each call comes with its position in the run."""

    def __init__(self, calls: Iterable[tuple[int, ToolCall]]) -> None:
        #: The position at which each number, and each line with a number, was first typed.
        self._numbers: dict[float, int] = {}
        self._lines: dict[str, int] = {}
        # The numbers of a report can come back only once a call names its file. Until then, code that computes one
        # of them is its source.
        unread: dict[str, list[str]] = {}
        for position, call in calls:
            arguments = {name: value for name, value in call.arguments.items() if name != "timeout"}
            text, name = "\n".join(texts_in(arguments)), posixpath.basename(str(arguments.get("path")))
            for line in f"{text}\n{_ESCAPE.sub(chr(10), text)}".splitlines():
                self._lines.setdefault(line.strip(), position)
            if call.name in FILE_WRITERS and name.lower().endswith(PROSE):
                unread.setdefault(name, []).append(text)
                continue
            read = [
                name for name in unread if name in text or re.search(r"\*\.|glob|listdir|grep|cat ", text)
            ]
            for each in [text, *(written for name in read for written in unread.pop(name))]:
                for value in _literals(each, is_code=each is text):
                    self._numbers.setdefault(value, position)
        self._values = sorted(self._numbers)

    def has_line(self, line: str, position: int) -> bool:
        """Whether the line quotes a call, as a traceback does."""
        return self._lines.get(line.strip(), position) < position

    def has_number(self, number: Number, position: int) -> bool:
        """Whether the number was typed, or is a typed one that has been rounded for printing."""
        size = abs(number.value)
        low, high = number.rounding if number.digits >= STRONG_DIGITS else (size, size)
        values = self._values  # the slack is for a number that has been through a float32
        first, last = bisect_left(values, low * (1 - 1e-7)), bisect_right(values, high * (1 + 1e-7))
        return any(self._numbers[value] < position for value in values[first:last])


def _literals(text: str, *, is_code: bool) -> Iterator[float]:
    """The sizes of a text's numbers, in every reading, less the round parameters that all code is full of."""
    text = re.sub(r"(?<=\d)_(?=\d{3})", "", _ESCAPE.sub("  ", text))
    for number in {*numbers_in(text), *numbers_in(text.replace(",", " "))}:
        size, is_round = abs(number.value), len(number.decimal.replace(".", "").strip("0")) < STRONG_DIGITS
        if not (is_code and is_round and _is_parameter(number, text)):
            yield size
        if not is_round and size < 1:  # it may be printed as a percentage
            yield size * 100


def _is_parameter(number: Number, code: str) -> bool:
    """As in `head(10)`, `round(x, 2)`, `* 100` and `count = 0`."""
    before = code[max(0, number.start - 120) : number.start].rpartition("\n")[2].removesuffix("-")
    if number.value == 0 and before.rstrip().endswith("="):
        return True
    return bool(_PARAMETER.search(_BRACKETS.sub("_", _BRACKETS.sub("_", before))))


class TypedText:
    """Finds the parts of a file that were spelled out in calls, whether by a file tool, a shell or a cell."""

    def __init__(self, calls: Iterable[ToolCall]) -> None:
        self._texts = [_ESCAPE.sub(" ", " ".join(texts_in(call.arguments))) for call in calls]

    @cached_property
    def _phrases(self) -> set[tuple[str, ...]]:
        """The phrases in the calls, less those of numbers alone, which a computed table can hold by chance."""
        phrases = {run for text in self._texts for run in _runs(_WORD.findall(text), PHRASE)}
        return {run for run in phrases if not all(word[0].isdigit() for word in run)}

    def figures_in(self, name: str, content: str) -> list[Figure]:
        """The figures of a file's text that a model typed, and that no code computed."""
        words, base = _WORD.findall(content), posixpath.basename(name)
        whole = f" {' '.join(words)} "
        if any(whole in f" {' '.join(_WORD.findall(text))} " for text in self._texts if base in text):
            return figures_in(content)
        firsts = [first for first, run in enumerate(_runs(words, PHRASE)) if run in self._phrases]
        typed = {first + step for first in firsts for step in range(PHRASE)}
        if not any(re.search(r"\d", words[place]) for place in typed):
            return []
        ends = [match.end() for match in _WORD.finditer(content)]
        return [figure for figure in figures_in(content) if bisect_right(ends, figure.start) in typed]


def _runs(words: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(length)), strict=False)
