"""Finding the files that a Markdown, HTML, SVG or CSS document refers to."""

import re
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

DOCUMENTS = (".md", ".markdown", ".html", ".htm", ".svg", ".css")

_INLINE_DATA = re.compile(r"(?<=;base64,)[\w+/=]+")
_CSS_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)", re.DOTALL)
_CSS_URL = re.compile(r"""(?:url\(|@import)\s*(["'])([^\n]{1,1000}?)\1|url\(\s*([^\s"'()]{1,1000})\s*\)""")
#: A template fills these in later, so they name no file.
_PLACEHOLDER = re.compile(r"[{}<>]")


class Reference(NamedTuple):
    """`path` is as the document has it. An embedded file is shown as part of the document, unlike a link."""

    path: str
    is_embedded: bool


def references_in(name: str, data: bytes) -> list[Reference]:
    """The local files that a document refers to. Code that it only quotes refers to none."""
    text, name = _INLINE_DATA.sub("", data.decode("utf-8-sig", "surrogateescape")), name.lower()
    if name.endswith(".css"):
        return list(_local(_in_css(text)))
    if name.endswith(".svg") and "<image" not in text:  # a chart has thousands of elements, and no image
        return []
    if name.endswith((".md", ".markdown")):
        if not any(sign in text for sign in ("](", "]:", "<")):
            return []
        from markdown_it import MarkdownIt

        text = MarkdownIt().render(text)
    parser = _Parser()
    with suppress(AssertionError):  # which is how the parser gives up on a malformed declaration
        parser.feed(text)
        parser.close()
    return list(dict.fromkeys(_local(iter(parser.found))))


class _Parser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Reference] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in ((name, value) for name, value in attrs if value):
            if name in ("src", "href", "xlink:href", "poster") or (tag, name) == ("object", "data"):
                is_link = tag in ("a", "area", "base") or (
                    tag == "link" and ("rel", "stylesheet") not in attrs
                )
                self.found.append(Reference(value, not is_link))
            elif name == "srcset" and "data:" not in value:
                self.found += [Reference(each.split()[0], True) for each in value.split(",") if each.strip()]
            elif name == "style":
                self.found += _in_css(value)

    def handle_data(self, data: str) -> None:
        if self.cdata_elem == "style":
            self.found += _in_css(data)


def _in_css(text: str) -> Iterator[Reference]:
    for match in _CSS_URL.finditer(_CSS_COMMENT.sub("", text)):
        yield Reference(match[2] or match[3], True)


def _local(references: Iterator[Reference]) -> Iterator[Reference]:
    for reference in references:
        with suppress(ValueError):
            url = urlsplit(reference.path.strip())
            path = unquote(url.path, errors="surrogateescape")
            is_local = url.scheme in ("", "file", "sandbox") and not url.netloc
            if is_local and path and "\0" not in path and not _PLACEHOLDER.search(path):
                yield reference._replace(path=path)
