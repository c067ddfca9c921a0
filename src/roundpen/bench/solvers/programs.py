"""Telling a command that never ran from an agent that failed.

An exit status proves nothing, since an agent can exit with 127 itself. So the command's first program is looked up
before it starts, when no agent can have had a part in the result.
"""

import re
from collections.abc import Mapping

from roundpen.sandbox.sandbox import Sandbox

CHECK_TIMEOUT = 30.0
MISSING = "roundpen: missing"

# A word that holds no command, so that evaluating it does nothing.
_WORD = r"""(?:[^\s;&|<>()'"`\\]|\\.|'[^']*'|"(?:[^"`\\$]|\\.|\$(?!\())*+")++"""
_GAP = r"(?:[ \t]|\\\n)++"
# Steps that can be run twice.
_STEP = rf"(?:cd|export|set|unset|source|\.|mkdir -p)(?:{_GAP}{_WORD})*+|\w+={_WORD}"
_FEEDING = rf"\s*+(?:echo|printf|cat)(?:{_GAP}{_WORD})*+[ \t]*\|(?!\|)"
_WRAPPERS = rf"(?:(?:exec|env|nohup|setsid|timeout{_GAP}\d\S*){_GAP})*+"
_START = re.compile(
    rf"(?P<steps>(?:\s*+(?:#.*\n|(?:{_STEP})[ \t]*(?:&&|;|\n)))*+)(?:{_FEEDING})?\s*+{_WRAPPERS}"
    rf"(?P<variables>(?:\w+=(?:{_WORD})?{_GAP})*+){_WRAPPERS}"
    rf"(?![-#]|\w+=|\d+[<>])(?P<words>{_WORD}(?:{_GAP}{_WORD}){{0,2}})(?=[\s;&|<>]|$)"
)
# A command that runs even if the first program did not, and that can do more than hide its failure.
_ANOTHER_COMMAND = re.compile(r"(?:\|\||;|(?<![&>])&(?![&>])|(?<!\\)\n)\s*+(?!$|(?:true|exit|echo)\b)")
# Its arguments are a command's first words. It fails if the program, its interpreter or its script is missing.
_CAN_RUN = """
can_run() {
    [ $# -gt 0 ] || return 0
    found=$(command -v "$1") || return 1
    case $found in */*) ;; *) return 0 ;; esac
    [ -f "$found" ] && [ -x "$found" ] || return 1
    case ${found##*/}:$2 in
    sh:[!-]*.sh | bash:[!-]*.sh) [ -r "$2" ] || command -v "$2"; return ;;
    python*:[!-]*.py | node:[!-]*.js) [ -r "$2" ]; return ;;
    python*:-m)
        "$found" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "${3%%.*}"; return ;;
    esac
    [ "$(head -c 2 "$found")" = '#!' ] && IFS= read -r line <"$found" || return 0
    set -f -- ${line#??}
    case $1:$2 in */env:[!-]*) command -v "$2" ;; *) [ -x "$1" ] ;; esac
}
"""


async def cannot_start(sandbox: Sandbox, command: str, env: Mapping[str, str]) -> bool:
    """Whether `command` can do nothing, since its first program is missing or cannot be run.

    This is False wherever that is not certain, as for `optional-step; agent`.
    """
    start = _START.match(command)
    if not start or _ANOTHER_COMMAND.search(re.sub(_WORD, _plain_word, command[start.end() :])):
        return False
    check = f"{start['steps']} set +eu && {start['variables']} can_run {start['words']} || echo {MISSING}"
    result = await sandbox.run_command(f"{_CAN_RUN}\n(\n{check}\n)", env=env, timeout=CHECK_TIMEOUT)
    return MISSING in result.stdout


def _plain_word(word: re.Match[str]) -> str:
    """Hide what a word quotes, which may look like an operator."""
    return word[0] if word[0].isalpha() else "word"
