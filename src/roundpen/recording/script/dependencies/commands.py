"""What a shell command reads and changes."""

import re

from roundpen.recording import known_calls as known
from roundpen.recording.script.dependencies.state import State

#: Parts of a command that change nothing, and that would otherwise seem to.
HARMLESS = re.compile(
    r"\d?>\s*(&\d|/dev/null)|^cd /workspace/? *(&&|;|\n)|\S+ (--version|-V)\b"
    r"|(python\S* -m )?pip3? (list|show|freeze)[^;&|\n]*|unzip -[lp][^;&|>\n]*"
    r"""|sqlite3 [^;&|>"'\n]*["']?(?i:\.tables|\.schema|select )[^;"'>\n]*;?["']?(?= *($|[;&|]))"""
)
INLINE_PYTHON = re.compile(r"""\s*python[\d.]* +(-c +(["'])[^\0]*\2|-? *<<\W*(\w+)\W*?\n[^\0]*\n\3)\s*""")
#: Commands that only print, unless their output is redirected.
PRINTING_COMMANDS = known.any_of(r"""
    ls cat head tail wc file stat du df pwd echo printf [ez]?grep rg cut sort uniq tr column nl od xxd hexdump diff
    cmp tree which type find sed awk jq \w+sum true date env uname whoami nproc free zcat
""")
WRITING_OPTIONS = re.compile(
    r">|\bsed\b.* (-\w*i|--in-place)|\bsort\b.* -o| -(delete|exec)|\$\(|`|\binplace\b"
)
CHANGES_IN_PLACE = re.compile(r">>| -\w*i\b|in-?place")
#: Commands with effects that the record of written files does not show.
LASTING_COMMANDS = re.compile(
    r"(^|[\s;&|(])(cd|export|source|unset|mkdir|rm|rmdir|mv|ln|chmod|nohup)\s|/tmp/|&\s*$", re.M
)


def run_command(state: State, command: str) -> None:
    """Note what a command reads and changes. The record shows which files it wrote, but nothing else."""
    command, written = HARMLESS.sub("", command), list(map(state.file, state.step.written))
    if _only_prints(command):
        state.statement.prints = True
        state.read(state.all_files if re.search(r"[*?]|\bpython", command) else state.files_in(command))
        return
    state.statement.prints = state.step.kind == "shell"
    lasts = bool(LASTING_COMMANDS.search(command))
    if not (lasts or CHANGES_IN_PLACE.search(command)):  # a program that is run again, as after an edit
        state.replace(written, command)
    state.read(state.all_files)
    state.change(written)
    if lasts or not (written or state.step.has_failed):
        state.change([state.any_file])


def _only_prints(command: str) -> bool:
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
