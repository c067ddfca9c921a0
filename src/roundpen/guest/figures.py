"""Showing figures and other rich values as a notebook would, by saving them as files.

An exported notebook runs this file's source too, so it imports nothing from the rest of the guest.
"""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FOLDER = "figures"


class Figures:
    """Saves what is displayed, and saves and closes pyplot's figures at each `show()` and at the end of a cell."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._pyplot: Any = None
        self._paths: list[str] = []
        #: The figure that was shown last, and the number in the name of the last file.
        self.last: Any = None
        self.number = 0
        self._fonts = FallbackFonts()

    def hooks(self) -> dict[str, Callable[[Any], object]]:
        """The function that patches each module. Unlike a backend of our own, patches survive `matplotlib.use()`."""

        def show(value: Any, *args: Any, **kwargs: Any) -> None:
            self.display(value)

        return {
            "matplotlib.text": self._fonts.patch,
            "matplotlib.figure": lambda module: self._patch_figure(module.Figure, show),
            "matplotlib.pyplot": self._patch_pyplot,
            "PIL.Image": lambda module: setattr(module.Image, "show", show),
            "plotly.io": lambda module: setattr(module, "show", show),
        }

    def collect(self) -> list[str]:
        """The PNG files of the pictures that were shown since this was last called."""
        self._show_open_figures()
        self._fonts.report_missing()
        paths, self._paths = self._paths, []
        return list(dict.fromkeys(os.path.relpath(path, self._workspace) for path in paths))

    def display(self, *values: object, **options: object) -> None:
        """The kernel's stand-in for IPython's `display`."""
        for value in values:
            print(self.show(value))

    def show(self, value: Any) -> str:
        """Save the value if it is a picture, and return the text that stands for it."""
        if _is_a(value, "matplotlib.figure", "Figure"):
            self._show_figure(value)
        elif _is_a(value, "plotly.basedatatypes", "BaseFigure"):
            return self._show_plotly(value)
        elif _is_a(value, "pandas.io.formats.style", "Styler"):
            return _styled_text(value)
        elif png := _rendered(value, "png") or _as_png(_rendered(value, "jpeg")):
            self._paths.append(self._save(png, "png"))
        elif (text := repr(value)).startswith("<") and " object" in text:  # a repr that says nothing
            if svg := _rendered(value, "svg"):
                return self._unseen(self._save(svg.encode(), "svg"))
            forms = (_rendered(value, form) for form in ("markdown", "latex", "json", "html"))
            return str(next(filter(None, forms), text))
        else:
            return text
        return repr(value)

    def _patch_figure(self, figure_class: Any, show: Callable[..., None]) -> None:
        save = figure_class.savefig

        @functools.wraps(save)
        def savefig(figure: Any, fname: Any, *args: Any, **kwargs: Any) -> None:
            if figure.stale:  # which is matplotlib's word for a figure that has changed
                figure.roundpen_saved = "", 0
            save(figure, fname, *args, **kwargs)
            figure.stale = False
            if isinstance(fname, (str, os.PathLike)) and str(fname).endswith(".png"):
                figure.roundpen_saved = os.path.abspath(fname), len(figure.findobj())

        figure_class.savefig, figure_class.show = savefig, show

    def _patch_pyplot(self, pyplot: Any) -> None:
        self._pyplot = pyplot
        save_current = pyplot.savefig

        @functools.wraps(pyplot.show)
        def show(*args: Any, **kwargs: Any) -> None:
            # A figure that was shown and closed may have been changed through its variables since.
            if not pyplot.get_fignums() and self.last and self.last.stale:
                self._show_figure(self.last)
            self._show_open_figures()

        @functools.wraps(save_current)
        def savefig(*args: Any, **kwargs: Any) -> Any:
            # After show(), or in the next cell, a notebook would save a blank page.
            save = save_current if pyplot.get_fignums() or not self.last else self.last.savefig
            return save(*args, **kwargs)

        pyplot.show, pyplot.savefig = show, savefig

    def _show_open_figures(self) -> None:
        for number in self._pyplot.get_fignums() if self._pyplot else ():
            figure = self._pyplot.figure(number)
            self._pyplot.close(figure)
            if len(figure.get_children()) > 1:  # more than its background
                self._show_figure(figure)

    def _show_figure(self, figure: Any) -> None:
        """Show the picture that the figure was last saved as, if it has not changed since, or else a new one."""
        path, artists = getattr(figure, "roundpen_saved", ("", 0))
        is_current = not figure.stale and artists == len(figure.findobj())
        if not (is_current and path.startswith(self._workspace + os.sep) and os.path.isfile(path)):
            path = self._new_path("png")
            figure.savefig(path, bbox_inches="tight")
        self._paths.append(path)
        self.last = figure

    def _show_plotly(self, figure: Any) -> str:
        try:
            png = figure.to_image(format="png")
        except Exception:  # plotly needs kaleido and a browser for that
            return self._unseen(self._save(figure.to_html(div_id="figure").encode(), "html"))
        self._paths.append(self._save(png, "png"))
        return "<plotly figure>"

    def _unseen(self, path: str) -> str:
        name = os.path.relpath(path, self._workspace)
        return f"[Figure saved: {name}. It cannot be shown here. To see a chart, draw it with matplotlib.]"

    def _save(self, data: bytes, suffix: str) -> str:
        path = self._new_path(suffix)
        with open(path, "wb") as file:
            file.write(data)
        return path

    def _new_path(self, suffix: str) -> str:
        folder = os.path.join(self._workspace, FOLDER)
        os.makedirs(folder, exist_ok=True)
        while True:
            self.number += 1
            if not os.path.lexists(path := os.path.join(folder, f"figure-{self.number}.{suffix}")):
                return path


class FallbackFonts:
    """Has matplotlib draw the characters that a label's font lacks with an installed font that has them."""

    def __init__(self) -> None:
        self._missing: dict[str, None] = {}
        self._logged: set[str] = set()

    def patch(self, text_module: Any) -> None:
        import logging
        import warnings

        lay_out = text_module.Text._get_layout

        @functools.wraps(lay_out)
        def add_fonts_and_lay_out(label: Any, *args: Any, **kwargs: Any) -> Any:
            if not label.get_text().isascii() and not label.get_usetex():
                self._add_fonts(label.get_fontproperties(), label.get_text())
            return lay_out(label, *args, **kwargs)

        text_module.Text._get_layout = add_fonts_and_lay_out
        # matplotlib warns of each missing character, and of a missing font for each label.
        warnings.filterwarnings(
            "ignore", r"Glyph \d{3,} .*missing from|Matplotlib currently does not support"
        )
        logging.getLogger("matplotlib.font_manager").addFilter(self._is_new)

    def report_missing(self) -> None:
        if self._missing:
            print(
                f"[No installed font has {''.join(self._missing)[:40]!r}, so the figure shows boxes in their "
                "place. Write those labels in Latin letters, or tell the user.]",
                file=sys.stderr,
            )
        self._missing.clear()
        self._logged.clear()

    def _is_new(self, record: Any) -> bool:
        is_new = record.getMessage() not in self._logged
        self._logged.add(record.getMessage())
        return is_new

    def _add_fonts(self, properties: Any, text: str) -> None:
        manager = sys.modules["matplotlib.font_manager"].fontManager
        wanted = {character for character in text if not character.isascii()}

        def lacking(fonts_used: int | None = None) -> set[str]:
            fonts = manager._find_fonts_by_props(properties)[:fonts_used]
            return wanted.difference(*map(_characters_in, fonts), self._missing)

        def best_for(characters: set[str]) -> Any:
            # The font of last resort has a box for every character.
            fonts = [font for font in manager.ttflist if not font.name.startswith("Last Resort")]
            return min(fonts, key=lambda font: (len(characters - _characters_in(font.fname)), font.name))

        while needed := lacking():
            best = best_for(needed)
            if best.name in properties.get_family() or not needed & _characters_in(best.fname):
                self._missing.update(dict.fromkeys(character for character in text if character in needed))
            else:
                properties.set_family([*properties.get_family(), best.name])
        # A label with a formula is drawn with its first font alone.
        if sys.modules["matplotlib.cbook"].is_math_text(text) and lacking(fonts_used=1):
            properties.set_family(list(dict.fromkeys([best_for({*text}).name, *properties.get_family()])))


