"""Telling when a limit was what ended a process."""

from __future__ import annotations

from contextlib import suppress

_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Limits:
    def __init__(self) -> None:
        self._oom_kills = _count_oom_kills()

    def ran_out_of_memory(self) -> bool:
        """Whether a process was killed for want of memory since this was last asked."""
        before, self._oom_kills = self._oom_kills, _count_oom_kills()
        return self._oom_kills > before


def _count_oom_kills() -> int:
    for path in _OOM_COUNTERS:
        with suppress(OSError), open(path, "rb") as file:
            return sum(int(line.split()[1]) for line in file if line.startswith(b"oom_kill "))
    return 0
