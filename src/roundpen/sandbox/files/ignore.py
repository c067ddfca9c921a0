"""What is left out of a folder that is uploaded. `.gitignore` has no say, because data is usually in it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from roundpen.core.errors import SetupError
from roundpen.guest import tree

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".roundpenignore"
#: The folder, inside an output folder, that keeps the files which outputs have replaced.
REPLACED_FOLDER = ".roundpen-replaced"
ALWAYS = {
    ".git": "version control",
    ".hg": "version control",
    ".svn": "version control",
    ".venv": "a virtual environment",
    ".tox": "a virtual environment",
    ".DS_Store": "a cache",
    IGNORE_FILE: "the list of files to leave out",
    REPLACED_FOLDER: "files that outputs have replaced",
}


class IgnoreRules:
    """Says why a path under `root` is left out. The nearest ignore file decides first, and `!name` keeps."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._specs: dict[str, list[tuple[str, GitIgnoreSpec]]] = {}

    def __call__(self, path: str, is_folder: bool) -> str:
        parent, name = os.path.split(path)
        for folder, spec in self._specs_over(parent):
            ignored = spec.check_file(path[len(folder) + 1 :] + "/" * is_folder).include
            if ignored is not None:
                return f"named in {IGNORE_FILE}" if ignored else ""
        if name in (".env", ".envrc") or name.startswith(".env."):
            return "may hold secrets"
        if is_folder and self._ignores_itself(path):
            return f"its {IGNORE_FILE} names everything"
        return ALWAYS.get(name) or tree.skip_caches(path, is_folder)

    def _ignores_itself(self, folder: str) -> bool:
        """As a run's bundle does. It is then one omission, and not one for each of its files."""
        own = [spec for where, spec in self._specs_over(folder) if where == folder]
        return [getattr(each, "pattern", None) for spec in own for each in spec.patterns] == ["*"]

    def _specs_over(self, folder: str) -> "list[tuple[str, GitIgnoreSpec]]":
        if folder not in self._specs:
            above = self._specs_over(os.path.dirname(folder)) if len(folder) > len(self._root) else []
            file = Path(folder, IGNORE_FILE)
            self._specs[folder] = [(folder, _read(file)), *above] if file.is_file() else above
        return self._specs[folder]


def _read(file: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(file.read_text(encoding="utf-8-sig").splitlines())
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise SetupError(f"{file}: {error}") from None
