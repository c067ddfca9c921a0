"""Copying a kernel's variables to files and back, for forks and checkpoints.

Each variable is a pickle of its own, named by its hash: one that cannot be copied costs only itself, and one
that has not changed need not travel again. Variables that refer to each other still do afterwards.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

cloudpickle: Any = import_module(".cloudpickle", __package__)  # the host's copy, which travels with the guest

NAMESPACE = "<namespace>"
PYTHON = "{}.{}".format(*sys.version_info)


class TooLarge(Exception):
    pass


class HashingFile:
    def __init__(self, file: BinaryIO, limit: int) -> None:
        self.hash, self.size = hashlib.sha256(), 0
        self._file, self._limit = file, limit

    def write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        self.size += len(data)
        if self.size > self._limit:
            raise TooLarge("it is over the size limit")
        self.hash.update(data)
        self._file.write(data)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: HashingFile, namespace: dict[str, Any], names: dict[int, str]) -> None:
        self.persistent_id = lambda value: names.get(id(value))
        super().__init__(file, protocol=5)
        self._namespace = self.globals_ref[id(namespace)] = namespace

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and value.__globals__ is self._namespace:
            reduced[2][1]["__globals__"] = {}  # it gets the new namespace, not copies of what it uses
        return reduced


class Unpickler(pickle.Unpickler):
    namespace: dict[str, Any]

    def persistent_load(self, name: str) -> Any:
        if name == NAMESPACE:
            return self.namespace
        if name not in self.namespace:
            raise pickle.UnpicklingError(f"it refers to {name}, which was not copied")
        return self.namespace[name]


def save(repl: Any, request: dict[str, Any]) -> dict[str, Any]:
    namespace, folder, max_bytes = repl.namespace, request["folder"], request["max_bytes"]
    os.makedirs(folder, exist_ok=True)
    names = {id(namespace): NAMESPACE}
    files: dict[str, str] = {}
    skipped: dict[str, str] = {}
    partial = os.path.join(folder, "partial")
    for name, value in list(namespace.items()):
        if not isinstance(name, str) or name.startswith("__"):
            continue
        try:
            with open(partial, "wb") as raw:
                file = HashingFile(raw, max_bytes)
                Pickler(file, namespace, names).dump(value)
        except Exception as error:
            skipped[name] = _reason(error)
            continue
        files[name] = file.hash.hexdigest()
        os.replace(partial, os.path.join(folder, files[name]))
        max_bytes -= file.size
        if not isinstance(value, (type(None), bool, int, float, str, bytes, tuple)):
            names.setdefault(id(value), name)
    for stale in set(os.listdir(folder)) - set(files.values()):
        os.remove(os.path.join(folder, stale))
    return {"python": PYTHON, "files": files, "skipped": skipped, "submodules": _submodules(namespace)}


def load(repl: Any, request: dict[str, Any]) -> dict[str, str]:
    """Returns the variables that did not arrive, each with the reason."""
    namespace, folder, saved = repl.namespace, request["folder"], request["saved"]
    if saved["python"] != PYTHON:
        return dict.fromkeys(saved["files"], f"it is from Python {saved['python']}, and this is {PYTHON}")
    for module in saved["submodules"]:
        with suppress(Exception):
            import_module(module)
    skipped = {}
    for name, digest in saved["files"].items():
        try:
            with open(os.path.join(folder, digest), "rb") as file:
                unpickler = Unpickler(file)
                unpickler.namespace = namespace
                namespace[name] = unpickler.load()
        except Exception as error:
            skipped[name] = _reason(error)
    for digest in set(saved["files"].values()) & set(os.listdir(folder) if saved["files"] else ()):
        os.remove(os.path.join(folder, digest))
    return skipped


def working_folder(repl: Any, request: dict[str, Any]) -> str:
    return os.getcwd()


def list_imports(repl: Any, request: dict[str, Any]) -> list[str]:
    """The installed modules that cells have imported."""
    modules = [value for value in list(repl.namespace.values()) if isinstance(value, ModuleType)]
    return [m.__name__ for m in modules if not str(vars(m).get("__file__")).startswith(repl.workspace)]


def import_modules(repl: Any, request: dict[str, Any]) -> None:
    for name in request["names"]:
        with suppress(Exception):
            import_module(name)


def _submodules(namespace: dict[str, Any]) -> list[str]:
    """`import a.b` binds only `a`, and a pickle of `a` would not bring `a.b` back."""
    bound = {
        name for name, value in namespace.items() if isinstance(value, ModuleType) and value.__name__ == name
    }
    return [name for name in list(sys.modules) if "._" not in name and name.partition(".")[0] in bound]


def _reason(error: Exception) -> str:
    return str(error)[:200] or type(error).__name__
