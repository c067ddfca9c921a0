"""The Apptainer backend."""

import json
import os
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path

from roundpen.backends.local.bubblewrap import OWN_SETTINGS, PROTECT_DEVICES, WORKSPACE
from roundpen.backends.local.cgroups import Groups
from roundpen.backends.local.process import GuestProcess, start_process
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SandboxStartError, SetupError
from roundpen.core.validation import StrPath, check_fields
from roundpen.sandbox.connection import Connection

ISOLATE = (
    *(
        "--containall",
        "--no-privs",
        "--no-eval",
        "--no-nv",
        "--no-rocm",
        "--hostname",
        "sandbox",
        "--pwd",
        "/",
    ),
    *("--no-mount", "bind-paths,hostfs,cwd,home,tmp,sys"),
    "--no-init",  # so the guest is PID 1
)
#: What root's processes could write to even without capabilities.
KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")


@dataclass(frozen=True, kw_only=True)
class ApptainerCodeExecToolProvider(CodeExecToolProvider):
    """A sandbox in an Apptainer container, as on a university's cluster. It needs neither root nor a daemon.

    It also takes the settings of `CodeExecToolProvider`, except for `cpus` and `packages`.

    Args:
        image: A SIF file, or a folder that holds an unpacked image. It needs `python3`, 3.8 or later.

    Raises:
        SetupError: A setting is wrong, or cannot be enforced.

    Example:
        ```python
        from roundpen import ApptainerCodeExecToolProvider

        sandbox = ApptainerCodeExecToolProvider(image="python.sif", memory_mb=4096)
        ```
    """

    image: StrPath = field(kw_only=False)

    def __post_init__(self) -> None:
        check_fields(self, ApptainerCodeExecToolProvider)
        super().__post_init__()
        given = os.fspath(self.image)
        if not given or "://" in given:
            raise SetupError(
                f"image must be a SIF file or a folder, and it is {given!r}. "
                "To make one, run: apptainer pull python.sif docker://python:3.12-slim"
            )
        # Absolute, so that a run can be resumed from another folder.
        object.__setattr__(self, "image", os.path.abspath(os.path.expanduser(given)))

    def enforces(self) -> set[str]:
        return {"network", "allow_list", "mounts", "memory_mb", "max_processes"}

    async def prepare(self) -> None:
        """Check that Apptainer and the image are there. Opening a sandbox does this by itself.

        Raises:
            SetupError: There is no such image.
            SandboxStartError: Apptainer is not installed.
        """
        if not os.path.exists(self.image):  # noqa: ASYNC240
            raise SetupError(f"There is no image {self.image}. Give the path of a SIF file or of a folder.")
        if problem := apptainer_problem():
            raise SandboxStartError(problem)

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        await self.prepare()
        async with start_process(self._describe_process) as connection:
            yield replace(connection, details={"backend": "apptainer", "image": str(self.image)})

    def _describe_process(self, folder: Path, groups: Groups) -> GuestProcess:
        is_offline = self.network != "open"
        writable = {inside: folder / Path(inside).name for inside in (WORKSPACE, "/tmp", "/dev/shm")}
        for path in writable.values():
            path.mkdir()
        mounts = {os.path.normpath(inside): host for inside, host in self.resolved_mounts().items()}
        read_only = _name_service(folder, is_offline) | mounts
        _make_mount_points(read_only, writable)
        command = [shutil.which("apptainer") or "apptainer", "--quiet", "exec", *ISOLATE]
        if os.geteuid() == 0:
            command = ["unshare", "--mount", *PROTECT_DEVICES, *command]
            kernel = (Path("/proc", name) for name in KERNEL_SETTINGS)
            read_only |= {str(path): path for path in kernel if path.exists()}
        if os.path.isfile(self.image) and not os.access("/dev/fuse", os.R_OK | os.W_OK):
            command.append("--unsquash")  # the file cannot be mounted, so it is unpacked into our folder
        if is_offline:
            command += ["--net", "--network", "none"]
        for inside, host in (writable | read_only).items():
            command += ["--mount", _bind(host, inside) + ",ro" * (inside in read_only)]
        kinds = ("pid", "ipc", "net") if is_offline else ("pid", "ipc")
        request = {
            "namespaces": {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in kinds},
            "inodes": {inside: host.stat().st_ino for inside, host in (writable | read_only).items()},
            "read_only": list(read_only),
        }
        python, *guest = self.guest_command()
        entry = files(__package__).joinpath("entry.py").read_text()
        command += [str(self.image), python, "-I", "-c", entry, json.dumps(request), *guest]
        # Apptainer takes options from its variables, so it gets none of the user's, and keeps its files in ours.
        own = {f"APPTAINER_{name}DIR": str(folder) for name in ("TMP", "CACHE", "CONFIG")}
        return GuestProcess(command, {"PATH": os.environ.get("PATH", os.defpath), **own}, WORKSPACE)


def apptainer_problem() -> str | None:
    """Why Apptainer cannot be used and what to do about it, or None if it is installed."""
    if sys.platform != "linux":
        return "Apptainer needs Linux. Use the Docker backend here."
    if shutil.which("apptainer"):
        return None
    return "There is no apptainer on the PATH. Install it, or on a cluster try: module load apptainer"


def _name_service(folder: Path, is_offline: bool) -> dict[str, Path]:
    """The files by which names are looked up. Only a sandbox on the host's network sees the host's."""
    if not is_offline:
        return {"/etc/hosts": Path("/etc/hosts")}
    (folder / "hosts").write_text(OWN_SETTINGS["hosts"])
    (folder / "resolv.conf").touch()
    return {f"/etc/{name}": folder / name for name in ("hosts", "resolv.conf")}


def _make_mount_points(mounts: dict[str, Path], writable: dict[str, Path]) -> None:
    """Apptainer makes those in the image, but none within another mount."""
    for inside, host in mounts.items():
        for top, folder in writable.items():
            if Path(inside).is_relative_to(top):
                point = folder / Path(inside).relative_to(top)
                point.parent.mkdir(parents=True, exist_ok=True)
                point.mkdir(exist_ok=True) if host.is_dir() else point.touch()


def _bind(host: Path, inside: str) -> str:
    """Apptainer reads this as a line of CSV, so a path may hold a comma or a colon."""
    fields = ("type=bind", f"source={host}", f"destination={inside}")
    return ",".join('"' + each.replace('"', '""') + '"' for each in fields)
