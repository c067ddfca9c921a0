"""Limits on gVisor, which is one program to the engine, so that a cgroup could only end the whole sandbox.

The guest's watchdog enforces them instead. The cgroup stays as a last resort, with room for gVisor's own memory and
threads, for /dev/shm, and for what a program takes between two of the watchdog's checks.
"""

from typing import TYPE_CHECKING

from roundpen.backends.docker.engine import is_rootless, starting
from roundpen.sandbox.boot import cpus_refused

if TYPE_CHECKING:
    from docker import APIClient

MOST_PIDS = 2**22


def is_named(runtime: str | None) -> bool:
    """Whether a runtime's name gives it away. Under any other name, the launcher notices it."""
    return any(name in (runtime or "").lower() for name in ("runsc", "gvisor"))


def outer_limits(memory: int, processes: int | None) -> tuple[int, int | None]:
    """The cgroup's limits on bytes and on threads, for a sandbox with these."""
    return memory and 2 * memory + 2**30, processes and min(8 * processes + 1024, MOST_PIDS)


def check_cpus(api: "APIClient", runtime: str | None, cpus: float) -> None:
    """The guest cannot see this cgroup, so refuse `cpus` on every engine that may not make it. It blocks."""
    with starting("describe itself"):
        info = api.info()
    arguments = info["Runtimes"].get(runtime or info["DefaultRuntime"], {}).get("runtimeArgs")
    if is_rootless(info) or not info["CpuCfsQuota"] or "ignore-cgroups" in str(arguments):
        raise cpus_refused(cpus)
