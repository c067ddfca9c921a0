"""A shell's directory and exports, as a script that puts them back in another sandbox."""

import shlex

from roundpen.runs.redaction import Redactor
from roundpen.sandbox.sandbox import Sandbox

PRINT_STATE = "printf '%s\\0' \"$PWD\"; env -0"
SHELLS_OWN = ("PWD", "OLDPWD", "SHLVL", "_")


class ShellState:
    """The variables that the sandbox was given may be secrets, so only what the agent changes is kept."""

    def __init__(self, sandbox: Sandbox, redactor: Redactor) -> None:
        self._sandbox, self._redactor = sandbox, redactor
        self._given: dict[str, str] | None = None

    async def note_start(self) -> None:
        """Call this before each of the agent's commands. Only the first time counts."""
        if self._given is None:
            _, self._given = await self._read()

    async def script(self) -> str:
        folder, exports = await self._read()
        given, workspace = self._given or {}, self._sandbox.workspace
        lines = [] if folder == workspace else [f"cd -- {shlex.quote(from_workspace(folder, workspace))}"]
        lines += [
            f"export {name}={shlex.quote(text)}" for name, text in exports.items() if given.get(name) != text
        ]
        lines += [f"unset {name}" for name in given.keys() - exports.keys() if exports]
        return "\n".join(line for line in lines if not self._redactor.holds_a_key(line))

    async def _read(self) -> tuple[str, dict[str, str]]:
        folder, *pairs = (await self._sandbox.run_command(PRINT_STATE)).stdout.split("\0")
        exports = (pair.partition("=") for pair in pairs)
        return folder, {
            name: text for name, _, text in exports if name.isidentifier() and name not in SHELLS_OWN
        }


def from_workspace(folder: str, workspace: str) -> str:
    """Another backend may have its workspace elsewhere."""
    is_inside = f"{folder}/".startswith(f"{workspace}/")
    return "." + folder.removeprefix(workspace) if is_inside else folder or "."