@functools.lru_cache(maxsize=None)
def _characters_in(font_file: str) -> frozenset[str]:
    with suppress(OSError, RuntimeError):  # a font that is gone, or of a kind that matplotlib cannot draw
        return frozenset(map(chr, sys.modules["matplotlib.font_manager"].get_font(font_file).get_charmap()))
    return frozenset()


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _styled_text(styler: Any) -> str:
    """A pandas table with its formats and caption, and without what it hides."""
    if not hasattr(styler, "to_string"):  # which came with pandas 1.5
        return repr(styler.data)
    option = sys.modules["pandas"].get_option
    limits = {"max_rows": option("display.max_rows"), "max_columns": option("display.max_columns")}
    text: str = styler.to_string(delimiter="\t", **limits).rstrip("\n")
    return f"{styler.caption}\n{text}" if styler.caption else text


def _rendered(value: object, form: str) -> Any:
    """What the value's `_repr_FORM_` method gives a notebook, without any metadata, or None."""
    try:
        result = getattr(type(value), f"_repr_{form}_")(value)
    except Exception:  # most values have no such method, and one that fails must not fail the cell
        return None
    result = result[0] if isinstance(result, tuple) else result
    if form in ("png", "jpeg") and isinstance(result, str):
        import base64

        return base64.b64decode(result)
    return result


def _as_png(jpeg: bytes | None) -> bytes | None:
    if not jpeg:
        return None
    import io

    from PIL import Image

    png = io.BytesIO()
    Image.open(io.BytesIO(jpeg)).convert("RGB").save(png, "PNG")
    return png.getvalue()
