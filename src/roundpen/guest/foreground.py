"""Which processes a shell or a kernel is waiting for. All others below it are background jobs.

There is no terminal to ask. But a program waits for the child that it started last, and a shell for that child's
whole pipeline. A child that was plainly put in the background is not waited for, even if it came last.
"""

from __future__ import annotations

import os
import signal

from .processes import descendants, family

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .state import Guest

# Places in a process's `stat`, counted from its state.
PARENT, SESSION, START_TIME, BLOCKED, IGNORED = 1, 3, 19, 29, 30


async def end_foreground(guest: Guest, root: int, *, spare_root: bool = False) -> None:
    """End a process and those that it is waiting for. Its background jobs go on."""
    with guest.user:  # only their own user may look at their descriptors
        found = _foreground(root) | (set() if spare_root else {root})
    await guest.processes.end(lambda: found.intersection(descendants()))


def _foreground(root: int) -> set[int]:
    """The processes below `root` that it is waiting for, and those that they are waiting for."""
    stats, found, parents = family(), set(), [root]
    youngest_first = sorted(stats, key=lambda pid: (int(stats[pid][START_TIME]), pid), reverse=True)
    while parents:
        parent, reader = parents.pop(), None
        for pid in (each for each in youngest_first if int(stats[each][PARENT]) == parent):
            is_in_pipeline = reader is None or _pipe(reader, 0) in (_pipe(pid, 1), _pipe(pid, 2))
            if is_in_pipeline and not _is_detached(pid, stats[pid]):
                found.add(reader := pid)
                parents.append(pid)
    return found


def _is_detached(pid: int, stat: list[bytes]) -> bool:
    """A shell's `&` makes a process ignore SIGINT. So does a call of system(), which also blocks SIGCHLD."""
    ignores_interrupt = int(stat[IGNORED]) >> signal.SIGINT - 1 & 1
    is_in_system = int(stat[BLOCKED]) >> signal.SIGCHLD - 1 & 1
    return int(stat[SESSION]) == pid or bool(ignores_interrupt and not is_in_system)


def _pipe(pid: int, fd: int) -> str | None:
    """The pipe at a descriptor. Two that cannot be read compare equal, which errs towards ending them."""
    try:
        target = os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return None
    return target if target.startswith("pipe:") else f"file {pid}"
