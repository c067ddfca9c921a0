"""Choosing a script's statements: those that the outputs need, and those that print the figures of the answer."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from roundpen.recording.script.dependencies.state import closure
from roundpen.recording.script.dependencies.tracer import find_needs
from roundpen.recording.script.steps import Statement, Step
from roundpen.runs.figures import Figure, figures_in
from roundpen.runs.numbers import NumberIndex, numbers_in
from roundpen.tools.code import SILENT_CELL

#: What a model prints to get to know its data.
INSPECTIONS = frozenset(
    {"head", "tail", "info", "describe", "dtypes", "columns", "shape", "sample", "glimpse"}
)
SILENT = (f"[{SILENT_CELL}]", "(no output)")


@dataclass(frozen=True)
class Selection:
    """The statements of a script. Those in `printed` show their value, if they are a cell's last expression.

    The script has to print `figures` and `words`, as the run did. With `is_exact`, it shows pictures and tables
    through the kernel's own code, which is long.
    """

    statements: frozenset[Statement]
    printed: frozenset[Statement] = frozenset()
    figures: Sequence[Figure] = field(default=(), compare=False)
    words: Sequence[str] = field(default=(), compare=False)
    is_exact: bool = False

    def of(self, step: Step) -> list[Statement]:
        return [each for each in step.statements if each in self.statements]

    def with_whole(self, steps: Sequence[Step]) -> "Selection":
        """These steps too, with every statement that ran."""
        statements = [each for step in steps for each in (*step.statements, step.save_figures) if each]
        printed = statements if self.figures or self.words else []
        return replace(
            self, statements=self.statements | _with_needs(statements), printed=self.printed.union(printed)
        )

    def not_printed(self, output: str) -> list[str]:
        """What the script had to print, and is not in its output."""
        numbers = NumberIndex(numbers_in(output))
        missing = [figure.text for figure in self.figures if not numbers.find(figure)]
        return missing + sorted({*self.words} - _words_in(output))


def for_outputs(steps: Sequence[Step], outputs: Sequence[str], inputs: Sequence[str]) -> Selection:
    return Selection(_with_needs(find_needs(steps, outputs, inputs)))


def for_answer(needed: Selection, steps: Sequence[Step], answer: str, *, has_outputs: bool) -> Selection:
    """Add the steps that print the answer's figures, for a run in which code made no output."""
    printing = [step for step in steps if _printing(step) and step.output not in SILENT]
    sources, words = dict(_sources(figures_in(answer), printing)), set[str]()
    if printing and not (has_outputs or sources):
        # An answer such as "North" comes from the last thing that was printed.
        last = max(reversed(printing), key=_shows_a_result)
        sources, words = {last: []}, _words_in(last.output) & _words_in(answer)
    printed = frozenset(each for step in sources for each in _results(step) or _printing(step))
    figures = [figure for found in sources.values() for figure in found]
    return Selection(needed.statements | _with_needs(printed), printed, figures, sorted(words))


def with_results_printed(needed: Selection, steps: Sequence[Step], answer: str) -> Selection:
    """Add no step, but have each one that is kept print its part of the answer."""
    kept = [step for step in steps if not all(each.is_import for each in needed.of(step))]
    printed = frozenset(each for step, _ in _sources(figures_in(answer), kept) for each in _results(step))
    return Selection(needed.statements | _with_needs(printed), printed)


def _sources(figures: Sequence[Figure], steps: Sequence[Step]) -> Iterator[tuple[Step, list[Figure]]]:
    """A few steps that show the figures between them. Later ones win, as a model looks around before it works."""
    shown = {step: _shown_by(step, figures) for step in reversed(steps)}
    left = set(figures)

    def merit(step: Step) -> tuple[bool, bool, int]:
        found = left & shown[step]
        return bool(found), _shows_a_result(step), len(found)

    while shown and (found := left & shown[best := max(shown, key=merit)]):
        yield best, sorted(found, key=lambda figure: figure.start)
        left -= found


def _shown_by(step: Step, figures: Sequence[Figure]) -> set[Figure]:
    """A figure that stands in the step's own code was not computed there."""
    output = step.output.partition("Traceback (most recent call last):")[0]
    printed = NumberIndex(numbers_in(output))
    typed = NumberIndex(numbers_in("\n".join(each.source for each in step.statements)))
    return {each for each in figures if printed.find(each) and (each.is_weak or not typed.find(each))}


def _shows_a_result(step: Step) -> bool:
    return not step.has_failed and bool(_results(step))


def _words_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _printing(step: Step) -> list[Statement]:
    return [each for each in step.statements if each.prints and not each.has_failed]


def _results(step: Step) -> list[Statement]:
    return [each for each in _printing(step) if not _inspects(each)]


def _inspects(statement: Statement) -> bool:
    nodes = ast.walk(statement.node or ast.Pass())
    return any(isinstance(node, ast.Attribute) and node.attr in INSPECTIONS for node in nodes)


def _with_needs(statements: Iterable[Statement]) -> frozenset[Statement]:
    return closure(statements, lambda statement: statement.needs)
