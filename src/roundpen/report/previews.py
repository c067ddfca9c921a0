"""A look into each output of a run: a table's first rows, a picture, or the start of a text."""

import os
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from markupsafe import Markup

from roundpen.core.encodings import encoding_of
from roundpen.report.marks import Marks
from roundpen.report.markup import Pictures, highlight, markdown
from roundpen.report.tables import Table, read_delimited, read_workbook
from roundpen.runs.bundle import ARTIFACTS, RunBundle

MAX_PREVIEWS = 40
MAX_WORKBOOK = 10 * 1024**2
TABLE_BYTES = 256 * 1024
TEXT_BYTES = 16 * 1024
PICTURES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "svg": "image/svg+xml",
}
TEXTS = frozenset(
    {"txt", "log", "json", "jsonl", "py", "sh", "sql", "toml", "yaml", "yml", "html", "xml", "tex"}
)


@dataclass(frozen=True)
class Preview:
    picture: str | None = None
    tables: tuple[Table, ...] = ()
    prose: Markup | None = None
    code: Markup | None = None
    is_cut: bool = False


class Previews:
    """Shows files, which `find` locates by name. It returns None for a name that has no file."""

    def __init__(self, find: Callable[[str], Path | None], pictures: Pictures) -> None:
        self._file, self._pictures = find, pictures

    @classmethod
    def of_bundle(cls, bundle: RunBundle, pictures: Pictures, task: int | None = None) -> Self:
        """Show the outputs as they were after the task numbered `task`, or by default as they are now."""
        tasks = range(1, (task or 0) + 1)
        of_task = {file.path: file for each in tasks for file in bundle.manifest.outputs_of(each)}

        def find(name: str) -> Path | None:
            if name not in of_task:
                return bundle.file(f"{ARTIFACTS}/{name}")
            found = bundle.artifact(of_task[name])
            return found.path if found else None

        return cls(find, pictures)

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> tuple[Self, dict[str, Path]]:
        """Show the files of a result. Also returns each by its name, which is its path from their common folder."""
        top = os.path.commonpath([path.parent for path in files]) if files else ""
        named = {os.path.relpath(path, top): path for path in files if path.is_file()}
        return cls(named.get, Pictures()), named

    def of(self, names: list[str], marks: Marks | None = None) -> dict[str, Preview]:
        """The previews of the first outputs that have one. With `marks`, a Markdown text has its figures marked."""
        found: dict[str, Preview] = {}
        for name in names:
            if len(found) < MAX_PREVIEWS and (preview := self._preview(name, marks)) != Preview():
                found[name] = preview
        return found

    def picture(self, address: str, folder: str = "") -> str | None:
        """The output that a Markdown text in `folder` means by `address`, if it is a picture."""
        path = posixpath.normpath(posixpath.join(folder, unquote(address)))
        return self._picture(path.removeprefix("/workspace/"))

    def tables(self, name: str) -> tuple[Table, ...]:
        return self._preview(name).tables if _suffix(name) in ("csv", "tsv", "xlsx") else ()

    def _preview(self, name: str, marks: Marks | None = None) -> Preview:
        match suffix := _suffix(name):
            case "csv" | "tsv":
                text, is_cut = self._text(name, TABLE_BYTES)
                tables = (replace(table, is_cut=table.is_cut or is_cut) for table in read_delimited(text))
                return Preview(tables=tuple(tables))
            case "xlsx":
                data, is_cut = self._head(name, MAX_WORKBOOK)
                return Preview(tables=() if is_cut else tuple(read_workbook(data)))
            case "md" | "markdown":
                text, is_cut = self._text(name, TEXT_BYTES)
                find = partial(self.picture, folder=posixpath.dirname(name))
                prose = (
                    marks.prose(text, marks.by_file.get(name, ()), find) if marks else markdown(text, find)
                )
                return Preview(prose=prose or None, is_cut=is_cut)
            case _ if suffix in TEXTS:
                text, is_cut = self._text(name, TEXT_BYTES)
                return Preview(code=highlight(text, suffix) or None, is_cut=is_cut)
        return Preview(picture=self._picture(name))

    def _picture(self, name: str) -> str | None:
        media_type, path = PICTURES.get(_suffix(name)), self._file(name)
        if media_type and path and 0 < path.stat().st_size <= self._pictures.largest:
            return self._pictures.embed(path.read_bytes(), media_type)
        return None

    def _text(self, name: str, limit: int) -> tuple[str, bool]:
        data, is_cut = self._head(name, limit)
        whole_lines = (data.rpartition(b"\n")[0] or data) if is_cut else data
        return whole_lines.decode(encoding_of(whole_lines).name, errors="replace"), is_cut

    def _head(self, name: str, limit: int) -> tuple[bytes, bool]:
        """The start of an output, and whether there is more."""
        if (path := self._file(name)) is None:
            return b"", False
        with path.open("rb") as file:
            return file.read(limit), bool(file.read(1))


def _suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower().removeprefix(".")
