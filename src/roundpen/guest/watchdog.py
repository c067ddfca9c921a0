"""Measuring what runs in the sandbox, and ending the job that took it past a limit."""

from __future__ import annotations

import os
import signal

from .enforcement import is_gvisor
from .loop import sleep
from .processes import FIRST_TO_KILL, Processes, descendants, family, mark_of, read_proc, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    Usage = dict[int, int]  # by process

PAGE = os.sysconf("SC_PAGE_SIZE")
PROCESS_OVERHEAD = 192 * 1024  # about what Linux itself spends on each process
THREADS, RESIDENT = 17, 21


def count_tasks() -> Usage:
    """Threads count, and so do the dead that nobody has reaped, as they do in a cgroup."""
    return {pid: max(int(fields[THREADS]), 1) for pid, fields in family().items()}


def memory_if_over(limit: int) -> Usage:
    """Resident sizes are quick to read and too high. Only past the limit is the slow, fair measure taken."""
    usage = {pid: int(fields[RESIDENT]) * PAGE + PROCESS_OVERHEAD for pid, fields in family().items()}
    if sum(usage.values()) > limit:
        if is_gvisor():  # which has a fair measure only for the whole sandbox
            return usage if _anonymous_memory() + len(usage) * PROCESS_OVERHEAD > limit else {}
        usage = {pid: _own_memory(pid) + PROCESS_OVERHEAD for pid in usage}
    return usage if sum(usage.values()) > limit else {}


async def end_greediest(
    processes: Processes, kernels: dict[int, bool], usage: Usage, on_ending: Callable[[int], None]
) -> None:
    """End the job that uses most, or only one of its processes if that one is mostly to blame.

    `kernels` says whether each kernel handles signals yet. `on_ending` gets the mark of a job before it is ended.
    """
    if first := {pid for pid in usage if read_proc(pid, "oom_score_adj").strip() == b"%d" % FIRST_TO_KILL}:
        usage = {pid: usage[pid] for pid in first}
    jobs: dict[int | None, Usage] = {}
    for pid, amount in usage.items():
        jobs.setdefault(mark_of(pid), {})[pid] = amount
    mark, job = max(jobs.items(), key=lambda item: sum(item[1].values()))
    largest = max(job, key=job.__getitem__)
    if 2 * job[largest] > sum(job.values()):
        await processes.kill(lambda: {largest} & set(descendants()))
    elif mark is not None:
        on_ending(mark)
        await processes.kill(lambda: processes.marked(mark) - kernels.keys())
    for pid, handles_signals in kernels.items():
        if handles_signals:
            send(pid, signal.SIGURG)  # which has it reap its children
    for _ in range(20):  # until they are reaped, the dead keep their places in the process table
        if len(descendants()) >= len(family()):
            break
        await sleep(0.01)


def _anonymous_memory() -> int:
    """That of all processes in gVisor, whose figure includes the files that are kept in memory."""
    with open("/proc/meminfo") as file:
        sizes = {words[0]: int(words[1]) * 1024 for words in map(str.split, file)}
    return sizes["AnonPages:"] - sizes["Shmem:"]


def _own_memory(pid: int) -> int:
    """Pages that forks share count once. Those of mapped files do not count, as Linux can drop them."""
    for name, keys in (
        ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")),
        ("status", (b"RssAnon:", b"RssShmem:")),
    ):
        lines = read_proc(pid, name).splitlines()
        if sizes := [int(line.split()[1]) for line in lines if line.startswith(keys)]:
            return sum(sizes) * 1024
    return 0
