#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
from pathlib import Path

seen = set()
for path in sorted(filter(Path.is_file, Path("inbox").rglob("*")), key=lambda path: path.name):
    if (content := path.read_bytes()) in seen:
        path.unlink()
        continue
    seen.add(content)
    folder = Path("sorted", path.suffix[1:].lower() or "other")
    folder.mkdir(parents=True, exist_ok=True)
    path.rename(folder / path.name)
PYTHON
