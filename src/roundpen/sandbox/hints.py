"""Pointed advice for the mistakes that models make most, small ones above all."""

import difflib
import os
import re
import sys

from roundpen.sandbox.places import SandboxFiles
from roundpen.sandbox.seat import Seat

IMPORTS = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "plt": "import matplotlib.pyplot as plt",
    "sns": "import seaborn as sns",
    "sm": "import statsmodels.api as sm",
    "stats": "from scipy import stats",
    "Path": "from pathlib import Path",
}


async def hint_for(error: str, code: str, seat: Seat) -> str:
    """Advice for a cell's traceback, or nothing."""
    last = error.strip().rpartition("\n")[2][:1000]
    if match := re.match(r"NameError: name '(\w+)'", last):
        name = match[1]
        if statement := IMPORTS.get(name) or (name in sys.stdlib_module_names and f"import {name}"):
            return f"Add `{statement}` and run the code again."
        return f"No code that has run defines `{name}`. Define it first."
    if match := re.match(r"FileNotFoundError: .*'(.+)'$", last):
        return await similar_files(match[1], seat)
    if last.startswith("ModuleNotFoundError") and seat.provider.network == "none":
        return "There is no network to install it from. Use another package."
    if last.startswith("UnicodeDecodeError: 'utf-8'"):
        likely = "utf-16" if re.search("byte 0xf[ef] in position 0:", last) else "cp1252"
        return f"The file is not UTF-8. Try encoding={likely!r}."
    if last.startswith("KeyError") and "pandas" in error:
        return "If that is a column, print the table's `.columns` for the exact names."
    if last.startswith("SyntaxError") and re.search(r"^\s*[!%]\w", code, re.MULTILINE):
        return "This is plain Python, with no `!` or `%` lines. Run commands in the shell."
    return ""


async def similar_files(missing: str, seat: Seat) -> str:
    snapshot = await SandboxFiles(seat).snapshot()
    files = [path for path, entry in snapshot.items() if entry.kind == "file"][:2000]
    by_name = {os.path.basename(path).lower(): path for path in reversed(files)}
    close = difflib.get_close_matches(os.path.basename(missing).lower(), by_name, n=3, cutoff=0.6)
    if names := [by_name[name] for name in close] or files[:5]:
        return f"{'Similar files' if close else 'Some files'} in {seat.workspace}: {', '.join(map(repr, names))}."
    return ""
