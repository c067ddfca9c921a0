"""Text of unknown origin as HTML: code with its colours, Markdown, and pictures."""

import base64
from collections.abc import Callable, Sequence
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from roundpen.core.text import clip, printable

MAX_TEXT = 50_000
MAX_HIGHLIGHTED = 20_000
MAX_PICTURE = 5 * 1024**2
MAX_PICTURES = 40 * 1024**2
PICTURE_TYPES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml"})
#: The only lexers that are used. Of Pygments' hundreds, some take minutes over a well-chosen line.
LEXERS = {
    "python": "python",
    "py": "python",
    "bash": "bash",
    "sh": "bash",
    "json": "json",
    "sql": "sql",
    "toml": "toml",
}

#: From the address of a picture in a Markdown text to a data URL, if it is one that the page may show.
PictureFinder = Callable[[str], str | None]


class Pictures:
    """Embeds the pictures of one page, for as long as it has room."""

    def __init__(self) -> None:
        self._room = MAX_PICTURES

    @property
    def largest(self) -> int:
        return min(MAX_PICTURE, self._room)

    def embed(self, data: bytes, media_type: str) -> str | None:
        """A data URL for an `<img>`, where not even an SVG can run a script or fetch anything."""
        if media_type not in PICTURE_TYPES or len(data) > self.largest:
            return None
        self._room -= len(data)
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def plain(text: str) -> str:
    return printable(clip(text, MAX_TEXT))


def highlight(code: str, language: str) -> Markup:
    code, name = plain(code).strip("\n"), LEXERS.get(language.lower())
    if name is None or len(code) > MAX_HIGHLIGHTED:
        return escape(code)
    formatter = HtmlFormatter(nowrap=True, classprefix="t-")
    return Markup(pygments.highlight(code, get_lexer_by_name(name), formatter).rstrip("\n"))


def markdown(text: str, find_picture: PictureFinder = lambda address: None) -> Markup:
    """HTML in the text stays text. So does a link, with its address beside it, and a picture from elsewhere."""
    options = {
        "html": False,
        "maxNesting": 20,
        "highlight": lambda code, language, _: str(highlight(code, language)),
    }
    parser = MarkdownIt("js-default", options, renderer_cls=_Renderer)
    return Markup(printable(parser.render(plain(text), {"find_picture": find_picture})))


class _Renderer(RendererHTML):
    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["address"] = "" if tokens[idx].markup == "autolink" else tokens[idx].attrs["href"]
        return ""

    def link_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return _address(env["address"])

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        address, label = str(tokens[idx].attrs["src"]), escape(tokens[idx].content)
        if url := env["find_picture"](address):
            return f'<img src="{escape(url)}" alt="{label}">'
        return f"{label}{_address(address)}"

    def th_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """The page's policy allows no style attribute, so a cell's alignment becomes a class."""
        alignment = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{alignment}">'

    td_open = th_open


def _address(address: str) -> str:
    return f' <span class="muted">({escape(address[:200])})</span>' if address else ""
