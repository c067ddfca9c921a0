"""Finding the work that a plain copy of the workspace would miss: files still open, and files saved elsewhere."""

from __future__ import annotations

import gc
import io
import os
import stat
import sys
from contextlib import suppress

from .kernels import kernels
from .processes import descendants, family
from .tree import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Call
    from .repl import Repl
    from .state import Guest

BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
#: How a zip archive, a Parquet file, an Arrow file and a PDF start, and what each has near its end.
ENDINGS = ((b"PK\3\4", b"PK\5\6"), (b"PAR1", b"PAR1"), (b"ARROW1", b"ARROW1"), (b"%PDF-", b"%%EOF"))
LONGEST_ENDING = 2**16 + 22  # a zip's, with its comment
#: Linux makes up the files under these, with the present as their time.
VIRTUAL = ("/proc", "/sys", "/dev")
#: A folder below one of these is taken for a folder of outputs. Elsewhere it may be a whole installation.
PLACES_FOR_FOLDERS = ("/tmp/", "/mnt/")


async def list_open(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """List the files that the client's kernel, and those that other processes, have open for writing."""
    kernel = kernels.get(request["client"])
    kernel_pid = kernel.child.pid if kernel and not kernel.child.ended else None
    with guest.user:
        by_process = {pid: _open_for_writing(pid) for pid in family()}
    in_kernel = by_process.pop(kernel_pid or 0, set())
    return {
        "in_kernel": sorted(in_kernel),
        "in_background": sorted(set().union(*by_process.values()) - in_kernel),
        "needs_flush": bool(kernel_pid and (in_kernel or sys.platform != "linux")),
        # The guest starts each of its own children in a new session.
        "has_background_jobs": any(pid != session for pid, session in descendants().items()),
    }


def flush_plain_files() -> list[str]:
    """In the kernel, write out the buffers of ordinary open files. Return the files for which that failed."""
    failed = []
    for each in gc.get_objects():
        if issubclass(type(each), BUFFERED):
            with suppress(OSError, ValueError, AttributeError):  # it is closed, or is not a file on disk
                if each.writable() and stat.S_ISREG(os.fstat(each.fileno()).st_mode):
                    try:
                        each.flush()
                    except OSError:
                        failed.append(os.path.realpath(str(each.name)))
    return failed


def flush(repl: Repl, request: dict[str, Any]) -> dict[str, object]:
    """In the kernel, write out what files and databases hold back, and list those that are incomplete even so."""
    sqlite, threading = sys.modules.get("sqlite3"), sys.modules.get("threading")
    unsaved, unclosed = flush_plain_files(), []
    for each in gc.get_objects():
        # Streams such as gzip's write their ending only when they are closed.
        if io.BufferedIOBase in type(each).__mro__:
            with suppress(Exception):
                if each.writable():
                    unclosed.append(os.readlink(f"/proc/self/fd/{each.fileno()}"))
        elif sqlite and issubclass(type(each), sqlite.Connection):
            with suppress(sqlite.Error):
                if each.in_transaction:
                    unsaved += [row[2] for row in _query(each, "PRAGMA database_list")]
                else:
                    _query(each, "PRAGMA wal_checkpoint(TRUNCATE)")
    has_threads = bool(threading and threading.active_count() > 1)
    return {"unsaved": unsaved, "unclosed": unclosed, "has_threads": has_threads}


async def find_cut_short(guest: Guest, call: Call, request: dict[str, Any]) -> list[str]:
    """Of the given files, return those that are empty, or that start as their format does and lack its ending."""
    found = []
    for path in request["paths"]:
        with guest.user, suppress(OSError):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                start = file.read(8)
                file.seek(max(os.fstat(file.fileno()).st_size - LONGEST_ENDING, len(start) // 2))
                end = file.read(LONGEST_ENDING)
            if not start or any(start.startswith(first) and last not in end for first, last in ENDINGS):
                found.append(path)
    return found


async def keep_written(guest: Guest, call: Call, request: dict[str, Any]) -> list[str]:
    """Of the given paths, return those outside the workspace that were written since the sandbox started."""
    excluded = (guest.workspace, *VIRTUAL, *guest.settings["mounts"])
    found = []
    for given in request["paths"]:
        path = os.path.normpath(guest.env["HOME"] + given[1:] if given.startswith("~/") else given)
        with guest.user, suppress(OSError, ValueError):
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode) and path.startswith(PLACES_FOR_FOLDERS)
            if (
                (stat.S_ISREG(status.st_mode) or (is_folder and not is_within(guest.workspace, path)))
                and status.st_ctime >= guest.started
                and not any(is_within(os.path.realpath(path), folder) for folder in excluded)
            ):
                found.append(path)
    return found


def _open_for_writing(pid: int) -> set[str]:
    paths = set()
    with suppress(OSError):
        for link in (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")):
            with suppress(OSError):  # the link's own mode says how the file was opened
                if os.lstat(link).st_mode & stat.S_IWUSR and os.path.isfile(link):
                    paths.add(os.readlink(link))
    return paths


def _query(connection: Any, statement: str) -> list[Any]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return list(cursor.execute(statement))
