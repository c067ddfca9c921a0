"""What the kernel changes in popular libraries, so that their output is seen and their settings are known.

None is imported for this.
"""

from __future__ import annotations

import builtins
import functools

from .imports import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .figures import Figures

MAX_COLUMNS = 100
MAX_CELL_WIDTH = 200

_figures: Figures


def display(*values: object, **options: object) -> None:
    """Show values, as IPython's `display` does. A variable may hold this function, which is pickled by its name."""
    _figures.display(*values)


def adapt_libraries(workspace: str, figures: Figures) -> ImportWatcher:
    """Provide `display`, and adapt each of these libraries once a cell has imported it."""
    global _figures
    _figures = figures
    vars(builtins)["display"] = display
    hooks = {
        **figures.hooks(),
        "pandas": _widen_pandas,
        "polars": _adapt_polars,
        "matplotlib.font_manager": _count_fonts,
        "IPython.display": lambda module: setattr(module, "display", display),
        "IPython.core.display": lambda module: setattr(module, "display", display),
    }
    return ImportWatcher(workspace, hooks)


def _widen_pandas(pandas: Any) -> None:
    pandas.set_option("display.max_columns", MAX_COLUMNS)
    pandas.set_option("display.max_colwidth", MAX_CELL_WIDTH)
    pandas.set_option("display.expand_frame_repr", False)  # each row stays on one line


def _count_fonts(module: Any) -> None:
    module.roundpen_installed_fonts = len(module.fontManager.ttflist)


def _adapt_polars(polars: Any) -> None:
    polars.Config.set_tbl_cols(MAX_COLUMNS)
    polars.Config.set_fmt_str_lengths(MAX_CELL_WIDTH)
    polars.Config.set_tbl_width_chars(MAX_COLUMNS * MAX_CELL_WIDTH)
    set_seed = polars.set_random_seed

    @functools.wraps(set_seed)
    def set_random_seed(seed: int) -> None:
        set_seed(seed)
        polars.roundpen_is_seeded = True

    polars.set_random_seed = set_random_seed
