"""Pickles that keep what ordinary ones lose, such as shared objects, array views, open files and the order of sets.

Each value gets a file of its own, which holds two pickles. The first is the value. The second lists the
mutable objects in it, so that a later file can refer to one of them by its position, and not copy it.

Stored checkpoints name this module and its `rebuild_` functions, so neither can be renamed.
"""

from __future__ import annotations

import collections
import copyreg
import functools
import gc
import linecache
import marshal
import operator
import os
import pickle
import struct
import sys
import types
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO

from .array_pickling import ArrayViews, copy_on_write_groups, rejoin_copy_on_write
from .file_pickling import FILE_TYPES, WORKSPACE, reduce_file
from .set_pickling import reduce_set, reduce_set_subclass, reordered

cloudpickle: Any = import_module(".cloudpickle", __package__)  # the host's copy, which travels with the guest

IMMUTABLE = {type(None), bool, int, str, bytes, tuple, range, pickle.PickleBuffer}
IMMUTABLE |= {types.ModuleType, types.BuiltinFunctionType, types.CodeType}
#: Pickle writes these in its own way, without calling `reducer_override`.
BUILT_IN = {float, set, frozenset}
DICT_VIEWS: dict[type, str] = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
DROP_ATTRIBUTES = {("numpy", "ndarray"), ("pandas", "NDFrame"), ("pandas", "Index")}
DROP_ATTRIBUTES |= {("polars", "DataFrame"), ("polars", "Series")}
CACHED_FUNCTION = type(functools.lru_cache(len))


