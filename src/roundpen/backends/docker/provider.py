"""The settings of a Docker sandbox, and the container that they stand for."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, Literal

from roundpen.backends.docker import gvisor
from roundpen.backends.docker.container import Container
from roundpen.backends.docker.engine import is_remote, open_engine
from roundpen.backends.docker.images import ContainerImage, Images
from roundpen.backends.docker.launcher import (
    HOSTS,
    launcher_command,
    lend_python,
    lent_python_mount,
    start_launcher,
)
from roundpen.backends.docker.ownership import sweep
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.concurrency import in_background, in_own_thread
from roundpen.core.errors import SandboxStartError, SetupError
from roundpen.core.validation import Positive, StrPath, WholeNumber, check_fields
from roundpen.sandbox.connection import Connection

DEFAULT_IMAGE = "roundpen-data"
WORKSPACE = "/workspace"
REMOTE_LEASE = 120.0
#: The size of /dev/shm where there is no memory limit.
SHARED_MEMORY = 64 * 1024**3
CPU_PERIOD = 100_000
# What a root guest needs to make the workspace and act as other users. A user that is not root gets none.
GUEST_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")


@dataclass(frozen=True, kw_only=True)
class DockerCodeExecToolProvider(CodeExecToolProvider):
    """A sandbox in a container of its own, from any Linux image that has `/bin/sh`.

    It also takes the settings of `CodeExecToolProvider`. Memory defaults to 4,096 MB and processes to 1,024.

    Args:
        image: The image, which is pulled if it is missing. "roundpen-data", the default, and "roundpen-minimal"
            are built on first use.
        dockerfile: A Dockerfile or its folder, in place of `image`. It is built once for each content.
        build_args: The arguments of that build.
        build_timeout: Seconds that a pull or a build may take.
        workdir: The folder in which the agent works. None is the image's WORKDIR.
        user: The user that the agent is, as a name or "uid[:gid]". None is the image's USER.
        root_guest: Keep Roundpen's own program in the container root, so that `run_command(user=...)` works.
        use_entrypoint: Run the image's entrypoint first. It has to end by running its arguments.
        capabilities: Linux capabilities for root to keep, or "default" for Docker's usual ones.
        allow_new_privileges: Let setuid programs such as sudo work.
        runtime: The container runtime, as for `docker run --runtime`.
        gpus: A count, "all" or a list of devices.
        labels: Labels for the container.

    Raises:
        SetupError: A setting is wrong.

    Example:
        ```python
        from roundpen import DockerCodeExecToolProvider

        sandbox = DockerCodeExecToolProvider("python:3.12-slim", memory_mb=2048)
        ```
    """

    image: str | None = field(default=None, kw_only=False)
    dockerfile: StrPath | None = None
    build_args: Mapping[str, object] = field(default_factory=dict)
    build_timeout: Positive = 1800.0
    memory_mb: WholeNumber | None = 4096
    max_processes: WholeNumber | None = 1024
    workdir: str | None = WORKSPACE
    user: str | int | None = None
    root_guest: bool = False
    use_entrypoint: bool = False
    capabilities: Literal["default"] | Collection[str] = ()
    allow_new_privileges: bool = False
    runtime: str | None = None
    gpus: int | Literal["all"] | Collection[str] = 0
    labels: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, DockerCodeExecToolProvider, skip=["build_args", "labels", "workdir"])
        if self.image is not None and self.dockerfile is not None:
            raise SetupError("Give either image or dockerfile, not both.")
        if self.image is not None and self.image.split() != [self.image]:
            raise SetupError(f"image must be a name such as 'python:3.12-slim'. It is {self.image!r}.")
        if self.build_args and self.dockerfile is None:
            raise SetupError("build_args needs a dockerfile.")
        if self.workdir is not None and not PurePosixPath(self.workdir).is_absolute():
            raise SetupError(
                f"workdir must be an absolute path, or None for the image's. It is {self.workdir!r}."
            )
        if isinstance(self.capabilities, str) and self.capabilities != "default":
            raise SetupError(
                f"capabilities must be 'default' or a list of names. It is {self.capabilities!r}."
            )
        if (isinstance(self.gpus, str) and self.gpus != "all") or (
            isinstance(self.gpus, int) and self.gpus < 0
        ):
            raise SetupError(f"gpus must be a count, 'all' or a list of devices. It is {self.gpus!r}.")

    def enforces(self) -> set[str]:
        return {"network", "allow_list", "memory_mb", "cpus", "max_processes", "mounts", "packages"}

    async def prepare(self) -> str:
        """Pull or build the image now, and install `packages` in it. Opening a sandbox does this by itself.

        Returns:
            The image's id.

        Raises:
            SetupError: There is no engine, the image cannot be pulled or built, or a package cannot be installed.
        """
        async with open_engine() as api:
            image, _ = await self._image(Images(api, self.build_timeout))
            return image.id

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        async with open_engine() as api, in_background(lambda: in_own_thread(sweep, api)):
            images = Images(api, self.build_timeout)
            image, installed = await self._image(images)
            user = image.user if self.user is None else str(self.user)
            # An image that was made for this user and this folder is tried with no root in the container.
            made_for_it = (user, self.workdir or image.workdir) == (image.user, image.workdir)
            as_root = self.root_guest or not (_is_root(user) or made_for_it)
            lent, on_gvisor = False, gvisor.is_named(self.runtime)
            while True:
                # gVisor lets a process kill PID 1, unless that is another user's.
                as_root = as_root or (on_gvisor and not (_is_root(user) or self.use_entrypoint))
                if on_gvisor and self.cpus:
                    await in_own_thread(gvisor.check_cpus, api, self.runtime, self.cpus)
                config = self._config(image, user, as_root=as_root, on_gvisor=on_gvisor)
                files = {"/etc/hosts": HOSTS} if self._lacks_hosts(as_root or _is_root(user)) else {}
                # The jobs of an entrypoint may print errors at any time, which are read only without pipes.
                pipes = not (self.use_entrypoint or on_gvisor)
                async with start_launcher(api, config, files, image.name, pipes=pipes) as (container, report):
                    if report in ("ready", "piped") or (report == "gvisor" and on_gvisor):
                        lease = REMOTE_LEASE if is_remote(api) else None
                        yield self._connection(container, image, user if as_root else "", lease, installed)
                        return
                if report == "gvisor":
                    on_gvisor = True
                elif report == "unwritable" and not as_root:
                    as_root = True
                elif report == "no-python" and not lent:
                    await lend_python(images)
                    lent = True
                else:
                    raise SandboxStartError(
                        f"{image.name} cannot run the Python that it was lent. Add python3 to it."
                    )

    async def _image(self, images: Images) -> tuple[ContainerImage, dict[str, str]]:
        """The image to run, and facts for the record about the `packages` in it."""
        if self.dockerfile is not None:
            build_args = {name: str(value) for name, value in self.build_args.items()}
            image = await images.built(self.dockerfile, build_args)
        else:
            image = await images.named(self.image or DEFAULT_IMAGE)
        if not self.packages:
            return image, {}
        from roundpen.backends.docker.packages import with_packages

        entrypoint = image.entrypoint if self.use_entrypoint else []
        image, installation = await with_packages(images, image, self.packages, entrypoint)
        return image, installation.details()

    def _connection(
        self,
        container: Container,
        image: ContainerImage,
        user: str,
        lease: float | None,
        installed: Mapping[str, str],
    ) -> Connection:
        return Connection(
            container.pipes or container.stream,
            workspace=self.workdir or image.workdir,
            user=user or None,
            lease=lease,
            check_limits=True,
            proxy=True,
            explain_loss=container.explain_loss,
            details={
                "backend": "docker",
                "image": image.name,
                "image_id": image.id,
                "container_id": container.id,
                **installed,
            },
        )

    def _config(self, image: ContainerImage, user: str, *, as_root: bool, on_gvisor: bool) -> dict[str, Any]:
        launcher = launcher_command(self.guest_command(), needs_workspace=not as_root)
        return {
            "Image": image.id,
            "Entrypoint": [*(image.entrypoint if self.use_entrypoint else ()), *launcher],
            "User": "0:0" if as_root else user,
            "WorkingDir": self.workdir or image.workdir,
            # The guest sets these for commands. An entrypoint comes before the guest.
            "Env": [f"{name}={value}" for name, value in self.resolved_env().items() if self.use_entrypoint],
            # Even for no network, the engine's set-up takes a third of a start, and adds only /etc/hosts.
            "NetworkDisabled": self.network != "open",
            "Labels": dict(self.labels),
            "HostConfig": {
                "NetworkMode": "default" if self.network == "open" else "none",
                "CapDrop": [] if self.capabilities == "default" else ["ALL"],
                "CapAdd": [
                    *(() if self.capabilities == "default" else self.capabilities),
                    *(GUEST_CAPABILITIES if as_root else ()),
                ],
                "SecurityOpt": [] if self.allow_new_privileges else ["no-new-privileges"],
                "Runtime": self.runtime,
                "Mounts": self._mounts(on_gvisor),
                **self._resources(on_gvisor),
            },
        }

    def _lacks_hosts(self, starts_as_root: bool) -> bool:
        """The launcher writes /etc/hosts in no time, but only if it is root and comes first."""
        is_given = self.network == "open" or not {"/etc", "/etc/hosts"}.isdisjoint(self.resolved_mounts())
        return not is_given and (self.use_entrypoint or not starts_as_root)

    def _mounts(self, on_gvisor: bool) -> list[dict[str, Any]]:
        # A mount under the host's folder would stay writable, so none is brought along.
        bind = {"Type": "bind", "ReadOnly": True, "BindOptions": {"NonRecursive": True}}
        mounts = [
            {**bind, "Source": str(host), "Target": inside} for inside, host in self.resolved_mounts().items()
        ]
        # A volume is faster than the container's layer, starts as a copy of the image's folder, and is
        # removed with the container.
        volume = {"Type": "volume", "VolumeOptions": {"Labels": dict(self.labels)}}
        if self.workdir == WORKSPACE:
            mounts.append({**volume, "Target": WORKSPACE})
        if on_gvisor and "/tmp" not in self.resolved_mounts():  # which it would keep in memory
            mounts.append({**volume, "Target": "/tmp"})
        return [*mounts, lent_python_mount()]

    def _resources(self, on_gvisor: bool) -> dict[str, Any]:
        memory = int((self.memory_mb or 0) * 2**20)
        limits = memory, self.max_processes
        most, pids = gvisor.outer_limits(*limits) if on_gvisor else limits
        resources: dict[str, Any] = {"Memory": most, "MemorySwap": most, "PidsLimit": pids}
        # Docker's default is 64 MB. What is stored there counts towards the memory limit, so this adds no memory.
        resources["ShmSize"] = memory or SHARED_MEMORY
        if self.cpus:  # as a quota, since NanoCpus is refused above the engine's number of cores
            resources |= {"CpuPeriod": CPU_PERIOD, "CpuQuota": cpu_quota(self.cpus)}
        if self.gpus:
            count = -1 if self.gpus == "all" else self.gpus
            which = {"Count": count} if isinstance(count, int) else {"DeviceIDs": [*map(str, count)]}
            resources["DeviceRequests"] = [{"Capabilities": [["gpu"]], **which}]
        return resources


def cpu_quota(cpus: float) -> int:
    return max(1000, round(cpus * CPU_PERIOD))


def _is_root(user: str) -> bool:
    return user.partition(":")[0] in ("", "0", "root")
