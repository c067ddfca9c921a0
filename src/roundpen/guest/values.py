"""Values that cross between the host and a kernel, as data and never as pickles. Both sides use this module.

An encoded value is the length of a JSON tree, that tree, and the parts that it refers to by their place: bytes,
arrays as `.npy`, and tables as Arrow. In the tree, every value but a JSON scalar is `[kind, contents]`.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import io
import json
import os
import struct
import sys
from importlib import import_module
from pathlib import Path, PurePath

from . import tables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .repl import Repl

LENGTH = struct.Struct("<Q")
ALIGNMENT = 64  # at which Arrow and numpy read a part without copying it
CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
COLUMNS_NAMED = 40
WHAT_CROSSES = "numbers, text, bytes, dates, lists, dicts, numpy arrays, and pandas, Polars and Arrow tables"


class NotData(Exception):
    """A value, or a part of one, cannot be encoded."""


class Fields(dict):  # type: ignore[type-arg]
    """An object of the host, such as a pydantic model, in a kernel: a dict whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}. The fields are: {', '.join(map(str, self))}.")
        return self[name]


def encode(value: object, convert: Callable[[Any], Any] | None = None) -> list[Any]:
    """Return the pieces of an encoded value, as buffers to write one after another.

    `convert` gets each part that is not data, and returns data in its place.
    """
    encoder = Encoder(convert)
    try:
        tree = json.dumps(encoder.tree(value)).encode()
    except RecursionError:
        raise NotData("it contains itself, or is nested too deep") from None
    except ImportError as error:
        raise NotData(f"that needs {error.name}, which is not installed") from None
    tree += b" " * (-(LENGTH.size + len(tree)) % ALIGNMENT)
    return [LENGTH.pack(len(tree)) + tree, *encoder.parts]


def decode(data: Any, *, is_trusted: bool) -> Any:
    """Return the value in a buffer. Damaged data raises any kind of exception."""
    view = memoryview(data)
    end = LENGTH.size + LENGTH.unpack(view[: LENGTH.size])[0]
    return Decoder(view[end:], is_trusted).value(json.loads(bytes(view[LENGTH.size : end])))


class Encoder:
    def __init__(self, convert: Callable[[Any], Any] | None) -> None:
        self.parts: list[Any] = []
        self._size, self._convert = 0, convert

    def part(self, buffer: Any) -> list[int]:
        """Add a part, and return its place."""
        start, size = self._size, memoryview(buffer).nbytes
        self.parts += [buffer, bytes(-size % ALIGNMENT)]
        self._size += size + -size % ALIGNMENT
        return [start, size]

    def tree(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        library = _library_of(kind)
        if library and (
            tree := self._numpy(value) if library == "numpy" else tables.encode(self, library, value)
        ):
            return tree
        for name, container in CONTAINERS.items():
            if isinstance(value, container):
                return [name, [self.tree(each) for each in value]]
        if isinstance(value, dict):
            return [
                "fields" if kind is Fields else "dict",
                [[self.tree(key), self.tree(each)] for key, each in value.items()],
            ]
        if isinstance(value, (bytes, bytearray)):
            return ["bytes", self.part(value)]
        if isinstance(value, datetime.datetime):
            return ["datetime", [value.isoformat(), getattr(value.tzinfo, "key", None)]]
        for name, (scalar, write, _) in SCALARS.items():
            if isinstance(value, scalar):
                return [name, write(value)]
        if self._convert and (converted := self._convert(value)) is not value:
            return self.tree(converted)
        raise NotData(f"a {kind.__name__} is not data. These are: {WHAT_CROSSES}")

    def _numpy(self, value: Any) -> Any:
        numpy = sys.modules["numpy"]
        if isinstance(value, numpy.ma.MaskedArray):
            return ["masked", self.tree([value.data, numpy.ma.getmaskarray(value), value.fill_value])]
        if not isinstance(value, (numpy.ndarray, numpy.generic)):
            return None
        if value.dtype.hasobject:
            return ["objects", [list(value.shape), [self.tree(each) for each in value.ravel().tolist()]]]
        numpy.save(file := io.BytesIO(), value, allow_pickle=False)
        return ["array" if isinstance(value, numpy.ndarray) else "number", self.part(file.getbuffer())]


class Decoder:
    def __init__(self, parts: memoryview, is_trusted: bool) -> None:
        self._parts, self.is_trusted = parts, is_trusted
        self._unread = len(parts)

    def part(self, place: list[int]) -> memoryview:
        part = self._parts[place[0] : place[0] + place[1]]
        self._unread -= len(part)
        if len(part) != place[1] or self._unread < 0:  # a part that is used many times would fill the memory
            raise ValueError("a part is missing")
        return part

    def value(self, tree: Any) -> Any:
        if not isinstance(tree, list):
            return tree
        kind, contents = tree
        if kind in CONTAINERS:
            return CONTAINERS[kind](map(self.value, contents))
        if kind in SCALARS:
            return SCALARS[kind][2](contents)
        if kind in ("dict", "fields"):
            items = {self.value(key): self.value(each) for key, each in contents}
            return Fields(items) if kind == "fields" and self.is_trusted else items
        if kind == "bytes":
            return bytes(self.part(contents))
        if kind == "datetime":
            moment = datetime.datetime.fromisoformat(contents[0])
            return (
                moment.astimezone(import_module("zoneinfo").ZoneInfo(contents[1])) if contents[1] else moment
            )
        if kind in ("array", "number", "objects", "masked"):
            return self._numpy(kind, contents)
        return tables.decode(self, kind, contents)

    def _numpy(self, kind: str, contents: Any) -> Any:
        import numpy

        if kind == "masked":
            data, mask, fill_value = self.value(contents)
            return numpy.ma.MaskedArray(data, mask, fill_value=fill_value)
        if kind == "objects":
            return numpy.fromiter(map(self.value, contents[1]), object).reshape(contents[0])
        array = numpy.lib.format.read_array(io.BytesIO(self.part(contents)), allow_pickle=False)
        return array if kind == "array" else array[()]


LIBRARIES = ("pandas", "polars", "pyarrow", "numpy")
#: For each kind, its type, a function to JSON, and one back.
SCALARS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "complex": (complex, repr, complex),
    "path": (PurePath, str, Path),
}


