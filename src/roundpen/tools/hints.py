"""Pointed advice for the mistakes that models make most, small ones above all."""

import difflib
import os
import re
import shlex
import sys
from contextlib import suppress

import anyio

from roundpen.core.languages import is_python_not_shell
from roundpen.core.text import clip
from roundpen.sandbox.files.text_files import read_start
from roundpen.sandbox.sandbox import Sandbox

FILES_SEARCHED = 2000
ENCODINGS_NAMED = 5
TABLES_NAMED = 3
SEARCH_TIME = 10.0
IMPORTS = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "plt": "import matplotlib.pyplot as plt",
    "sns": "import seaborn as sns",
    "sm": "import statsmodels.api as sm",
    "stats": "from scipy import stats",
    "Path": "from pathlib import Path",
}
_TEXT_FOR_NUMBER = re.compile(
    r"(?i)could not convert string|with (dtype 'str'|string dtype)|input types \(large_string"
)
#: The hints that may differ for the same error: they come from a search that can run out of time, or a record has
#: them in other words or not at all. A replay leaves them out of its comparison.
UNSTEADY_HINT = re.compile(
    r"\n\[(To use `|No code that has run defines|If (that is )?a column|This is Python,).*"
)
_NOT_IN_MODULE = re.compile(
    r"(?:AttributeError: module '.+' has no attribute|ImportError: cannot import name) '(\w+)'"
)


async def hint_for(error: str, code: str, sandbox: Sandbox) -> str:
    """Advice for a cell's traceback, or nothing."""
    last = error.strip().rpartition("\n")[2][:1000]
    if match := re.match(r"NameError: name '(\w+)'", last):
        name = match[1]
        if statement := IMPORTS.get(name) or (name in sys.stdlib_module_names and f"import {name}"):
            return f"Add `{statement}` and run the code again."
        if name == "get_ipython":
            return "This is not IPython. Leave that call out."
        if re.search(rf"\b{name}\(", code) and (advice := await _where_to_import(name, sandbox)):
            return advice
        return f"No code that has run defines `{name}`. Define it, or load it from its file, first."
    if match := _NOT_IN_MODULE.match(last):
        # Of a path that does not exist, such as `pd.stats.shapiro`, the last name is the one that is wanted.
        wanted = re.search(rf"\.{match[1]}(?:\.(\w+))+\(", code) or match
        return await _where_to_import(wanted[1], sandbox)
    if match := re.match(r"FileNotFoundError: .*'(.+)'$", last):
        return await similar_files(match[1], sandbox)
    if last == "ModuleNotFoundError: No module named 'IPython'":
        return "Leave that import out. `display` needs none, and shows tables, figures and PIL images."
    if last.startswith("ModuleNotFoundError") and sandbox.settings.network == "none":
        return "There is no network to install it from. Use another package."
    if last.startswith("UnicodeDecodeError"):
        return await _likely_encodings(code, sandbox)
    if re.match(r"OSError: .*(Read-only file system|non-existent directory: '/)|PermissionError: .*'/", last):
        return "" if f"'{sandbox.workspace}/" in last else where_to_write(sandbox)
    if last.startswith("EOFError") and re.search(r"\b(input|getpass)\(", error):
        return "Nobody can type an answer here. Put the value in the code."
    if last.startswith(("KeyError", "ValueError: Usecols do not match")) and "pandas" in error:
        advice = "If that is a column, use its exact name, which the table's `.columns` has."
        return await _with_tables(advice, code, sandbox)
    if _TEXT_FOR_NUMBER.search(last):
        advice = "If a column of numbers is text, print a few values to see why, and convert it first."
        return await _with_tables(advice, code, sandbox)
    if last.startswith("SyntaxError") and re.search(r"^[ \t]*(\w+ = )?[!%]+\w", code, re.MULTILINE):
        return (
            "Of IPython's syntax, only `!command`, %pip, %cd, %%bash and %%writefile work. Use plain Python."
        )
    return ""


def hint_for_command(output: str, command: str, sandbox: Sandbox) -> str:
    """Advice for a command that failed, or nothing."""
    if is_python_not_shell(command):
        return "This is Python, not a shell command. Run it with the python tool."
    return where_to_write(sandbox) if "Read-only file system" in output else ""


def where_to_write(sandbox: Sandbox) -> str:
    return f"Save files in the workspace, {sandbox.workspace}."


async def similar_files(missing: str, sandbox: Sandbox) -> str:
    files = await _files(sandbox)
    by_name = {os.path.basename(path).lower(): path for path in reversed(files)}
    close = difflib.get_close_matches(os.path.basename(missing).lower(), by_name, n=3, cutoff=0.6)
    if names := [by_name[name] for name in close] or files[:5]:
        return f"{'Similar files' if close else 'Some files'} in {sandbox.workspace}: {', '.join(map(repr, names))}."
    return ""


async def _where_to_import(name: str, sandbox: Sandbox) -> str:
    program = await anyio.Path(__file__).with_name("print_imports.py").read_bytes()
    command = shlex.join(["python3", "-I", "-", name])  # under -I no input can pass for a module
    result = await sandbox.run_command(command, input=program, timeout=SEARCH_TIME)
    statements = re.findall(rf"^from [\w.]{{1,80}} import {name}$", result.stdout, re.MULTILINE)[:3]
    return f"To use `{name}`, write `{'` or `'.join(statements)}`." if statements else ""


async def _with_tables(advice: str, code: str, sandbox: Sandbox) -> str:
    """Add the columns and types of the tables that the code uses."""
    words, variables = set(re.findall(r"\w+", code)), await sandbox.kernel.variables()
    tables = [
        f"`{name}` is a {clip(kind, 1000)}."
        for name, kind in variables.items()
        if name in words and kind.startswith("pandas DataFrame")
    ]
    return " ".join([advice, *tables[:TABLES_NAMED]])


async def _likely_encodings(code: str, sandbox: Sandbox) -> str:
    """A decoding error does not name its file, so this looks at the files that the code names."""
    named = [path for path in await _files(sandbox) if os.path.basename(path) in code]
    advice = []
    for path in named[:ENCODINGS_NAMED]:
        with suppress(OSError):
            start, encoding = await read_start(sandbox.files, path)
            if encoding.name != "utf-8" and "\0" not in start:
                advice.append(f"For {path!r}, try encoding={encoding}.")
    return (
        " ".join(advice)
        or "The file has another encoding, or is not text. read_file names its likely encoding."
    )


async def _files(sandbox: Sandbox) -> list[str]:
    snapshot = await sandbox.files.snapshot()
    return [path for path, entry in snapshot.items() if entry.kind == "file"][:FILES_SEARCHED]
