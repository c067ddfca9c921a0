"""Catching matplotlib's figures as a notebook would, without importing it for cells that never do."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = "figures"


class Figures:
    """Saves and closes the open figures at each `show()`, and at the end of each cell."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._pyplot: Any = None
        self._last: Any = None
        self._paths: list[str] = []
        self._numbers = itertools.count(1)
        sys.meta_path.insert(0, self)

    def collect(self) -> list[str]:
        """The files of the figures since this was last called."""
        self._show()
        paths, self._paths = self._paths, []
        return paths

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Patch pyplot as it is imported. Unlike a backend of our own, this survives `matplotlib.use()`."""
        spec: Any = PathFinder.find_spec(name, path) if name == "matplotlib.pyplot" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            self._patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]

    def _patch(self, pyplot: Any) -> None:
        self._pyplot = pyplot
        save_current, save_figure = pyplot.savefig, pyplot.Figure.savefig

        @functools.wraps(pyplot.show)
        def show(*args: Any, **kwargs: Any) -> None:
            self._show()

        @functools.wraps(save_current)
        def savefig(*args: Any, **kwargs: Any) -> Any:
            # After show(), or in the next cell, a notebook would save a blank page.
            save = save_current if pyplot.get_fignums() or not self._last else self._last.savefig
            return save(*args, **kwargs)

        @functools.wraps(save_figure)
        def note_and_save(figure: Any, fname: Any, *args: Any, **kwargs: Any) -> None:
            save_figure(figure, fname, *args, **kwargs)
            if isinstance(fname, (str, os.PathLike)) and str(fname).endswith(".png"):
                figure.roundpen_saved = os.path.abspath(fname), len(figure.findobj())

        pyplot.show, pyplot.savefig, pyplot.Figure.savefig = show, savefig, note_and_save

    def _show(self) -> None:
        for number in self._pyplot.get_fignums() if self._pyplot else ():
            figure = self._pyplot.figure(number)
            self._pyplot.close(figure)
            if len(figure.get_children()) > 1:  # more than its background
                self._paths.append(os.path.relpath(self._file_of(figure), self._workspace))
                self._last = figure

    def _file_of(self, figure: Any) -> str:
        """The picture that the cell saved itself, if nothing was added since; or else a new one."""
        path, artists = getattr(figure, "roundpen_saved", ("", 0))
        if (
            path.startswith(self._workspace + os.sep)
            and os.path.isfile(path)
            and artists == len(figure.findobj())
        ):
            return path
        folder = os.path.join(self._workspace, FOLDER)
        os.makedirs(folder, exist_ok=True)
        paths = (os.path.join(folder, f"figure-{number}.png") for number in self._numbers)
        path = next(path for path in paths if not os.path.lexists(path))
        figure.savefig(path, bbox_inches="tight")
        return path