@functools.lru_cache(maxsize=256)
def _library_of(kind: Any) -> str | None:
    return next((name for name in LIBRARIES if any(_is_from(each, name) for each in kind.__mro__)), None)


def _is_from(kind: type, library: str) -> bool:
    return kind.__module__.partition(".")[0] == library


def set_variables(repl: Repl, request: dict[str, Any]) -> None:
    """In the kernel, define the variables that a file holds as a dict, and remove the file."""
    with open(request["path"], "rb", buffering=0) as file:
        os.remove(request["path"])
        repl.namespace.update(decode(file.read(), is_trusted=True))


def get_variable(repl: Repl, request: dict[str, Any]) -> dict[str, Any]:
    """In the kernel, write a variable to a file, or say why it cannot be."""
    if request["name"] not in repl.namespace:
        return {"known": sorted(list_variables(repl, request))}
    try:
        pieces = encode(repl.namespace[request["name"]])
    except NotData as error:
        return {"refused": str(error)}
    with open(request["path"], "wb") as file:
        file.writelines(pieces)
    return {}


def discard(repl: Repl, request: dict[str, Any]) -> None:
    os.remove(request["path"])


def list_variables(repl: Repl, request: dict[str, Any]) -> dict[str, str]:
    """In the kernel, describe each variable that is not a module."""
    return {
        name: describe(value)
        for name, value in list(repl.namespace.items())
        if isinstance(name, str) and name[:1] != "_" and not isinstance(value, type(sys))
    }


def describe(value: Any) -> str:
    """A value's type and size, without its contents."""
    kind = type(value)
    library = next((name for name in LIBRARIES if _is_from(kind, name)), None)
    if library and kind.__name__ == "DataFrame":
        columns = [f"{name!r} ({dtype})" for name, dtype in zip(value.columns[:COLUMNS_NAMED], value.dtypes)]
        more = ", ..." * (len(value.columns) > COLUMNS_NAMED)
        return f"{library} DataFrame of {len(value):,} rows: {', '.join(columns)}{more}"
    if library and kind.__name__ in ("Series", "Table", "ndarray"):
        return f"{library} {kind.__name__} of shape {tuple(value.shape)}"
    if kind in (str, bytes, dict, *CONTAINERS.values()):
        return f"{kind.__name__} of length {len(value)}"
    return kind.__name__
