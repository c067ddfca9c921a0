"""What the guest knows and holds between calls."""

from __future__ import annotations

import os
import sys
import time

from .limits import Limits
from .loop import Loop
from .processes import Processes, read_proc
from .users import User

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .limits import ListKernels

# Nobody is there to page, edit or answer.
UNATTENDED = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "TERM": "dumb",
    "NO_COLOR": "1",
    "COLUMNS": "200",
    "MPLBACKEND": "Agg",
    "PYTHONUNBUFFERED": "1",
}


class Guest:
    """What all clients share. `commands` and `kernels` keep a shell state and a kernel under each client's number."""

    def __init__(self, loop: Loop, bundle: dict[str, Any], list_kernels: ListKernels) -> None:
        self.loop, self.bundle = loop, bundle
        self.started = time.time()
        self.processes = Processes(loop)
        self.limits = Limits(loop, self.processes, list_kernels)
        self.temporary: list[str] = []
        self.keeps_background = self.plain_users = False  # see `Sandbox.prepare_for_tests`

    def configure(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.user = User(settings["user"])
        self.python: list[str] = settings["python"] or [sys.executable]
        self.scratch = self._make_scratch()
        self.workspace: str = settings["workspace"] or os.path.join(self.scratch, "workspace")
        self._make_own_folder(self.workspace)
        self.workspace = os.path.realpath(self.workspace)
        self.env = self.env_for(self.user)

    def become(self, user: User) -> None:
        """Make another user the agent's, with a new scratch folder in the old one's place."""
        self.user = user
        self._make_own_folder(self.scratch, 0o700)
        self.env = self.env_for(user)

    def user_of(self, request: dict[str, Any]) -> User:
        return User(request["user"]) if request.get("user") else self.user

    def env_for(self, user: User, *, plain: bool = False) -> dict[str, str]:
        home = user.home if user.is_other else os.environ.get("HOME", user.home)
        with user:
            has_home = home != "/" and os.access(home, os.W_OK)
        defaults = {"LANG": "C.UTF-8", "PATH": "/usr/local/bin:/usr/bin:/bin", "SHELL": "/bin/sh"}
        identity = {"HOME": home if has_home else self.scratch, "USER": user.name}
        if plain:
            env = {"PATH": defaults["PATH"], **os.environ, "HOME": identity["HOME"]}
            if b"LC_CTYPE=" not in read_proc(os.getpid(), "environ"):  # Python sets it for itself
                env.pop("LC_CTYPE", None)
            return {**env, **self.settings["env"]}
        return {**defaults, **os.environ, **identity, **UNATTENDED, **self.settings["env"]}

    def _make_scratch(self) -> str:
        path = os.path.join(os.environ.get("TMPDIR", "/tmp"), f"roundpen-{os.urandom(4).hex()}")
        self._make_own_folder(path, 0o700)
        self.temporary.append(path)
        return path

    def _make_own_folder(self, path: str, mode: int = 0o755) -> None:
        """Make a folder for the agent's user. One that holds something already stays whose it is."""
        os.makedirs(path, mode, exist_ok=True)
        if self.user.is_other and not os.listdir(path):
            os.chown(path, self.user.uid, self.user.gid)
