"""Whether files are the outputs that a run recorded."""

import hashlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, cast

from roundpen.runs.bundle import RunBundle, sha256_of

Verdict = Literal["identical", "different", "missing", "new", "stale", "typed"]

#: Archives that hold the time of their saving: on each member, and in `PROPERTIES`.
DATED = (".xlsx", ".xlsm", ".docx", ".pptx", ".zip")
PROPERTIES = "docProps/core.xml"
MAX_UNPACKED = 1024**3
#: Charts and documents that hold the time of their saving, and the ids that their libraries draw at random.
STAMPED = (".svg", ".pdf")
STAMPS = re.compile(
    rb"<dc:date>[^<]{1,40}|(?:id=\"|#)(?:[pmh]|image|C\w{1,4}_\w{1,8}_)[0-9a-f]{10}\b"
    rb"|/(?:Creation|Mod)Date \([^)]{1,40}\)|/ID\s{0,4}\[[<>0-9a-fA-F\s]{1,200}\]"
)
MAX_STAMPED = 256 * 1024**2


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
        kept = copies.get(name) if name.lower().endswith(DATED + STAMPED) else None
        is_same = kept and sha256_of(kept) == recorded[name] and _hold_the_same(kept, Path(files[name]))
        return "identical" if is_same else "different"

    return {name: verdict(name) for name in sorted({*recorded, *files})}


def _hold_the_same(first: Path, second: Path) -> bool:
    if first.suffix.lower() in STAMPED:
        are_small = all(path.stat().st_size <= MAX_STAMPED for path in (first, second))
        return are_small and STAMPS.sub(b"", first.read_bytes()) == STAMPS.sub(b"", second.read_bytes())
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
