"""The state of a kernel that lies outside its variables, and that a copy of the kernel needs too."""

from __future__ import annotations

import _warnings
import builtins
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .figures import Figures
    from .imports import ImportWatcher

    #: A module that has to be imported, a function that reads the state, and one that puts it back.
    Setting = tuple[str, Callable[[Any], Any], Callable[[Any, Any], object]]


class Settings:
    """Made as the kernel starts. What the sandbox was given may be secret, so only changes to it are read."""

    def __init__(self, workspace: str, figures: Figures, imports: ImportWatcher) -> None:
        self._workspace, self._environment, self._path = workspace, dict(os.environ), list(sys.path)
        self._imports, self._builtins = imports, dict(vars(builtins))
        self.modules_at_start = set(sys.modules)
        #: These are put back before the variables, whose modules may depend on them.
        self.of_process: dict[str, Setting] = {
            "the working folder": ("os", self._read_folder, self._write_folder),
            "os.environ": ("os", self._read_environment, _write_environment),
            "sys.path": ("sys", self._read_path, self._write_path),
            "the folders of imported modules": ("sys", self._read_module_folders, self._write_module_folders),
            "sys.argv": ("sys", lambda sys: list(sys.argv), lambda sys, words: setattr(sys, "argv", words)),
            "the recursion limit": _property("sys", "getrecursionlimit", "setrecursionlimit"),
            "the umask": ("os", _read_umask, lambda os, mask: os.umask(mask)),
        }
        #: These are put back after the variables, since importing a module may change them.
        self.of_libraries = {
            **LIBRARIES,
            "matplotlib's added fonts": ("matplotlib.font_manager", self._read_fonts, self._write_fonts),
            "the changes to builtins": (
                "builtins",
                self._read_builtins,
                lambda _, new: vars(builtins).update(new),
            ),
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

    def add_own_builtin(self, name: str) -> None:
        """Leave a builtin that the kernel itself has defined out of the copies."""
        self._builtins[name] = vars(builtins)[name]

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

    def _read_module_folders(self, _: object) -> dict[str, str]:
        loaded = {
            name: folder for name, folder in self._imports.folders.copy().items() if name in sys.modules
        }
        return {
            name: self._portable(folder)
            for name, folder in {**self._imports.earlier_folders, **loaded}.items()
        }

    def _write_module_folders(self, _: object, folders: dict[str, str]) -> None:
        self._imports.earlier_folders = {name: self._located(folder) for name, folder in folders.items()}

    def _read_fonts(self, module: Any) -> list[str] | None:
        added = module.fontManager.ttflist[getattr(module, "roundpen_installed_fonts", sys.maxsize) :]
        return list(dict.fromkeys(self._portable(os.path.abspath(font.fname)) for font in added)) or None

    def _write_fonts(self, module: Any, paths: list[str]) -> None:
        for path in paths:
            module.fontManager.addfont(self._located(path))

    def _read_builtins(self, _: object) -> dict[str, object]:
        """Extension modules keep private state there, under names that start with two underscores."""
        return {
            name: value
            for name, value in vars(builtins).copy().items()
            if value is not self._builtins.get(name, self) and name[:2] != "__"
        }

    def _portable(self, path: object) -> str:
        """Another sandbox may have its workspace elsewhere, so a NUL stands for the workspace's path."""
        is_inside = f"{path}/".startswith(f"{self._workspace}/")
        return str(path).replace(self._workspace, "\0", 1) if is_inside else str(path)

    def _located(self, path: str) -> str:
        return path.replace("\0", self._workspace)


def _property(module: str, getter: str, setter: str) -> Setting:
    """An old version of the module may lack the setting."""
    return (
        module,
        lambda owner: getattr(owner, getter, lambda: None)(),
        lambda owner, value: getattr(owner, setter)(value),
    )


def _global(module: str, name: str) -> Setting:
    return module, lambda owner: getattr(owner, name, None), lambda owner, value: setattr(owner, name, value)


def _options(module: str, getter: str, setter: str) -> Setting:
    return (
        module,
        lambda owner: getattr(owner, getter)(),
        lambda owner, options: getattr(owner, setter)(**options),
    )


def _uncopyable(module: str, is_set: Callable[[Any], object], reason: str) -> Setting:
    def read(owner: Any) -> None:
        if is_set(owner):
            raise ValueError(reason)

    return module, read, lambda *_: None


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


def _loggers(logging: Any) -> list[Any]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _has_log_handlers(logging: Any) -> bool:
    """A library sets up the logger that has its name again, when it is imported."""
    own = [each for each in _loggers(logging) if each.name.partition(".")[0] not in sys.modules]
    return any(not isinstance(handler, logging.NullHandler) for each in own for handler in each.handlers)


def _read_log_levels(logging: Any) -> tuple[int, dict[str, int]]:
    levels = {
        "" if each is logging.root else each.name: each.level for each in _loggers(logging) if each.level
    }
    return logging.root.manager.disable, levels


def _write_log_levels(logging: Any, state: tuple[int, dict[str, int]]) -> None:
    logging.disable(state[0])
    for name, level in state[1].items():
        logging.getLogger(name).setLevel(level)


def _read_csv_dialects(csv: Any) -> dict[str, dict[str, object]]:
    dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {
        name: {key: getattr(dialect, key) for key in dir(dialect) if key[0] != "_"}
        for name, dialect in dialects.items()
    }


def _read_colormaps(matplotlib: Any) -> dict[str, Any] | None:
    registry: Any = getattr(matplotlib, "colormaps", ())
    return {name: registry[name] for name in registry if name not in registry._builtin_cmaps} or None


def _write_colormaps(matplotlib: Any, colormaps: dict[str, Any]) -> None:
    for name, colormap in colormaps.items():
        matplotlib.colormaps.unregister(name)
        matplotlib.colormaps.register(colormap, name=name)


LIBRARIES: dict[str, Setting] = {
    "the warning filters": ("_warnings", lambda _: list(_warnings.filters), _write_warning_filters),
    "the setup of logging": _uncopyable("logging", _has_log_handlers, "its handlers cannot be copied"),
    "the levels of logging": ("logging", _read_log_levels, _write_log_levels),
    "the redirection of sys.stdout": _uncopyable(
        "sys", lambda sys: sys.stdout is not sys.__stdout__, "output goes to the cell's result again"
    ),
    "the limit on the digits of integers": _property(
        "sys", "get_int_max_str_digits", "set_int_max_str_digits"
    ),
    "csv's field size limit": _property("csv", "field_size_limit", "field_size_limit"),
    "csv's dialects": (
        "csv",
        _read_csv_dialects,
        lambda csv, dialects: [csv.register_dialect(name, **each) for name, each in dialects.items()],
    ),
    "calendar's first weekday": _property("calendar", "firstweekday", "setfirstweekday"),
    "the default timeout of sockets": _property("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the locale": (
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
    ),
    "the decimal context": _property("decimal", "getcontext", "setcontext"),
    "numpy's print options": _options("numpy", "get_printoptions", "set_printoptions"),
    "numpy's error handling": _options("numpy", "geterr", "seterr"),
    "pandas' options": ("pandas", _read_pandas_options, _write_pandas_options),
    "polars' options": (
        "polars",
        lambda polars: polars.Config.save(),
        lambda polars, text: polars.Config.load(text),
    ),
    "scikit-learn's options": _options("sklearn", "get_config", "set_config"),
    "torch's default dtype": _property("torch", "get_default_dtype", "set_default_dtype"),
    "Pillow's limit on pixels": (  # None is a value here: it lifts the limit
        "PIL.Image",
        lambda image: [image.MAX_IMAGE_PIXELS],
        lambda image, limit: setattr(image, "MAX_IMAGE_PIXELS", *limit),
    ),
    "Pillow's handling of truncated images": _global("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    "matplotlib's registered colormaps": ("matplotlib", _read_colormaps, _write_colormaps),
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
    "the seed of polars": _uncopyable(
        "polars",
        lambda polars: hasattr(polars, "roundpen_is_seeded"),
        "polars does not show its random state",
    ),
}
