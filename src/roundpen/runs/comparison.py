"""Whether files are the outputs that a run recorded."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from roundpen.runs.bundle import ARTIFACTS, RunBundle, sha256_of

Verdict = Literal["identical", "different", "missing", "new"]

#: Archives that hold the time of their saving: on each member, and in `PROPERTIES`.
DATED = (".xlsx", ".xlsm", ".docx", ".pptx", ".zip")
PROPERTIES = "docProps/core.xml"


def compare_outputs(bundle: RunBundle, files: Mapping[str, str]) -> dict[str, Verdict]:
    """`files` has the path of each new output, by its name. It blocks."""
    recorded = {file.path: file.sha256 for file in bundle.manifest.outputs}

    def verdict(name: str) -> Verdict:
        if name not in recorded or name not in files:
            return "new" if name in files else "missing"
        if sha256_of(files[name]) == recorded[name]:
            return "identical"
        kept = bundle.file(f"{ARTIFACTS}/{name}") if name.lower().endswith(DATED) else None
        is_same = kept and sha256_of(kept) == recorded[name] and _hold_the_same(kept, Path(files[name]))
        return "identical" if is_same else "different"

    return {name: verdict(name) for name in sorted({*recorded, *files})}


def _hold_the_same(first: Path, second: Path) -> bool:
    """By the sizes and checksums that the archives list, so that nothing is unpacked."""

    def members(path: Path) -> list[tuple[str, int, int]]:
        with zipfile.ZipFile(path) as archive:
            return [(m.filename, m.file_size, m.CRC) for m in archive.infolist() if m.filename != PROPERTIES]

    try:
        return members(first) == members(second)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False
