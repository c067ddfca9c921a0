"""What the parts of the profiler hand to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import IO, Any, Callable, Iterable


class Unreadable(Exception):
    """A reason why a table has no load line. The message holds no value from the file."""


@dataclass
class Source:
    """A file, or a member of an archive."""

    path: str  # of the input that holds it
    name: str
    suffix: str
    size: int | None  # None if it is unknown without unpacking all of it
    open: Callable[[], IO[bytes]]
    opener: str = ""  # code that opens it, if a path is not enough
    encoding: str | None = None
    is_on_host: bool = False  # so that only `open` can read it

    @property
    def code(self) -> str:
        return self.opener or repr(self.path)


@dataclass(frozen=True)
class Note:
    """A trap or a doubt. Only `examples` may hold values from the file, so that they can be left out."""

    text: str
    examples: str = ""
    column: str | None = None


@dataclass
class Table:
    """A table that has been found, and the call that reads it."""

    #: The start of the call, without its options or its closing bracket. It follows `setup`, if there is any.
    call: str
    options: dict[str, str] = field(default_factory=dict)
    setup: str = ""
    #: Methods that are called on the result, to drop rows and columns that are not data.
    trim: str = ""
    #: Pieces of the code, and what stands for each when the code is run on a sample. `sample` is its variable.
    stand_ins: dict[str, str] = field(default_factory=dict)
    sample: Any = None
    #: The cells as they are stored, for a reader that guesses types. Such a reader takes `dtype`.
    cells: list[list[Any]] | None = None
    part: str = ""  # a sheet, a database's table or a JSON key
    is_sampled: bool = False
    has_end: bool = True  # whether the sample includes the last rows, where totals would be
    rows: int | None = None  # in the whole of a sampled table, if that is known
    is_estimate: bool = False
    #: Whether the column names are surely names, and not a first row of values.
    has_sure_names: bool = True
    notes: list[Note] = field(default_factory=list)


def quoted(values: Iterable[Any], limit: int = 3, width: int = 40) -> str:
    """The first few distinct values, as short Python literals."""
    texts = list(dict.fromkeys(map(str, values)))
    shown = [repr(text[:width] + "..." * (len(text) > width)) for text in texts[:limit]]
    return ", ".join(shown + ["..."] * (len(texts) > limit))
