"""What a run's statements have made so far, and which of them changed each thing."""

import ast
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from roundpen.recording.script.steps import Statement, Step

FILE_NAME = re.compile(r"(?<![\w*.-])[\w.-]*\w\.[A-Za-z]\w{0,7}\b")

T = TypeVar("T")
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(eq=False)
class Value:
    """Something that statements can change. An "object" came from a call that is not known to copy.

    `name` is a library's dotted name, and `code` the definition of a function or class of the run's own.
    """

    kind: Literal["data", "object", "stream", "file", "figure", "library", "code"] = "data"
    name: str = ""
    code: Function | ast.ClassDef | None = None
    parts: set["Value"] = field(default_factory=set)
    changed_by: list[Statement] = field(default_factory=list)


Values = frozenset[Value]
NOTHING: Values = frozenset()


@dataclass(frozen=True)
class Variable:
    values: Values = NOTHING
    bound_by: frozenset[Statement] = frozenset()


class State:
    """What the statements so far have made, and the notes on what the current one reads and changes."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.variables: dict[str, Variable] = {}
        self.files = {name: Value("file") for path in paths for name in path.split("/")}
        #: A file whose name the code computes. Whatever changes it is kept.
        self.any_file = Value("file")
        self.settings, self.chance = Value(), Value()
        self.figure = self.last_figure = Value("figure")
        self.step = Step("setup", [])
        self.statement = Statement("")
        #: The data that each statement works on, and the data that this was made from.
        self.sources: dict[Statement, set[Value]] = defaultdict(set)
        #: The path or the command by which each statement has written a whole file.
        self._replaced: dict[Statement, str] = {}

    def begin(self, statement: Statement) -> None:
        self.statement = statement
        self.read([self.settings])

    def read(self, values: Iterable[Value]) -> None:
        for value in reachable(values):
            self.statement.needs.update(value.changed_by)

    def change(self, values: Iterable[Value]) -> None:
        """A statement that failed is no one's need. It is kept only if the outputs differ without it."""
        for value in () if self.statement.has_failed else values:
            changed_by = (self.settings if value.kind == "library" else value).changed_by
            if changed_by[-1:] != [self.statement]:
                changed_by.append(self.statement)

    def file(self, path: str) -> Value:
        """Files are told apart by their last name alone, since code puts paths together in many ways."""
        return self.files.setdefault(posixpath.basename(path.rstrip("/")), Value("file"))

    def files_in(self, text: str) -> Values:
        whole = posixpath.basename(text.rstrip("/"))
        names = [whole] if whole in self.files else FILE_NAME.findall(text)
        return frozenset(map(self.file, names))

    @property
    def all_files(self) -> list[Value]:
        """What code may read if it does not name its files. That is hardly ever a figure which the kernel saved."""
        return [file for name, file in self.files.items() if not re.match(r"figure-\d+\.", name)]

    def replace(self, files: Iterable[Value], how: str) -> None:
        """Write these files anew. Statements that wrote them by the same path or command are no longer needed."""
        if not self.statement.has_failed:
            how = posixpath.normpath(how.removeprefix("/workspace/"))
            for file in files:
                file.changed_by = [each for each in file.changed_by if self._replaced.get(each) != how]
            self._replaced[self.statement] = how

    def change_folder(self) -> None:
        """From here on, the same path may be another file."""
        self._replaced.clear()


def union(sets: Iterable[Values]) -> Values:
    return NOTHING.union(*sets)


def of_kind(values: Iterable[Value], *kinds: str) -> Values:
    return frozenset(value for value in values if value.kind in kinds)


def closure(items: Iterable[T], links: Callable[[T], Iterable[T]]) -> frozenset[T]:
    """These items, and all that their links lead to."""
    found, pending = set(), list(items)
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += links(item)
    return frozenset(found)


def reachable(values: Iterable[Value]) -> Values:
    return closure(values, lambda value: value.parts)


def items_of(values: Values) -> Values:
    """What an item or an attribute of these values may be."""
    found = reachable(values)
    return found - of_kind(found, "stream")
