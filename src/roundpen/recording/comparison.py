"""Whether files are the outputs that a run recorded."""

import hashlib
import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, cast

from roundpen.core.messages import ToolCall
from roundpen.runs.bundle import RunBundle, sha256_of
from roundpen.runs.transcript import Transcript

Verdict = Literal["identical", "different", "missing", "new", "typed"]

#: Archives that hold the time of their saving: on each member, and in `PROPERTIES`.
DATED = (".xlsx", ".xlsm", ".docx", ".pptx", ".zip")
PROPERTIES = "docProps/core.xml"
MAX_UNPACKED = 1024**3
#: No model types more than this into one file.
MAX_TYPED = 1024**2
FILE_TOOLS = ("write_file", "edit_file")
CODE_TOOLS = ("shell", "python", *FILE_TOOLS)


def compare_outputs(bundle: RunBundle, files: Mapping[str, str]) -> dict[str, Verdict]:
    """`files` has the path of each new output, by its name. It blocks."""
    stored = [(file, bundle.artifact(file)) for file in bundle.manifest.outputs]
    recorded = {found.name if found else file.path: file.sha256 for file, found in stored}
    copies = dict(found for _, found in stored if found)

    def verdict(name: str) -> Verdict:
        if name not in recorded or name not in files:
            return "new" if name in files else "missing"
        if sha256_of(files[name]) == recorded[name]:
            return "identical"
        kept = copies.get(name) if name.lower().endswith(DATED) else None
        is_same = kept and sha256_of(kept) == recorded[name] and _hold_the_same(kept, Path(files[name]))
        return "identical" if is_same else "different"

    return {name: verdict(name) for name in sorted({*recorded, *files})}


def typed_outputs(
    bundle: RunBundle, root: Transcript, files: Mapping[str, str], verdicts: Mapping[str, Verdict]
) -> list[str]:
    """The outputs of a replay whose text the model typed, so that new data cannot change it. It blocks.

    Such a file holds what a file tool wrote to a file of its name. Or it has not changed, and each of its lines
    is spelled out in one call, as when a shell or Python is used to save a finished text.
    """
    calls = [call.request for agent in root.walk() for call in agent.calls if call.has_run]
    texts = [_words(" ".join(map(str, call.arguments.values()))) for call in calls if call.name in CODE_TOOLS]
    written = [
        (posixpath.basename(str(call.arguments.get("path"))), text)
        for call in calls
        for text in _written_by(call)
    ]
    writers = {file.path: file.written_by.tool for file in bundle.manifest.outputs if file.written_by}

    def is_typed(name: str) -> bool:
        with open(files[name], "rb") as file:
            content = file.read(MAX_TYPED).decode(errors="replace")
        if writers.get(name) in FILE_TOOLS:
            return True
        if any(base == posixpath.basename(name) and text in content for base, text in written):
            return True
        if verdicts[name] != "identical":
            return False
        lines = [_words(line) for line in content.splitlines() if re.search(r"\w", line)]
        return bool(lines) and any(all(line in text for line in lines) for text in texts)

    return list(filter(is_typed, files))


def _words(text: str) -> str:
    """A text's words with a space on each side, so that it reads the same in a file and quoted in code."""
    return " {} ".format(" ".join(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", text))))


def _written_by(call: ToolCall) -> Iterator[str]:
    """The text that a call of a file tool puts in its file. Models also write `new_string` and the like."""
    for name, value in call.arguments.items() if call.name in FILE_TOOLS else ():
        if name.startswith(("content", "new")) and isinstance(value, str) and value.strip():
            yield value.strip()


def _hold_the_same(first: Path, second: Path) -> bool:
    try:
        return _digests(first) == _digests(second)
    except Exception:  # zipfile has no one error for a damaged file
        return False


def _digests(path: Path) -> list[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if m.filename != PROPERTIES or path.suffix.lower() == ".zip"]
        # Of the other methods, zipfile would unpack any amount at once.
        is_bounded = all(m.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members)
        if not is_bounded or sum(member.file_size for member in members) > MAX_UNPACKED:
            raise ValueError("too much to unpack")
        return [(member.filename, _digest(archive, member)) for member in members]


def _digest(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return hashlib.file_digest(cast(zipfile.ZipExtFile, file), "sha256").digest()
