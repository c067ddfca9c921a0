"""A shell's directory and exports, as a script that puts them back in another sandbox."""

import shlex
from collections.abc import Callable

from roundpen.sandbox.sandbox import Sandbox

PRINT_STATE = "printf '%s\\0' \"$PWD\"; env -0"
SHELLS_OWN = ("PWD", "OLDPWD", "SHLVL", "_")


class ShellState:
    """The variables that the sandbox was given may be secrets, so only what the agent changes is kept."""

    def __init__(self, sandbox: Sandbox, is_secret: Callable[[str], bool] = lambda _: False) -> None:
        self._sandbox, self._is_secret = sandbox, is_secret
        self._given: dict[str, str] | None = None

    async def script(self) -> tuple[str, tuple[str, ...]]:
        """Returns the script, and the names of the exports that it leaves out because they are secret."""
        if self._given is None:
            async with self._sandbox.attach() as fresh:
                _, self._given = await _read(fresh)
        folder, exports = await _read(self._sandbox)
        changed = {name: text for name, text in exports.items() if self._given.get(name) != text}
        secret = tuple(name for name, text in changed.items() if self._is_secret(text))
        lines = [f"export {name}={shlex.quote(text)}" for name, text in changed.items() if name not in secret]
        lines += [f"unset {name}" for name in self._given.keys() - exports.keys() if exports]
        if folder not in ("", self._sandbox.workspace):
            lines.append(f"cd -- {shlex.quote(_from_workspace(folder, self._sandbox.workspace))}")
        return "\n".join(lines), secret


async def restore_shell(sandbox: Sandbox, script: str) -> list[str]:
    """Run a script of `ShellState`. Returns a sentence on what did not come back, if anything."""
    if script and (result := await sandbox.run_command(script)).exit_code:
        return [f"The shell is not in the folder that it was in: {result.stderr.strip()[-200:]}."]
    return []


async def _read(sandbox: Sandbox) -> tuple[str, dict[str, str]]:
    folder, *pairs = (await sandbox.run_command(PRINT_STATE)).stdout.split("\0")
    exports = (pair.partition("=") for pair in pairs)
    return folder, {name: text for name, _, text in exports if name.isidentifier() and name not in SHELLS_OWN}


def _from_workspace(folder: str, workspace: str) -> str:
    """Another backend may have its workspace elsewhere."""
    is_inside = f"{folder}/".startswith(f"{workspace}/")
    return "." + folder.removeprefix(workspace) if is_inside else folder
