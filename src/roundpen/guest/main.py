"""The guest's life: take the channel, serve it to its end, and leave nothing behind."""

from __future__ import annotations

import os
import resource
import signal
import sys
from importlib import import_module

from .link import Call, Link
from .loop import Loop
from .state import Guest
from .users import User

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
OPEN_FILES = 8192


def main(bundle: dict[str, Any], settings: dict[str, Any]) -> None:
    _harden()
    loop = Loop()
    guest = Guest(loop, bundle, _list_kernels)

    async def handle(call: Call, request: dict[str, Any]) -> object:
        module, _, function = request["op"].partition(".")  # "commands.run" is `run` in commands.py
        return await getattr(import_module(f".{module}", __package__), function)(guest, call, request)

    async def live() -> None:
        await Link(loop, handle).serve(settings["greeting"], settings["lease"])
        if os.getpid() != 1:  # when PID 1 exits, Linux does this
            await guest.processes.end_all()
            _remove(guest.temporary)

    loop.run(live())
    os._exit(0)


async def configure(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """The host's first call."""
    guest.configure(request)
    enforcers = guest.limits.enforce(request["limits"], request["watchdog"], request["check_limits"])
    return {"workspace": guest.workspace, "scratch": guest.scratch, "enforcers": enforcers}


async def detach(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Forget a client's shell state, and end its kernel."""
    from .commands import shells
    from .kernels import have_asked, kernels, spares

    shells.pop(request["client"], None)
    have_asked.discard(request["client"])
    for kernel in filter(None, (kernels.pop(request["client"], None), spares.pop(request["client"], None))):
        kernel.stop()


async def end_processes(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """End all that runs in the sandbox, background jobs and kernels included."""
    await guest.processes.end_all()


async def prepare_for_tests(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    guest.keeps_background = guest.plain_users = True


async def start_over(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    from .commands import drop_spare

    await detach(guest, call, request)
    if (user := User(request["user"])).uid != guest.user.uid:
        drop_spare()
        _remove([guest.scratch])
        guest.become(user)


def _list_kernels() -> dict[int, bool]:
    from .kernels import kernels

    return {each.child.pid: "started" in each.said for each in kernels.values() if not each.child.ended}


def _harden() -> None:
    os.closerange(3, 1024)
    os.chdir("/")
    os.umask(0o022)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:  # each command that leaves a job behind keeps two of ours open
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < OPEN_FILES else OPEN_FILES, hard))
    # Handlers, unlike SIG_IGN, are not passed on to children.
    for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM"):
        signal.signal(signal.Signals[f"SIG{name}"], lambda *_: None)
    if sys.platform == "linux":
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # which keeps the channel in /proc/1/fd from the children
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _remove(folders: list[str]) -> None:
    import shutil

    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
