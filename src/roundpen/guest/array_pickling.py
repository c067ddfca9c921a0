"""Pickling numpy arrays so that those which share memory still do when they are loaded.

Stored checkpoints name this module and `rebuild_view`, so neither can be renamed.
"""

from __future__ import annotations

import array as arrays
import collections
import pickle
import sys
from typing import Any, Container

#: How a pandas block, and an index, join the record of those who use the same memory.
JOIN = {"refs": "add_reference", "_references": "add_index_reference"}


class ArrayViews:
    """Writes a view as a position in the array or buffer that owns its memory."""

    def __init__(self) -> None:
        self._users: dict[int, set[int]] = collections.defaultdict(set)  # the arrays on each owner
        self._copied: list[tuple[int, str]] = []
        self._borrowed: list[tuple[object, str]] = []  # the owners that are not arrays

    def copied(self, written: Container[int]) -> list[str]:
        """The variables with an array that shares its memory, and that could only be written as a copy.

        `written` has the ids of all the objects that were written.
        """
        names = [name for owner, name in self._copied if len(self._users[owner]) > 1]
        names += [name for owner, name in self._borrowed if id(owner) in written]
        return list(dict.fromkeys(names))

    def reduce(self, array: Any, variable: str) -> Any:
        numpy: Any = sys.modules.get("numpy")
        if not issubclass(type(array), getattr(numpy, "ndarray", ())):
            return NotImplemented
        if isinstance(array, numpy.memmap) and array.mode in ("r+", "w+"):
            raise pickle.PicklingError("it is mapped to a file")
        owner, base = array, array.base
        while base is not None:  # as_strided puts an object that is no array in between
            owner, base = base if isinstance(base, numpy.ndarray) else owner, getattr(base, "base", None)
        self._users[id(owner)].add(id(array))
        buffer = owner.base.obj if isinstance(owner.base, memoryview) else owner.base
        if type(buffer) in (bytearray, arrays.array) and type(array) is numpy.ndarray and array.size:
            return _reduce_view(array, buffer, numpy.frombuffer(buffer, "u1"))
        if buffer is not None:
            self._borrowed.append((buffer, variable))
        if owner is array or not array.size:
            return NotImplemented
        # Pickle keeps the layout in memory of such an owner, and of no other.
        is_kept = owner.flags.forc and owner.dtype.isnative and owner.dtype.kind != "T"
        if not (is_kept and type(array) is type(owner) is numpy.ndarray):
            self._copied.append((id(owner), variable))
            return NotImplemented
        return _reduce_view(array, owner, owner)


def _reduce_view(array: Any, owner: object, whole: Any) -> Any:
    """`whole` is an array of all the owner's memory."""
    offset = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    return rebuild_view, (owner, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def rebuild_view(owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    import numpy

    if not isinstance(owner, numpy.ndarray):
        owner = numpy.frombuffer(owner, "u1")  # which keeps the buffer from being resized under the view
    view = numpy.ndarray(shape, dtype, owner, offset, strides)
    view.flags.writeable = is_writable and view.flags.writeable
    return view


def copy_on_write_groups(parts: list[Any]) -> list[tuple[Any, str, int]]:
    """The pandas blocks and indexes among `parts`. Those with the same number use the same memory.

    pandas copies shared memory before it writes there, but its pickles do not say what is shared. Without
    this, a write to one loaded table would show in another.
    """
    blocks = sys.modules.get("pandas.core.internals.blocks")
    if blocks is None:
        return []
    index = sys.modules["pandas"].Index
    records = [
        (part, "refs", getattr(part, "refs", None)) for part in parts if isinstance(part, blocks.Block)
    ]
    records += [
        (part, "_references", vars(part).get("_references")) for part in parts if isinstance(part, index)
    ]
    return [(part, attribute, id(record)) for part, attribute, record in records if record is not None]


def rejoin_copy_on_write(groups: list[tuple[Any, str, int]], records: dict[int, Any]) -> None:
    for part, attribute, number in groups:
        if records.get(number) is None:
            records[number] = getattr(part, attribute)
        elif getattr(part, attribute) is not records[number]:
            setattr(part, attribute, records[number])
            getattr(records[number], JOIN[attribute])(part)
