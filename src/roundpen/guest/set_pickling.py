"""Pickling sets so that they keep their order.

All kernels hash alike. But a set's order also depends on the size of its hash table, and on which of two
colliding items came first. So the slot of each item is saved with it.

Stored checkpoints name this module and its `rebuild_` functions, so neither can be renamed.
"""

from __future__ import annotations

import ctypes
import operator
import sys
from typing import Any

#: CPython puts this number plus N in slot N of a table.
PLACEHOLDER = 0x1F3D5 << 40
#: CPython resizes a set to over four times its length, or to over twice if it is longer than this.
LARGE = 50_000
#: A frozenset with up to this many items is built in this many orders, in search of one that fits.
SMALL, ATTEMPTS = 64, 500

#: The length of each set that was loaded in another order than it had.
reordered: list[int] = []


class SetObject(ctypes.Structure):
    """CPython's `PySetObject`, after its header. `finger` is the slot at which `pop()` starts to look."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]

    @classmethod
    def of(cls, value: object) -> SetObject:
        return cls.from_address(id(value) + object.__basicsize__)


def reduce_set(value: Any) -> Any:
    """The items of a set come second, because they may lead back to it."""
    state = list(value), _layout_of(value)
    if type(value) is frozenset:
        return rebuild_frozenset, state
    return set, (), state, None, None, rebuild_set


def rebuild_set(value: set[Any], state: tuple[list[Any], Any]) -> None:
    items, layout = state
    if layout:
        _lay_out(value, items, *layout)
    if not _has_order(value, items):
        value.clear()
        value.update(items)
        _check_order(value, items)
    elif layout:
        SetObject.of(value).finger = layout[-1]


def rebuild_frozenset(items: list[Any], layout: Any) -> frozenset[Any]:
    """A frozenset cannot be filled slot by slot, so the ways in which it may have been built are tried."""
    # Python would rebuild a function's frozenset whose strings are not interned.
    items = [sys.intern(item) if type(item) is str else item for item in items]
    value = frozenset(items)
    if layout and not _has_order(value, items):
        laid_out: set[Any] = set()
        _lay_out(laid_out, items, *layout)
        if _has_order(copy := frozenset(laid_out), items):
            return copy
        from random import Random

        dice = Random(0)
        for _ in range(ATTEMPTS if len(items) <= SMALL else 0):
            if _has_order(copy := frozenset(dice.sample(items, len(items))), items):
                return copy
    _check_order(value, items)
    return value


def reduce_set_subclass(value: Any) -> Any:
    """A subclass is built from its items as pickle would build it. Its order is only checked."""
    kind: Any = type(value)
    if kind.__reduce__ not in (set.__reduce__, frozenset.__reduce__):
        return NotImplemented
    if kind.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    _, (items,), state = value.__reduce__()
    return rebuild_set_subclass, (kind, items), state


def rebuild_set_subclass(kind: Any, items: list[Any]) -> object:
    value = kind(items)
    _check_order(value, items)
    return value


def _layout_of(value: Any) -> tuple[int, list[int], list[int], int] | None:
    """The table's size, the slots of the items, the slots of items that were removed, and the finger."""
    if sys.implementation.name != "cpython" or (header := SetObject.of(value)).used != len(value):
        return None
    size = header.mask + 1
    words = (ctypes.c_ssize_t * (2 * size)).from_address(header.table)[:]
    hashes = words[1::2]  # each slot has an item's address and its hash, which is -1 once it is removed
    taken = [slot for slot, address in enumerate(words[::2]) if address]
    slots, removed = ([slot for slot in taken if (hashes[slot] == -1) is gone] for gone in (False, True))
    return size, slots, removed, header.finger


def _lay_out(
    value: set[Any], items: list[Any], size: int, slots: list[int], removed: list[int], _: int
) -> None:
    """Put a placeholder in every slot that was taken. An item then gets the one slot that is freed for it.

    Python 3.9 alone does not reuse freed slots, so there a set may come out in another order.
    """
    placeholders = [PLACEHOLDER + slot for slot in (*slots, *removed)]
    if size > 8:  # removing most of a set resizes its table, by the number of items that are left
        left = size // (4 if size // 8 > LARGE else 8)
        padding = range(3 * left - 1)
        value.update(dict.fromkeys([*placeholders[:left], *padding]))
        value.difference_update(padding)
    value.update(placeholders)
    for item, placeholder in zip(items, placeholders):
        value.discard(placeholder)
        value.add(item)
    for placeholder in placeholders[len(items) :]:
        value.discard(placeholder)


def _has_order(value: Any, items: list[Any]) -> bool:
    return len(value) == len(items) and all(map(operator.is_, value, items))


def _check_order(value: Any, items: list[Any]) -> None:
    """Libraries keep sets of their own objects, which are hashed by address. Nothing can rely on their order."""
    kinds: set[Any] = set(map(type, items))
    is_internal = any(
        kind.__hash__ is object.__hash__ and kind.__module__ not in ("builtins", "__main__") for kind in kinds
    )
    if not (is_internal or _has_order(value, items)):
        reordered.append(len(items))
