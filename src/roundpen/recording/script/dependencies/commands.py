"""What a shell command reads and changes."""

import re

from roundpen.recording.script.dependencies import known_calls as known
from roundpen.recording.script.dependencies.state import State

HARMLESS_REDIRECTS = re.compile(r"\d?>\s*(&\d|/dev/null)")
INLINE_PYTHON = re.compile(r"""\s*python[\d.]* +(-c +(["'])[^\0]*\2|-? *<<\W*(\w+)\W*?\n[^\0]*\n\3)\s*""")
#: Commands that only print, unless their output is redirected.
PRINTING_COMMANDS = known.any_of(r"""
    ls cat head tail wc file stat du df pwd echo printf [ez]?grep rg cut sort uniq tr column nl od xxd hexdump diff
    cmp tree which type find sed awk jq \w+sum true date env uname whoami nproc free sleep zcat
""")
WRITING_OPTIONS = re.compile(
    r">|\bsed\b.* (-\w*i|--in-place)|\bsort\b.* -o| -(delete|exec)|\$\(|`|\binplace\b"
)
#: Commands with effects that the record of written files does not show.
LASTING_COMMANDS = re.compile(
    r"(^|[\s;&|(])(cd|export|source|unset|mkdir|rm|rmdir|mv|ln|chmod|nohup)\s|/tmp/|&\s*$", re.M
)


def run_command(state: State, command: str) -> None:
    """Note what a command reads and changes. The record shows which files it wrote, but nothing else."""
    if _only_prints(command):
        state.statement.prints = True
        state.read(state.files.values() if re.search(r"[*?]|\bpython", command) else state.files_in(command))
        return
    state.statement.prints = state.step.kind == "shell"
    state.read(state.files.values())
    state.change(map(state.file, state.step.written))
    if LASTING_COMMANDS.search(command) or not (state.step.written or state.step.has_failed):
        state.change([state.any_file])


def _only_prints(command: str) -> bool:
    command = HARMLESS_REDIRECTS.sub("", command)
    if INLINE_PYTHON.fullmatch(command):
        calls = re.findall(r"([\w.]+)\(", command)
        return not any(
            known.WRITES.fullmatch(name := path.rpartition(".")[2])
            or known.CHANGES_FILES.fullmatch(path)
            or name in ("commit", "close")
            for path in calls
        ) and not re.search(r"""["'][wax]b?\+?\\?["']""", command)
    unquoted = re.sub(r"""'[^']*'|"[^"$`]*\"""", "", command)
    programs = re.findall(r"(?:^|[;&|\n])\s*([^\s;&|]+)", unquoted)
    return all(map(PRINTING_COMMANDS.fullmatch, programs)) and not WRITING_OPTIONS.search(unquoted)
