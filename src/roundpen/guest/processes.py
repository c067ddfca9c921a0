"""Starting processes, and ending everything that they started.

Each command and each cell has a mark: a number in a resource limit that Linux no longer uses. Processes
inherit it through fork, exec and setsid, so it tells a job's orphans from an earlier job's daemons. Making
every shell a subreaper would do that too, but takes a fork of the guest, which doubles the cost of a command.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
from contextlib import suppress

from .enforcement import is_gvisor
from .loop import Loop, Reader, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Mapping, NoReturn, Sequence

RLIMIT_LOCKS = 10
RSS_LIMIT = 22  # its place in a process's `stat`, counted from the state
MARKS = range(1 << 40, 1 << 41)
HIGHEST_CHILD_FD = 9  # the highest that a POSIX shell can name
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
TERM_GRACE = 0.3
KILL_PATIENCE = 5.0
#: When memory runs out, Linux ends the copy of a kernel that writes a checkpoint first, then a job, and the guest last.
FIRST_TO_KILL, JOB_OOM_SCORE = 1000, 500


def set_oom_score(score: int) -> None:
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(str(score))


def set_mark(mark: int) -> None:
    """Mark this process, and so all that it starts from now on."""
    if sys.platform == "linux":
        # gVisor has only the second. Elsewhere that is the worse choice, since Slurm and `ulimit -m` set it.
        for limit in (RLIMIT_LOCKS, resource.RLIMIT_RSS):
            with suppress(ValueError, OSError):
                resource.setrlimit(limit, (mark, resource.getrlimit(limit)[1]))
                break


class Child:
    """A process that the guest started. `exit_code` is 128 + N after signal N, as in a shell."""

    def __init__(self, pid: int, mark: int, exit_code: int | None = None) -> None:
        self.pid, self.mark, self.exit_code = pid, mark, exit_code

    @property
    def ended(self) -> bool:
        return self.exit_code is not None


class Processes:
    """Every process below the guest, which is their PID 1 or their subreaper."""

    def __init__(self, loop: Loop) -> None:
        self._children: dict[int, Child] = {}
        self._last_mark = MARKS.start
        read, write = os.pipe()
        os.set_blocking(write, False)
        signal.set_wakeup_fd(write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        Reader(loop, read, lambda _: self._reap())
        while os.open(os.devnull, os.O_RDONLY) < HIGHEST_CHILD_FD:
            pass  # with the low numbers taken, no pipe of ours is overwritten on its way to a child

    def new_mark(self) -> int:
        self._last_mark += 1
        return self._last_mark

    def spawn(self, argv: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int]) -> Child:
        """Start a process with no terminal. `fds` maps its descriptors to ours, which are then closed."""
        mark = self.new_mark()
        set_mark(mark)
        try:
            pid = os.posix_spawnp(
                argv[0],
                list(argv),
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in fds.items()],
                setsid=True,
                setsigdef=IGNORED_BY_PYTHON,
            )
        except NotImplementedError:  # a Python that was built for an old C library, as conda's is
            pid = os.fork() or _become(argv, env, fds)
        finally:
            for fd in fds.values():
                os.close(fd)
        child = self._children[pid] = Child(pid, mark)
        return child

    async def end_job(self, child: Child) -> None:
        """End a child and whatever came of it."""
        await self.end(lambda: self.marked(child.mark, leader=child.pid), group=child.pid)

    async def end_marked(self, mark: int, spare: int) -> None:
        await self.end(lambda: self.marked(mark) - {spare})

    async def end_all(self) -> None:
        for child in list(self._children.values()):
            send(-child.pid, signal.SIGKILL)
        await self.kill(lambda: set(descendants()))

    def marked(self, mark: int, leader: int | None = None) -> set[int]:
        """The live processes that bear a mark or are in `leader`'s session."""
        return {pid for pid, session in descendants().items() if session == leader or mark_of(pid) == mark}

    async def end(self, find: Callable[[], set[int]], group: int | None = None) -> None:
        for pid in find() or ({-group} if group else ()):  # without /proc, the group is all that we know
            send(pid, signal.SIGTERM)
        deadline = time.monotonic() + TERM_GRACE
        while find() and time.monotonic() < deadline:
            await sleep(0.02)
        if group:
            send(-group, signal.SIGKILL)
        await self.kill(find)

    async def kill(self, find: Callable[[], set[int]]) -> None:
        """Kill what `find` finds, until it finds nothing."""
        deadline = time.monotonic() + KILL_PATIENCE
        # Stopped first, none can fork into a freed slot. But gVisor would hang up on the rest of their group.
        signals = (signal.SIGKILL,) if is_gvisor() else (signal.SIGSTOP, signal.SIGKILL)
        # The time comes first, so that what a slow search has found is still killed.
        while time.monotonic() < deadline and (pids := find()):
            for number in signals:
                for pid in pids:
                    send(pid, number)
            await sleep(0.002)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = waited
                if child := self._children.pop(pid, None):
                    signalled = os.WIFSIGNALED(status)
                    child.exit_code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)


def _become(argv: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int]) -> NoReturn:
    """In a fork of the guest, do what `posix_spawnp` would have."""
    try:
        for theirs, ours in fds.items():
            os.dup2(ours, theirs)
        os.setsid()
        for number in IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        os.write(2, f"Cannot start {argv[0]}: {error.strerror}\n".encode())
    finally:
        os._exit(126)


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def descendants() -> dict[int, int]:
    """The live processes below the guest, each with its session. A zombie's other threads may still run."""
    return {pid: int(stat[3]) for pid, stat in family().items() if stat[0] != b"Z" or int(stat[17]) > 1}


def family() -> dict[int, list[bytes]]:
    """All processes below the guest, each with the fields of its `stat` from the state on."""
    children: dict[int, dict[int, list[bytes]]] = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit() and (stat := read_proc(int(name), "stat")):
            fields = stat.rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), {})[int(name)] = fields
    found: dict[int, list[bytes]] = {}
    parents = [os.getpid()]
    while parents:
        below = children.pop(parents.pop(), {})
        found.update(below)
        parents += below
    return found


def read_proc(pid: int, name: str) -> bytes:
    """A file of /proc, or nothing if the process has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def mark_of(pid: int) -> int | None:
    words = read_proc(pid, "limits").partition(b"Max file locks")[2].split()
    if not (words and words[0].isdigit()):
        words = read_proc(pid, "stat").rpartition(b")")[2].split()[RSS_LIMIT:]
    return int(words[0]) if words and int(words[0]) in MARKS else None