class StandIn:
    """Is pickled in place of a set or a NaN, as its persistent id, and is loaded as that value."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Writer:
    """Pickles the values of one kernel in turn. It changes some of them, so it is for use in a forked process."""

    def __init__(self, namespace: dict[str, Any], workspace: str) -> None:
        self.namespace, self.workspace, self.views = namespace, workspace, ArrayViews()
        #: For each object that has been written, its file's name and its position there.
        self.links: dict[int, object] = {id(namespace): "<namespace>", id(WORKSPACE): "<workspace>"}
        self._written: list[object] = []  # kept alive, so that no other object gets one of their ids

    def write(self, name: str, value: object, file: Any) -> None:
        pickler = Pickler(file, self, name)
        pickler.dump(value)
        parts = list(pickler.parts.values())
        pickler.dump((parts, copy_on_write_groups(parts)))
        self.links.update((id(part), (name, position)) for position, part in enumerate(parts))
        self._written += parts


class Reader:
    """Loads the values that a `Writer` wrote, in the same order."""

    def __init__(self, namespace: dict[str, Any], workspace: str) -> None:
        self.namespace, self.workspace = namespace, workspace
        self.parts: dict[str, list[object]] = {}
        #: The values that hold a set whose order could not be kept.
        self.reordered: list[str] = []
        self._groups: dict[int, Any] = {}

    def read(self, name: str, file: BinaryIO) -> object:
        unpickler = Unpickler(file)
        unpickler.reader = self
        reordered.clear()
        value = unpickler.load()
        if reordered:
            self.reordered.append(name)
        with suppress(EOFError):  # the files of format 1 have no second pickle
            self.parts[name], groups = unpickler.load()
            rejoin_copy_on_write(groups, self._groups)
        return value


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, writer: Writer, name: str) -> None:
        self.parts: dict[int, object] = {}
        parts, links = self.parts, writer.links
        stand_ins: dict[int, StandIn] = {}

        def persistent_id(value: object) -> object:
            kind = type(value)
            # A NaN equals nothing, so lists, dicts and sets find it by its identity alone.
            if kind in IMMUTABLE or ((kind is float or kind is complex) and value == value):
                return None
            link = links.get(id(value))
            if link is None and not _belongs_to_a_library(value):
                parts[id(value)] = value
            if link is None and kind in BUILT_IN:
                return stand_ins.get(id(value)) or stand_ins.setdefault(id(value), StandIn(value))
            return link

        self.persistent_id = persistent_id
        super().__init__(file, protocol=5)
        self._writer, self._name = writer, name
        self.globals_ref[id(writer.namespace)] = writer.namespace

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if isinstance(value, type):
            return super().reducer_override(value)
        if name := _library_instances(kind).get(id(value)):
            return rebuild_library_instance, (kind, name)
        if kind in FILE_TYPES:
            return reduce_file(value, self._writer.workspace)
        if kind in REDUCERS:
            return REDUCERS[kind](value)
        if kind.__module__.startswith("polars."):
            return _with_added_attributes(value, _reduce_polars(value))
        if kind.__module__ == "pandas.core.internals.managers" and kind.__name__ == "SingleBlockManager":
            return kind, (
                *value.blocks,
                *value.axes,
            )  # its own pickle lacks the block that copy-on-write needs
        if kind.__module__ == "matplotlib.cbook" and kind.__name__ == "CallbackRegistry":
            _keep_callbacks(value)
        if issubclass(kind, (set, frozenset)):
            return reduce_set_subclass(value)
        if _is_plain_dict_subclass(kind):
            state = (dict(dict.items(value)), vars(value), getattr(value, "default_factory", None))
            return copyreg.__newobj__, (kind,), state, None, None, rebuild_dict  # type: ignore[attr-defined]
        return _with_added_attributes(value, self._writer.views.reduce(value, self._name))

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        make, arguments, state, *rest = reduced
        if function.__globals__ is self._writer.namespace:
            state[1]["__globals__"] = {}  # it gets the new namespace, and no copies of what it uses
        # cloudpickle would give it cells of its own, though another function may share them.
        return (make, (*arguments[:-1], function.__closure__), state, *rest)


class Unpickler(pickle.Unpickler):
    reader: Reader

    def persistent_load(self, link: Any) -> Any:
        namespace, parts = self.reader.namespace, self.reader.parts
        if type(link) in BUILT_IN:
            return link
        if link == "<namespace>":
            return namespace
        if link == "<workspace>":
            return self.reader.workspace
        name, position = (link, None) if isinstance(link, str) else link  # format 1 links whole variables
        if name not in (namespace if position is None else parts):
            raise pickle.UnpicklingError(f"it shares an object with {name}")
        return namespace[name] if position is None else parts[name][position]


def is_installed(module: object) -> bool:
    """Whether a module came with Python or a package, and is not a file that the agent or its user wrote."""
    path = getattr(module, "__dict__", {}).get("__file__")
    return not isinstance(path, str) or path.startswith(os.path.dirname(os.__file__)) or "-packages/" in path


def _belongs_to_a_library(value: Any) -> bool:
    """Nearly all values share such objects. A link to one would only tie their files together."""
    if isinstance(value, (type, types.FunctionType)):
        return value.__module__ != "__main__"
    if type(value) is float:
        return _module_of_nan(value) is not None
    if type(value) is frozenset:
        return not value  # Python has only one empty frozenset before 3.10
    return isinstance(value, getattr(sys.modules.get("numpy"), "dtype", ()))


def _module_of_nan(value: float) -> object:
    modules = (sys.modules.get(name) for name in ("numpy", "math"))
    return next((module for module in modules if getattr(module, "nan", None) is value), None)


def _reduce_stand_in(stand_in: StandIn) -> Any:
    value = stand_in.value
    if type(value) is not float:
        return reduce_set(value)
    module = _module_of_nan(value)
    return (getattr, (module, "nan")) if module else (rebuild_float, (struct.pack("<d", value),))


def rebuild_float(data: bytes) -> object:
    return struct.unpack("<d", data)[0]


@functools.lru_cache(maxsize=None)
def _drops_attributes(kind: type) -> bool:
    """The pickles of tables and arrays leave out an attribute that a cell has set, as in `df.note = "raw"`."""
    names = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    return bool(kind.__dictoffset__ and names & DROP_ATTRIBUTES)


def _with_added_attributes(value: Any, reduced: Any) -> Any:
    kind: Any = type(value)
    if not _drops_attributes(kind):
        return reduced
    added = {
        name: each
        for name, each in vars(value).items()
        if not hasattr(kind, name) and (name[:1] != "_" or kind.__module__ == "__main__")
    }
    if not added:
        return reduced
    if reduced is NotImplemented:
        reduced = value.__reduce_ex__(5)
    make, arguments, state = (*reduced, None)[:3]
    return make, arguments, (state, added), None, None, rebuild_attributes


def rebuild_attributes(value: Any, both: tuple[Any, dict[str, Any]]) -> None:
    state, added = both
    if state is not None:
        value.__setstate__(state)
    vars(value).update(added)


def _keep_callbacks(registry: Any) -> None:
    """matplotlib pickles only the callbacks that are marked, which leaves a colorbar cut off from its image."""
    for signal, callbacks in registry.callbacks.items():
        if not str(signal).endswith("_event"):  # those belong to a window
            getattr(registry, "_pickled_cids", set()).update(callbacks)


@functools.lru_cache(maxsize=None)
def _library_instances(kind: type) -> dict[int, str]:
    """The instances that a library keeps beside their class, such as `os.environ`, with their names."""
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or not (isinstance(module, types.ModuleType) and is_installed(module)):
        return {}
    return {id(value): name for name, value in vars(module).items() if type(value) is kind}


def rebuild_library_instance(kind: type, name: str) -> object:
    value = getattr(sys.modules[kind.__module__], name)
    if type(value) is not kind:
        raise pickle.UnpicklingError(f"it is part of the state of {kind.__module__}")
    return value


@functools.lru_cache(maxsize=None)
def _is_plain_dict_subclass(kind: type) -> bool:
    """Pickle reads these through methods that they may override, and drops the attributes of a defaultdict."""
    methods = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs__", "__slots__")
    added = [base for base in kind.__mro__ if base not in (collections.defaultdict, dict, object)]
    has_own_way = any(name in vars(base) for base in added for name in methods)
    return issubclass(kind, dict) and bool(kind.__dictoffset__) and not has_own_way


def rebuild_dict(value: Any, state: tuple[dict[Any, Any], dict[str, Any], object]) -> None:
    items, attributes, default_factory = state
    dict.update(value, items)
    vars(value).update(attributes)
    if isinstance(value, collections.defaultdict):
        value.default_factory = default_factory  # type: ignore[assignment]


def _reduce_cell(cell: types.CellType) -> Any:
    """The contents come second, because they may lead back to the cell."""
    try:
        return rebuild_cell, (), (cell.cell_contents,), None, None, rebuild_cell_contents
    except ValueError:
        return rebuild_cell, ()


def rebuild_cell() -> types.CellType:
    return types.CellType()


def rebuild_cell_contents(cell: types.CellType, state: tuple[object]) -> None:
    cell.cell_contents = state[0]


def _reduce_code(code: types.CodeType) -> Any:
    """The source of a cell goes along, so that tracebacks still show its lines. So do sets, in their order."""
    is_from_cell = code.co_filename.startswith("<cell")
    return rebuild_code, (
        marshal.dumps(code),
        linecache.cache.get(code.co_filename) if is_from_cell else None,
        code.co_consts if _has_a_set(code) else (),
    )


def _has_a_set(constant: object) -> bool:
    if isinstance(constant, types.CodeType):
        return any(map(_has_a_set, constant.co_consts))
    return type(constant) is frozenset


def rebuild_code(data: bytes, source: Any, constants: tuple[object, ...] = ()) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = source
    return code.replace(co_consts=constants) if constants else code


def _reduce_dict_view(view: object) -> Any:
    return operator.methodcaller(DICT_VIEWS[type(view)]), tuple(gc.get_referents(view))


def _reduce_cached_function(function: Any) -> Any:
    if function.__module__ != "__main__":
        return NotImplemented
    is_typed = function.cache_parameters()["typed"] if sys.version_info >= (3, 9) else False
    return rebuild_cached_function, (function.__wrapped__, function.cache_info().maxsize, is_typed)


def rebuild_cached_function(function: Any, size: int | None, is_typed: bool) -> object:
    return functools.lru_cache(size, is_typed)(function)


def _reduce_polars(value: Any) -> Any:
    """polars joins a column's chunks in its thread pool, which a forked process lacks. So each goes by itself."""
    polars = sys.modules["polars"]
    if type(value) is polars.DataFrame and value.width:
        return polars.DataFrame, (value.get_columns(),)
    if type(value) is polars.Series and value.n_chunks() > 1:
        return polars.concat, (value.get_chunks(),)
    return NotImplemented


def _refuse(value: object) -> Any:
    raise pickle.PicklingError(f"a {type(value).__name__} cannot be copied")


REDUCERS: dict[type, Any] = {
    StandIn: _reduce_stand_in,
    types.CellType: _reduce_cell,
    types.CodeType: _reduce_code,
    CACHED_FUNCTION: _reduce_cached_function,
    memoryview: _refuse,  # cloudpickle would turn it into bytes
    **dict.fromkeys(DICT_VIEWS, _reduce_dict_view),
}
