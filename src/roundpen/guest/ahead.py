"""What a spare kernel does before any cell has run in it. `spare_kernel.py` says why."""

from __future__ import annotations

import gc
import os
import sys
from importlib import import_module, invalidate_caches
from itertools import groupby

from .imports import notice_user_site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from .repl import Repl


def import_installed(names: list[str], workspace: str) -> bool:
    """Import modules with the workspace off the path, so that no input is run unasked. Returns whether all were."""
    if any(f"{folder}/".startswith(f"{workspace}/") for folder in sys.path):
        return False
    sys.path.remove("")
    gc.disable()  # what modules make is there to stay, and searching it for garbage takes a tenth of the time
    try:
        for name in names:
            import_module(name)
    except (Exception, SystemExit):
        return False
    finally:
        sys.path.append("")
        gc.freeze()
        gc.unfreeze()  # which has moved it all to the oldest generation, unsearched
        gc.enable()
    return True


def is_current(repl: Repl, request: dict[str, Any]) -> bool:
    """Whether the imports would find the same code now. A command may have installed or edited some `since`."""
    notice_user_site()
    invalidate_caches()
    paths = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    since = request["since"]
    folders = [each or "." for each in sys.path if os.path.isdir(each or ".")]
    changed = [each for each in folders if each == "." or os.stat(each).st_ctime >= since]
    names = {entry.partition(".")[0] for folder in changed for entry in os.listdir(folder)}
    return _last_change(filter(None, paths)) < since and repl.imports.would_find_the_same(names)


def call_in_fork(repl: Repl, request: dict[str, Any]) -> dict[str, Any]:
    from .forking import run_in_fork

    def call(_: object) -> Any:
        sys.path[:] = [request["path"], *filter(None, sys.path)]
        sys.dont_write_bytecode = True
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # the limits may be tight
        module, _, function = request["name"].rpartition(".")
        return getattr(import_module(module), function)(request["argument"])

    return run_in_fork(call)


def _last_change(paths: Iterable[str]) -> float:
    """Each folder is found once, since following a whole path is slow on some of Docker's file systems."""
    times = [0.0]
    for folder, files in groupby(sorted(map(os.path.split, paths)), lambda parts: parts[0]):
        fd = os.open(folder, os.O_RDONLY)
        try:
            times += [os.stat(name, dir_fd=fd).st_ctime for _, name in files]
        finally:
            os.close(fd)
    return max(times)
