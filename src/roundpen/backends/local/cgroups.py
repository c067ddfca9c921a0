"""Limits that Linux enforces. Groups are made below our own or in a new systemd scope, and no other is changed."""

import errno
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from roundpen.backends.local import scopes
from roundpen.core.errors import SandboxStartError
from roundpen.guest.tree import is_within

CONTROLLERS = {"memory_mb": "memory", "max_processes": "pids", "cpus": "cpu"}
CPU_PERIOD = 100_000
#: On top of the limits, for bubblewrap and for the guest, which holds the output of commands.
OWN_MEMORY_MB, OWN_PROCESSES = 64, 2
# The limits are on a group, and the processes in this child of it. In a namespace of its own a process can
# mount the group that it is in, but none above.
INNER = "sandbox"


@dataclass(frozen=True)
class Parent:
    """A group of ours in which we may make others, or in which systemd makes a scope for us."""

    path: Path
    version: int
    by_systemd: bool = False


@dataclass
class Groups:
    """One sandbox's groups: one for each controller with cgroup v1, and one in all with v2."""

    paths: list[Path] = field(default_factory=list)
    #: What the sandbox gets to read, where a container would have it. The guest learns of breaches there.
    mounts: dict[str, Path] = field(default_factory=dict)
    scope: scopes.Scope | None = None

    def create(self, limits: Mapping[str, float]) -> None:
        """Make groups for those of the limits that a cgroup can enforce here."""
        name = f"roundpen-{secrets.token_hex(6)}"
        for setting, parent in own_groups().items():
            if setting not in limits:
                continue
            values = _settings(setting, limits[setting], parent.version)
            if parent.by_systemd:
                self.scope = self.scope or scopes.Scope(parent.path)
                self.scope.values |= values
                self.mounts = {"/sys/fs/cgroup": self.scope.group}
                continue
            group = parent.path / name
            try:
                if group not in self.paths:
                    self.paths.append(group)
                    (group / INNER).mkdir(parents=True)
                _write(group, values)
            except OSError as error:
                raise SandboxStartError(
                    f"Cannot set {setting}={limits[setting]:g} on the cgroup {group}: {error.strerror}."
                ) from error
            if parent.version == 1:
                self.mounts[f"/sys/fs/cgroup/{CONTROLLERS[setting]}"] = group / INNER
            else:
                self.mounts = {"/sys/fs/cgroup": group} if len(self.paths) == 1 else self.mounts

    def in_scope(self, command: list[str], folder: Path) -> list[str]:
        """The command, made to run in the scope if there is one. `folder` is out of the sandbox's reach."""
        return self.scope.run(command, folder) if self.scope else command

    def remove(self) -> None:
        for group in self.paths:
            for folder, _, _ in os.walk(group, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)


def own_groups() -> dict[str, Parent]:
    """For each setting that a cgroup can enforce here, where to make that group."""
    try:
        memberships = Path("/proc/self/cgroup").read_text()
        return find_parents(memberships, Path("/proc/self/mounts").read_text()) or _from_systemd(memberships)
    except OSError:
        return {}


def find_parents(memberships: str, mounts: str) -> dict[str, Parent]:
    ours = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines())
        for controller in controllers.split(",")  # which is "" for v2
    }
    found = {}
    for _, top, kind, options, *_ in (line.split() for line in mounts.splitlines() if " cgroup" in line):
        for setting, controller in CONTROLLERS.items():
            key = "" if kind == "cgroup2" else controller
            if key in ours and (kind == "cgroup2" or (kind == "cgroup" and key in options.split(","))):
                parent = Parent(Path(os.path.normpath(top + ours[key])), 2 if kind == "cgroup2" else 1)
                if is_within(str(parent.path), top) and _is_ours_to_use(parent, controller):
                    found[setting] = parent
    return found


def describe_limits() -> str:
    """What enforces each limit of an isolated local sandbox on this machine."""
    parents = own_groups()
    otherwise = {"memory_mb": "watchdog", "max_processes": "watchdog", "cpus": "not available"}
    return ", ".join(
        f"{setting}: {f'cgroup v{parents[setting].version}' if setting in parents else fallback}"
        for setting, fallback in otherwise.items()
    )


@cache
def _from_systemd(memberships: str) -> dict[str, Parent]:
    """The settings that a trial scope could hold. Many systems delegate memory and processes, but not the CPU."""
    if not (parent := scopes.find_slice(memberships)):
        return {}
    delegated = (parent.parent / "cgroup.controllers").read_text().split()
    settings = [setting for setting, controller in CONTROLLERS.items() if controller in delegated]
    trial = scopes.Scope(parent, {k: v for each in settings for k, v in _settings(each, 64, 2).items()})
    return dict.fromkeys(settings, Parent(parent, 2, by_systemd=True)) if settings and trial.works() else {}


def _write(group: Path, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if "sw" not in name or (group / name).exists():  # swap is not counted everywhere
            (group / name).write_text(str(value))
            if (found := (group / name).read_text().strip()) != str(value):
                raise OSError(errno.EINVAL, f"{name} reads {found!r} and not {value}")


def _is_ours_to_use(parent: Parent, controller: str) -> bool:
    if not os.access(parent.path, os.W_OK):
        return False
    if parent.version == 1:
        return True
    # Only the root group, which has no type, can both hold processes and hand controllers to whole groups.
    handed_down = (parent.path / "cgroup.subtree_control").read_text().split()
    return controller in handed_down and not (parent.path / "cgroup.type").exists()


def _settings(setting: str, value: float, version: int) -> dict[str, object]:
    if setting == "max_processes":
        return {"pids.max": min(int(value) + OWN_PROCESSES, 2**22)}
    if setting == "cpus":
        quota = max(1000, round(value * CPU_PERIOD))
        if version == 1:
            return {"cpu.cfs_period_us": CPU_PERIOD, "cpu.cfs_quota_us": quota}
        return {"cpu.max": f"{quota} {CPU_PERIOD}"}
    size = int((value + OWN_MEMORY_MB) * 2**20)
    if version == 1:
        return {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
    return {"memory.max": size, "memory.swap.max": 0}
