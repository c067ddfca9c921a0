"""What differs between Unix and Windows, on the machine that Roundpen itself runs on."""

import os
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyio.abc import Process

IS_WINDOWS = sys.platform == "win32"
#: Flags for `os.open`. Unix then follows no link, and Windows changes no line ends.
AS_IT_IS: int = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
#: Nobody else can read what Windows has locked, so the lock is on a byte that no file reaches.
LOCKED_BYTE = 2**40
NOT_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"\\|?*]|[. ](/|$)|(^|/)(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|/|$)',
    re.I,
)


def user_id() -> int:
    """The user's number. On Windows that is 0, as is the owner of every file."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file, unless another holds it. The lock ends when the file is closed, or its process dies."""
    try:
        import fcntl
    except ImportError:
        return _try_lock_on_windows(descriptor)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def kill_group(process: "Process") -> None:
    """Kill a process that leads a session, with the rest of its group. Windows ends only the process."""
    with suppress(ProcessLookupError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()


def with_slashes(path: str | os.PathLike[str]) -> str:
    """A path of the host as records and transfers write it. Windows takes that form too."""
    return os.fspath(path).replace(os.sep, "/")


def can_name(path: str) -> bool:
    """Whether a sandbox's relative path means the same on the host. On Windows, `..\\x` would lead out."""
    return not (IS_WINDOWS and NOT_ON_WINDOWS.search(path))


def _try_lock_on_windows(descriptor: int) -> bool:
    msvcrt = import_module("msvcrt")
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    except OSError:  # EACCES, though Wine gives no number
        return False
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)
    return True
