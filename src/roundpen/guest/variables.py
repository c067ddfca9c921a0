"""Copying a kernel's variables and settings to files and back, for forks and checkpoints.

Each has a file of its own, named by its hash. One that cannot be copied costs little more than itself, and one
that has not changed need not travel again. The name of a setting is in angle brackets.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO, Callable

from .forking import Blocked, run_in_fork

PYTHON = "{}.{}".format(*sys.version_info)
#: Python puts these in the namespace by itself.
PYTHONS_OWN = {"__name__", "__package__", "__loader__", "__spec__", "__builtins__", "__warningregistry__"}
SET_BY_SKLEARN = {"KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}


class WriteFailed(BaseException):
    """The disk is at fault and not the value, so the whole copy is given up."""


class HashingFile:
    def __init__(self, file: BinaryIO, limit: int) -> None:
        self.hash, self.size = hashlib.sha256(), 0
        self._file, self._limit = file, limit

    def write(self, data: Any) -> None:
        data = pickle.PickleBuffer(data).raw()
        self.size += len(data)
        if self.size > self._limit:
            raise pickle.PicklingError("it is over the size limit")
        self.hash.update(data)
        try:
            self._file.write(data)
        except OSError as error:
            raise WriteFailed(error) from error


def save(repl: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Returns the files and what was left out, or else `failure`: why nothing could be saved."""
    settings, unreadable = repl.settings.read()
    values = {f"<{name}>": settings.pop(name) for name in repl.settings.of_process if name in settings}
    values.update(
        (name, value)
        for name, value in list(repl.namespace.items())
        if isinstance(name, str) and name not in PYTHONS_OWN and not (name == "__doc__" and value is None)
    )
    values.update((f"<{name}>", value) for name, value in settings.items())
    saved = {"python": PYTHON, "workspace": repl.workspace, "cells": repl.cells}
    skipped = {f"<{name}>": _reason(error) for name, error in unreadable.items()}
    if not values:
        return {**saved, "skipped": skipped}
    import_module(".pickling", __package__)  # once, and not in each child
    while True:
        try:
            return {**saved, **run_in_fork(lambda begin: _write(repl, values, skipped, request, begin))}
        except Blocked as blocked:
            del values[blocked.step]
            skipped[blocked.step] = "it cannot be copied without its library's threads"
        except ChildProcessError as error:
            return {**saved, "failure": str(error)}


def load(repl: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Returns why each `missing` variable or setting did not arrive, and which hold a set that is `reordered`."""
    from .pickling import Reader

    folder, saved = request["folder"], request["saved"]
    if saved["python"] != PYTHON:
        reason = f"it is from Python {saved['python']}, and this is {PYTHON}"
        return {"missing": dict.fromkeys(saved["files"], reason)}
    repl.cells = max(repl.cells, saved["cells"])
    reader, skipped, submodules = Reader(repl.namespace, repl.workspace), {}, saved["submodules"]
    for name, digest in saved["files"].items():
        if name[1:-1] not in repl.settings.of_process:  # so the search path is back
            import_modules(repl, {"names": submodules})
            submodules = []
        try:
            with open(os.path.join(folder, digest), "rb") as file:
                value = reader.read(name, file)
            if name.startswith("<"):
                repl.settings.restore(name[1:-1], value)
            else:
                repl.namespace[name] = value
        except (Exception, SystemExit) as error:
            skipped[name] = _reason(error)
    for digest in set(saved["files"].values()):
        with suppress(OSError):
            os.remove(os.path.join(folder, digest))
    return {"missing": skipped, "reordered": reader.reordered}


def list_imports(repl: Any, request: dict[str, Any]) -> list[str]:
    """The installed modules that cells have imported, or none if cells have changed what an import depends on."""
    from .pickling import is_installed

    settings, _ = repl.settings.read()
    if "sys.path" in settings or settings.get("os.environ", {}).keys() - SET_BY_SKLEARN:
        return []
    modules = [value for value in list(repl.namespace.values()) if isinstance(value, ModuleType)]
    return [module.__name__ for module in modules if is_installed(module)]


def import_modules(repl: Any, request: dict[str, Any]) -> None:
    for name in request["names"]:
        with suppress(Exception, SystemExit):
            import_module(name)


def _write(
    repl: Any,
    values: dict[str, object],
    skipped: dict[str, str],
    request: dict[str, Any],
    begin: Callable[[str | None], None],
) -> dict[str, Any]:
    """Pickling runs the values' own code and takes memory. In a fork, neither can change or kill the kernel."""
    from .pickling import Writer, is_installed

    folder, room = request["folder"], request["max_bytes"]
    os.makedirs(folder, exist_ok=True)
    writer, files, partial = Writer(repl.namespace, repl.workspace), {}, os.path.join(folder, "partial")
    for name, value in values.items():
        begin(name)
        with open(partial, "wb") as raw:
            file = HashingFile(raw, room)
            try:
                writer.write(name, value, file)
            except MemoryError:
                raise
            except Exception as error:
                skipped[name] = _reason(error)
                continue
        files[name] = file.hash.hexdigest()
        os.replace(partial, os.path.join(folder, files[name]))
        room -= file.size
    begin(None)
    for stale in set(os.listdir(folder)) - set(files.values()):
        os.remove(os.path.join(folder, stale))
    # `import a.b` binds only `a`, and a pickle of `a` would not bring `a.b` back.
    bound = {
        name for name, value in values.items() if isinstance(value, ModuleType) and value.__name__ == name
    }
    modules = sys.modules.copy()
    own = {
        name for name in modules.keys() - repl.settings.modules_at_start if not is_installed(modules[name])
    }
    return {
        "files": files,
        "skipped": skipped,
        "submodules": [name for name in modules if "._" not in name and name.partition(".")[0] in bound],
        "own_modules": sorted({name.partition(".")[0] for name in own}),
        "copied_views": [name for name in writer.views.copied(writer.links) if name in files],
    }


def _reason(error: BaseException) -> str:
    return str(error)[:200] or type(error).__name__
