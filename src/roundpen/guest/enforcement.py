"""Finding out what really enforces a limit. An engine may accept one and then ignore it, as a rootless one does."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache

CGROUPS = "/sys/fs/cgroup"
#: For each setting, its controller, and the files that hold its limit with cgroup v2 and v1.
FILES = {
    "memory_mb": ("memory", ["memory.max"], ["memory.limit_in_bytes"]),
    "max_processes": ("pids", ["pids.max"], ["pids.max"]),
    "cpus": ("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
}
#: Engines round a quota, and give no less than this many cores.
CPU_TOLERANCE = 0.01
#: The date of its build, as gVisor gives it in /proc/version. It has never changed.
GVISOR_DATE = "Sun Jan 10 15:06:54 PST 2016"
WATCHDOG, NOTHING = "watchdog", "nothing"


def enforcers(limits: dict[str, float]) -> dict[str, str]:
    """For each limit, what holds it here, or has to."""
    return {setting: _enforcer(setting, value) for setting, value in limits.items()}


@lru_cache(maxsize=None)
def is_gvisor() -> bool:
    return GVISOR_DATE in _read("/proc/version")


def own_files(controller: str, v2: str, v1: str) -> list[str]:
    """Where a file of our own group may be, given its names. A container usually has that group as the top."""
    return [
        f"{folder}/{name}"
        for top, key, name in ((CGROUPS, "", v2), (f"{CGROUPS}/{controller}", controller, v1))
        for folder in (*_own_groups(top, key)[-1:], top)
    ]


def _enforcer(setting: str, value: float) -> str:
    if is_gvisor():  # whose real cgroups are out of sight, and whose own enforce nothing
        return "a cgroup outside gVisor (not checked)" if setting == "cpus" else WATCHDOG
    most = {"memory_mb": value * 2**20, "cpus": value + CPU_TOLERANCE}.get(setting, value)
    controller, v2, v1 = FILES[setting]
    for version, top, key, names in ((2, CGROUPS, "", v2), (1, f"{CGROUPS}/{controller}", controller, v1)):
        if any(0 < _limit(folder, names) <= most for folder in _own_groups(top, key)):
            return f"cgroup v{version}"
    if setting != "cpus":
        return WATCHDOG
    return "the number of cores" if (os.cpu_count() or most + 1) <= most else NOTHING


def _own_groups(top: str, controller: str) -> list[str]:
    """Our group and those above it. A container usually has its own mounted as the top."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            parts = path.split("/")
            return [top + "/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return []


def _limit(folder: str, names: list[str]) -> float:
    """A count, or a quota divided by its period. It is not above 0 where there is no limit."""
    with suppress(ValueError):  # such as "max", or no file
        amount, *period = map(int, " ".join(_read(f"{folder}/{name}") for name in names).split())
        return amount / period[0] if period else amount
    return 0


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
