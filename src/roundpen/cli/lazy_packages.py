"""Importing another project's package without all the modules whose names it only passes on."""

import ast
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import lazy_loader


class LazyPackages:
    """A finder for `sys.meta_path` that makes `root`, and each package below it, import a name at its first use."""

    def __init__(self, root: str) -> None:
        self._root = root

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not f"{name}.".startswith(f"{self._root}."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.submodule_search_locations and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if (names := _names_passed_on(self.get_data(self.path))) is None:
            super().exec_module(module)
            return
        submodules = [each.name for each in pkgutil.iter_modules(module.__path__)]
        hooks = lazy_loader.attach(module.__name__, submodules, names)
        vars(module).update(zip(("__getattr__", "__dir__", "__all__"), hooks, strict=True))


def _names_passed_on(source: bytes) -> dict[str, list[str]] | None:
    """The names that an `__init__.py` takes from each of its modules. None if it does anything else."""
    names: dict[str, list[str]] = defaultdict(list)
    for statement in ast.parse(source).body:
        match statement:
            case ast.ImportFrom(module="__future__"):
                pass
            case ast.ImportFrom(str(module), aliases, 1) if all(each.name == each.asname for each in aliases):
                names[module] += [each.name for each in aliases]
            case _:
                return None
    return names
