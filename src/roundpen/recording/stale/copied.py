"""Telling a figure that the model copied from an earlier output into a call from a constant of its own.

A number counts as copied if an earlier output showed it, and that output no longer does. A short or round number is
often in an output by chance, so it counts only if the output had few numbers, and only where it is no setting.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from roundpen.core.messages import ToolCall
from roundpen.recording.rerun import INCIDENTAL
from roundpen.recording.stale.effects import called, python_in, text_of
from roundpen.runs.figures import Figure
from roundpen.runs.numbers import NumberIndex, literals_in, numbers_in

#: The most numbers that an output may have, to be taken for the source of a number with so many digits.
FEW_NUMBERS = {1: 1, 2: 12}
EVERYDAY = (0, 1, 2, 100)
#: Their short arguments are settings, as all short keyword arguments and subscripts are.
TAKE_SETTINGS = re.compile(
    r"head|tail|sample|n(?:large|smalle)st|round|range|rolling|shift|quantile|percentile|subplots?|seed|default_rng"
)
MASK = "<old figure>"


class _Output(NamedTuple):
    """The numbers that an output no longer shows, and how many it had in all."""

    gone: NumberIndex
    size: int


class OldFigures:
    """The figures that the recorded outputs so far showed, and their new versions do not.

    Those in `given`, which is what the user wrote, are not the data's.
    """

    def __init__(self, given: str) -> None:
        self._given = {abs(number.value) for number in numbers_in(given)}
        self._outputs: list[_Output] = []

    def add(self, recorded: str, now: str) -> None:
        old, still = list(numbers_in(INCIDENTAL.sub("", recorded))), {each.value for each in numbers_in(now)}
        if gone := [number for number in old if number.value not in still]:
            self._outputs.append(_Output(NumberIndex(gone), len({number.start for number in old})))

    def copied_into(self, call: ToolCall) -> list[str]:
        """The old figures in a call, as plain decimals."""
        literals = _literals(call) if self._outputs else ()
        return list(dict.fromkeys(each.text for each in literals if self._is_old(each)))

    def may_be_a_result(self, figure: Figure) -> bool:
        """Whether a typed figure is too exact for a label, and is not the user's."""
        return any(
            _digits(each) > 2 and float(each.text) not in self._given for each in literals_in(figure.text)
        )

    def masked(self, text: str, also: Collection[str]) -> str:
        """A text without the decimals `also`, and without any long figure that is old, as in a comment."""
        values, pieces, done = set(map(float, also)), [], 0
        for each in literals_in(text):
            is_old = float(each.text) in values or (_digits(each) > 2 and self._is_old(each))
            if is_old and each.start >= done and (written := re.match(r"[\d.,]*\d", text[each.start :][:60])):
                pieces += [text[done : each.start], MASK]
                done = each.start + written.end()
        return "".join([*pieces, text[done:]])

    def _is_old(self, literal: Figure) -> bool:
        value, digits = float(literal.text), _digits(literal)
        if value in EVERYDAY or value in self._given:
            return False
        outputs = (each for each in self._outputs if each.size <= FEW_NUMBERS.get(digits, each.size))
        found = filter(None, (output.gone.find(literal) for output in outputs))
        return any(digits > 1 or abs(number.value) == value for number in found)


def _digits(literal: Figure) -> int:
    """A number such as 150 or 1000 is hardly rarer than one of two digits."""
    return 2 if re.fullmatch(r"10+|[1-9]\d0", literal.text) else literal.digits


def _literals(call: ToolCall) -> Iterator[Figure]:
    """The numbers in a call. Of Python, comments, formats and short settings are left out."""
    if not (tree := python_in(call)):
        yield from literals_in(text_of(call))
        return
    nodes = list(ast.walk(tree))
    settings = {each for node in nodes for each in _settings_in(node)}
    specs = (node.format_spec for node in nodes if isinstance(node, ast.FormattedValue) and node.format_spec)
    formats = {each for spec in specs for each in ast.walk(spec)}
    for node in nodes:
        if isinstance(node, ast.Constant) and node not in formats:
            is_setting = node in settings and not isinstance(node.value, str)
            yield from (each for each in literals_in(str(node.value)) if _digits(each) > 2 or not is_setting)


def _settings_in(node: ast.AST) -> list[ast.expr | None]:
    match node:
        case ast.keyword(value=ast.Tuple(elts=values)):
            return [*values]
        case ast.keyword(value=value) | ast.Subscript(slice=value):
            return [value]
        case ast.Slice():
            return [node.lower, node.upper]
        case ast.Call() if TAKE_SETTINGS.fullmatch(called(node)):
            return [*node.args]
    return []
