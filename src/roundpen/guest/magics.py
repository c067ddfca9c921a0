"""The IPython syntax that models use from habit: `!command` and a few magics. Each is rewritten as a call."""

from __future__ import annotations

import ast
import os
import re
import shlex
import subprocess
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAGIC_LINE = re.compile(r"([ \t]*)(!|%\w+)(.*)", re.DOTALL)
_CELL_MAGIC = re.compile(r"\s*%%(bash|sh|writefile)\b(.*)\n")
_PLACEHOLDER = re.compile(r"(\{\{|\}\}|\$\$)|\{([^{}]+)\}|\$(\w+)")
#: These set up a notebook's display, which needs no setting up here.
_IGNORED = ("%matplotlib", "%config")


def parse(lines: list[str], filename: str) -> ast.Module:
    """Parse a cell that is not plain Python. Only lines that Python refuses are rewritten, so strings are safe."""
    code, lines = "".join(lines), list(lines)
    if match := _CELL_MAGIC.match(code):
        return ast.parse(_call("run_cell_magic", match[1], match[2], code[match.end() :]), filename)
    while True:
        try:
            return ast.parse("".join(lines), filename)
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            match = _MAGIC_LINE.match(lines[index])
            if not match or match[2] not in ("!", "%pip", "%cd", *_IGNORED):
                raise
            end = index + 1
            while end < len(lines) and lines[end - 1].endswith("\\\n"):
                end += 1
            rest = "".join([match[3], *lines[index + 1 : end]]).strip()
            call = f"{match[1]}{_call('run_line_magic', match[2], rest)}\n"
            lines[index:end] = [call, *["\n"] * (end - index - 1)]  # later lines keep their numbers


def run_line_magic(name: str, argument: str) -> None:
    if name in _IGNORED:
        return
    caller = sys._getframe(1)
    argument = _expand(argument, {**caller.f_globals, **caller.f_locals})
    if name == "%cd":
        os.chdir(os.path.expanduser(argument.strip("'\"") or "~"))
        print(os.getcwd())
    elif status := _run(f"{shlex.quote(sys.executable)} -m pip {argument}" if name == "%pip" else argument):
        print(f"[Exit code {status}.]")  # as in a notebook, the cell goes on


def run_cell_magic(name: str, argument: str, body: str) -> None:
    if name == "writefile":
        *options, path = shlex.split(argument) or [""]
        with open(os.path.expanduser(path), "a" if {"-a", "--append"} & {*options} else "w") as file:
            file.write(body if body.endswith("\n") else body + "\n")
        print(f"Wrote {path}.")
    elif status := _run(body):
        raise ChildProcessError(f"Exit code {status}.")


def _call(function: str, *arguments: str) -> str:
    return f"__import__({__name__!r}, fromlist=['']).{function}(*{arguments!r})"


def _run(command: str) -> int:
    import shutil

    return subprocess.call(command, shell=True, executable=shutil.which("bash"), stderr=subprocess.STDOUT)


def _expand(command: str, variables: dict[str, Any]) -> str:
    """Fill in `{expression}` and `$name`. As in IPython, the command stays as it is if any of them fails."""

    def fill(match: re.Match[str]) -> str:
        if match[1]:
            return match[1][0]
        is_quoted = match[3] and command.count("'", match.end()) % 2
        return match[0] if is_quoted else str(eval(match[2] or match[3], variables))

    try:
        return _PLACEHOLDER.sub(fill, command)
    except Exception:
        return command
