"""Watching a kernel's imports: to adapt a library once it is loaded, and to notice modules that have gone stale."""

from __future__ import annotations

import os
import site
import sys
from contextlib import suppress
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable, Mapping


class ImportWatcher:
    """Finds modules as Python does. `hooks` gives a function to call with each module after it has been run."""

    def __init__(self, workspace: str, hooks: Mapping[str, Callable[[Any], object]]) -> None:
        self._workspace, self._hooks = workspace, hooks
        #: The file of each module from the workspace, and its version when the module was imported.
        self._sources: dict[str, tuple[str, object]] = {}
        #: The folder in which each top-level module was found, if it is neither Python's nor a package's.
        self.folders: dict[str, str] = {}
        #: The same, of the kernel that this one is a copy of. Its working folder may have changed since.
        self.earlier_folders: dict[str, str] = {}
        #: Where each top-level module that was looked for is, if anywhere.
        self._locations: dict[str, str | None] = {}
        self._python_path = set(sys.path)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        earlier = self.earlier_folders.pop(name, None)
        spec = PathFinder.find_spec(name, [earlier, *sys.path] if earlier else path, target)
        if path is None:
            location = self._locations[name] = _location(spec)
            if location is not None and (folder := os.path.dirname(location)) not in self._python_path:
                self.folders[name] = folder
        if spec is None or spec.origin is None:
            return spec
        if name in self._hooks:
            _call_afterwards(spec.loader, self._hooks[name])
        elif spec.origin.startswith(self._workspace + os.sep) and "site-packages" not in spec.origin:
            if name in self._sources and spec.cached:
                with suppress(OSError):  # bytecode passes for current after an edit within the same second
                    os.remove(spec.cached)
            self._sources[name] = spec.origin, _version(spec.origin)
        return spec

    def would_find_the_same(self, names: set[str]) -> bool:
        """Whether each of these top-level modules would be found where it was, or still be missing."""
        sought = names.intersection(self._locations)
        return all(_location(PathFinder.find_spec(name)) == self._locations[name] for name in sought)

    def report_stale_modules(self) -> None:
        """Say which modules have been edited since their import. Each edit is reported once."""
        for name, (path, version) in list(self._sources.items()):
            now = _version(path)
            if now not in (version, None) and name in sys.modules:
                self._sources[name] = path, now
                print(
                    f"[{os.path.relpath(path, self._workspace)} has changed, but Python still uses the code that "
                    f"it imported. Run `import importlib, {name}; importlib.reload({name})`, and then repeat any "
                    f"`from {name} import`.]",
                    file=sys.stderr,
                )


def notice_user_site() -> None:
    """pip makes this folder when it cannot write elsewhere, and Python looks for it only as it starts."""
    folder = site.USER_SITE
    if site.ENABLE_USER_SITE and folder and folder not in sys.path and os.path.isdir(folder):
        site.addsitedir(folder)


def _location(spec: ModuleSpec | None) -> str | None:
    return next(iter(spec.submodule_search_locations or ()), spec.origin or "") if spec else None


def _call_afterwards(loader: Any, hook: Callable[[Any], object]) -> None:
    execute = loader.exec_module

    def execute_and_hook(module: Any) -> None:
        del loader.exec_module  # which leaves the loader as it was, in case it is pickled
        execute(module)
        with suppress(Exception):  # a version of the library that the hook does not fit must still import
            hook(module)

    loader.exec_module = execute_and_hook


def _version(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
