"""The state of a kernel that lies outside its variables, and that a copy of the kernel needs too."""

from __future__ import annotations

import _warnings
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .figures import Figures

    #: A module that has to be imported, a function that reads the state, and one that puts it back.
    Setting = tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]


class Settings:
    """Made as the kernel starts. What the sandbox was given may be secret, so only changes to it are read."""

    def __init__(self, workspace: str, figures: Figures) -> None:
        self._workspace, self._environment, self._path = workspace, dict(os.environ), list(sys.path)
        self.modules_at_start = set(sys.modules)
        #: These are put back before the variables, whose modules may depend on them.
        self.of_process: dict[str, Setting] = {
            "the working folder": ("os", self._read_folder, self._write_folder),
            "os.environ": ("os", self._read_environment, _write_environment),
            "sys.path": ("sys", self._read_path, self._write_path),
            "the recursion limit": _property("sys", "getrecursionlimit", "setrecursionlimit"),
            "the umask": ("os", _read_umask, lambda os, mask: os.umask(mask)),
        }
        #: These are put back after the variables, since importing a module may change them.
        self.of_libraries = {
            **LIBRARIES,
            "the numbering of figures": _attribute("os", figures, "number"),
            "the figure that plt.savefig() saves": _attribute("matplotlib.pyplot", figures, "last"),
        }
        self._at_start: dict[str, Any] = {}
        self._at_start, _ = self.read()

    def read(self) -> tuple[dict[str, Any], dict[str, Exception]]:
        """The settings that may differ from a new kernel's, and those that cannot be read."""
        values, errors = {}, {}
        for name, (module, read, _) in {**self.of_process, **self.of_libraries}.items():
            try:
                value = read(sys.modules[module]) if module in sys.modules else None
                if value is not None and (name not in self._at_start or value != self._at_start[name]):
                    values[name] = value
            except Exception as error:
                errors[name] = error
        return values, errors

    def restore(self, name: str, value: Any) -> None:
        module, _, write = {**self.of_process, **self.of_libraries}[name]
        __import__(module)
        write(sys.modules[module], value)

    def _read_folder(self, _: object) -> str:
        return self._portable(os.getcwd())

    def _write_folder(self, _: object, folder: str) -> None:
        os.chdir(self._located(folder))

    def _read_environment(self, _: object) -> dict[str, str | None]:
        names = sorted({*os.environ, *self._environment})
        return {name: os.getenv(name) for name in names if os.getenv(name) != self._environment.get(name)}

    def _read_path(self, _: object) -> tuple[list[str], list[str]]:
        """The entries that were added in front of Python's own, and those behind."""
        own = set(self._path) - {""}
        first = next((index for index, entry in enumerate(sys.path) if entry in own), 0)
        front, back = sys.path[:first], [entry for entry in sys.path[first:] if entry not in own]
        return [self._portable(entry) for entry in front], [self._portable(entry) for entry in back]

    def _write_path(self, _: object, added: tuple[list[str], list[str]]) -> None:
        front, back = ([self._located(entry) for entry in entries] for entries in added)
        sys.path[:] = [*front, *filter(None, self._path), *back]

    def _portable(self, path: object) -> str:
        """Another sandbox may have its workspace elsewhere, so a NUL stands for the workspace's path."""
        is_inside = f"{path}/".startswith(f"{self._workspace}/")
        return str(path).replace(self._workspace, "\0", 1) if is_inside else str(path)

    def _located(self, path: str) -> str:
        return path.replace("\0", self._workspace)


def _property(module: str, getter: str, setter: str) -> Setting:
    return module, lambda owner: getattr(owner, getter)(), lambda owner, value: getattr(owner, setter)(value)


def _attribute(module: str, owner: object, name: str) -> Setting:
    return module, lambda _: getattr(owner, name), lambda _, value: setattr(owner, name, value)


def _write_environment(_: object, changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    time.tzset()


def _read_umask(_: object) -> int:
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


def _write_warning_filters(_: object, filters: list[Any]) -> None:
    import warnings

    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _read_pandas_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    names = config._registered_options.keys() - config._deprecated_options.keys()
    return {name: pandas.get_option(name) for name in sorted(names)}


def _write_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if pandas.get_option(name) != value:
            pandas.set_option(name, value)


def _read_logging(logging: Any) -> None:
    if logging.root.handlers:
        raise ValueError("its handlers cannot be copied")


LIBRARIES: dict[str, Setting] = {
    "the warning filters": ("_warnings", lambda _: list(_warnings.filters), _write_warning_filters),
    "the setup of logging": ("logging", _read_logging, lambda *_: None),
    "the locale": (
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
    ),
    "the decimal context": _property("decimal", "getcontext", "setcontext"),
    "numpy's print options": (
        "numpy",
        lambda numpy: numpy.get_printoptions(),
        lambda numpy, options: numpy.set_printoptions(**options),
    ),
    "numpy's error handling": ("numpy", lambda numpy: numpy.geterr(), lambda numpy, how: numpy.seterr(**how)),
    "pandas' options": ("pandas", _read_pandas_options, _write_pandas_options),
    "matplotlib's rcParams": (
        "matplotlib",
        lambda matplotlib: {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"},
        lambda matplotlib, values: dict.update(matplotlib.rcParams, values),
    ),
    "matplotlib's colour codes": (  # seaborn's themes change them
        "matplotlib.colors",
        lambda colors: {code: colors.get_named_colors_mapping()[code] for code in colors.BASE_COLORS},
        lambda colors, codes: [
            colors.get_named_colors_mapping().__setitem__(*item) for item in codes.items()
        ],
    ),
    "the state of random": _property("random", "getstate", "setstate"),
    "the state of numpy.random": _property("numpy.random", "get_state", "set_state"),
    "the state of torch's random numbers": _property("torch", "get_rng_state", "set_rng_state"),
}
