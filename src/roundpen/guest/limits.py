"""Noticing that a limit was reached, so that it costs one job and is reported as that.

A cgroup stops a job at its limit, and we read its counters. Where there is none, we measure for ourselves.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from .enforcement import WATCHDOG, enforcers, own_files
from .loop import Loop, sleep, until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .processes import Processes

    #: Returns the process id of each live kernel, and whether that kernel is far enough along to handle signals.
    ListKernels = Callable[[], dict[int, bool]]

WATCHDOG_INTERVAL = 0.05
COUNTER_INTERVAL = 0.25


class Counter:
    """One line of the first of these files that exists. It is read after every call, so it stays open."""

    def __init__(self, key: bytes, paths: list[str]) -> None:
        self._key, self._fd = key, -1
        for path in paths:
            with suppress(OSError):
                self._fd = os.open(path, os.O_RDONLY)
                break
        self._seen = self._read()

    def has_risen(self) -> bool:
        before, self._seen = self._seen, self._read()
        return self._seen > before

    def _read(self) -> int:
        try:
            words = os.pread(self._fd, 1024, 0).split() if self._fd >= 0 else []
        except OSError:
            return 0
        return int(words[words.index(self._key) + 1]) if self._key in words else 0


class Limits:
    """`breaches` counts how often each limit has cost a process. `ended_mark` is the last job that one ended."""

    def __init__(self, loop: Loop, processes: Processes, list_kernels: ListKernels) -> None:
        self.breaches = {"out_of_memory": 0, "too_many_processes": 0}
        self.ended_mark = 0
        self._loop, self._processes, self._list_kernels = loop, processes, list_kernels
        self._reported = dict(self.breaches)
        self._oom_kills = Counter(b"oom_kill", own_files("memory", "memory.events", "memory.oom_control"))
        self._failed_forks = Counter(b"max", own_files("pids", "pids.events", "pids.events"))
        self._memory = self._max_processes = 0
        self._busy = False

    def enforce(self, limits: dict[str, float], watchdog: bool, check: bool) -> dict[str, str]:
        """With `check`, return what holds each limit, and have the watchdog take over where no cgroup does."""
        found = enforcers(limits) if check else {}
        watchdog = watchdog or WATCHDOG in found.values()
        self._memory = int(limits.get("memory_mb", 0) * 2**20)
        self._max_processes = int(limits.get("max_processes", 0))
        if sys.platform == "linux" and (self._max_processes or (watchdog and self._memory)):
            self._loop.start(self._watch(watchdog))
        return found

    async def report(self) -> dict[str, bool]:
        """Which limits were reached since the last report. By then there is room for the next call."""
        await self.check()
        before, self._reported = self._reported, dict(self.breaches)
        return {name: count > before[name] for name, count in self.breaches.items()}

    async def check(self, measure: bool = False) -> None:
        while self._busy:
            await until(lambda: not self._busy)
        self._busy = True
        try:
            self.breaches["out_of_memory"] += self._oom_kills.has_risen()
            if self._max_processes and ((refused := self._failed_forks.has_risen()) or measure):
                await self._check_processes(refused)
            if self._memory and measure:
                await self._check_memory()
        finally:
            self._busy = False

    async def _watch(self, measure: bool) -> None:
        pause = WATCHDOG_INTERVAL if measure else COUNTER_INTERVAL
        while True:
            await sleep(pause)
            started = time.process_time()
            with suppress(MemoryError, OSError):
                await self.check(measure)
            if measure:  # with much to measure, look less often
                pause = min(max(WATCHDOG_INTERVAL, 20 * (time.process_time() - started)), COUNTER_INTERVAL)

    async def _check_processes(self, refused: bool) -> None:
        from . import watchdog

        tasks = watchdog.count_tasks()
        self.breaches["too_many_processes"] += refused or sum(tasks.values()) > self._max_processes
        # A burst that was refused may be over already, and then nothing has to end.
        if sum(tasks.values()) > self._max_processes * (0.75 if refused else 1):
            await self._end_greediest(tasks)
            self._failed_forks.has_risen()  # its last tries are no news

    async def _check_memory(self) -> None:
        from . import watchdog

        if usage := watchdog.memory_if_over(self._memory):
            self.breaches["out_of_memory"] += 1
            await self._end_greediest(usage)

    async def _end_greediest(self, usage: dict[int, int]) -> None:
        from . import watchdog

        def note(mark: int) -> None:
            self.ended_mark = mark

        await watchdog.end_greediest(self._processes, self._list_kernels(), usage, note)
