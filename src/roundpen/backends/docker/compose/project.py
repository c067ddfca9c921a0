"""A running Compose project, with a sandbox in one of its services.

The guest is PID 1 of that service, as in any Docker sandbox, so the agent cannot kill it, and it can end all that the
agent started. It then runs the service's own entrypoint and command.
"""

import os
import secrets
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, TYPE_CHECKING

import anyio

from roundpen.backends.docker.compose.cleanup import PROJECT_LABEL, temporary_project
from roundpen.backends.docker.compose.config import as_file
from roundpen.backends.docker.compose.limits import check_other_services, with_limits_of
from roundpen.backends.docker.compose.program import Config, find_compose, last_lines, run_compose
from roundpen.backends.docker.container import Container, attach_container
from roundpen.backends.docker.engine import is_remote, open_engine, starting
from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.docker.launcher import launcher_command, lent_python_mount, read_report
from roundpen.backends.docker.ownership import OWNER_LABEL, sweep_projects, this_process
from roundpen.backends.docker.provider import GUEST_CAPABILITIES, DockerCodeExecToolProvider
from roundpen.core.concurrency import in_background, in_own_thread, uninterrupted
from roundpen.core.errors import RoundpenError, SandboxStartError, SetupError
from roundpen.sandbox.boot import start_guest
from roundpen.sandbox.channel import STREAM_ERRORS
from roundpen.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from docker import APIClient

SERVICE_LABEL = "com.docker.compose.service"
#: A service's command needs some timeout.
LONGEST_COMMAND = 7 * 24 * 3600.0
POLL = 0.05
#: The command of a service that only has to stay up.
IDLE = ["sh", "-c", "sleep infinity"]
SIGNAL = "/dev/shm/.roundpen-entered"
SIGNAL_THEN_IDLE = ["sh", "-c", f"touch {SIGNAL}; sleep infinity"]
COMMAND_WAIT, ENTRYPOINT_WAIT = 1.0, 30.0


@dataclass(frozen=True)
class Project:
    """The services of a project, which may have stopped. A method raises one of `engine_failures()` if it fails."""

    api: "APIClient"
    name: str

    async def run(self, service: str, command: str, *, user: str | None, timeout: float) -> int | None:
        """Run a shell command in a service. Return its exit code, or None if it is still running."""
        container = await self.container_of(service)
        created = await in_own_thread(
            partial(self.api.exec_create, container, ["sh", "-c", command], user=user or "")
        )
        await in_own_thread(partial(self.api.exec_start, created, detach=True))
        code: int | None = None
        with anyio.move_on_after(timeout):
            while code is None:
                await anyio.sleep(POLL)
                state = await in_own_thread(self.api.exec_inspect, created)
                code = None if state["Running"] else state["ExitCode"]
        return code

    @asynccontextmanager
    async def archive(self, service: str, path: str) -> AsyncIterator[IO[bytes]]:
        """Yield a blocking stream with a tar archive of a file or folder in a service."""
        url = self.api._url("/containers/{0}/archive", await self.container_of(service))
        request = partial(self.api._get, url, params={"path": path}, headers={"Accept-Encoding": "identity"})
        with closing(await in_own_thread(partial(request, stream=True))) as response:
            if response.status_code == 404:
                raise FileNotFoundError(path)
            self.api._raise_for_status(response)
            yield response.raw

    async def container_of(self, service: str) -> str:
        labels = [f"{PROJECT_LABEL}={self.name}", f"{SERVICE_LABEL}={service}"]
        found = await in_own_thread(partial(self.api.containers, all=True, filters={"label": labels}))
        if not found:
            raise ProcessLookupError(f"The service {service} has no container.")
        return str(min(found, key=lambda each: each["Names"])["Id"])


@dataclass(frozen=True)
class Command:
    """What the service that holds the sandbox runs. The guest starts it, since Compose starts the guest."""

    image: ContainerImage

    @property
    def _is_idle(self) -> bool:
        return list(self.image.command) == IDLE

    async def run(self, sandbox: Sandbox) -> None:
        image = self.image
        if self._is_idle and not image.entrypoint:
            return
        line = shlex.join([*image.entrypoint, *(SIGNAL_THEN_IDLE if self._is_idle else image.command)])
        result = await sandbox.run_command(
            f"exec {line} 2>&1", cwd=image.workdir, user=image.user or "0", timeout=LONGEST_COMMAND
        )
        if result.exit_code:
            raise SandboxStartError(
                f"`{line[:200]}` exited with {result.exit_code}. {last_lines(result.stdout)}"
            )

    async def settle(self, sandbox: Sandbox) -> None:
        """Give an entrypoint the time to do its work, and any other command the time to fail."""
        if not self._is_idle:
            await anyio.sleep(COMMAND_WAIT)
        elif self.image.entrypoint:  # which may never run its arguments
            wait = f"until rm {SIGNAL}; do sleep 0.1; done 2>/dev/null"
            await sandbox.run_command(wait, user="0", timeout=ENTRYPOINT_WAIT)


@asynccontextmanager
async def run_project(
    config: Config, main: str, provider: DockerCodeExecToolProvider, command: Command, timeout: float
) -> AsyncIterator[tuple[Sandbox, Project]]:
    """Start a confined config whose images are all on the engine, and wait until every service is healthy.

    The service `main` gets the image of `provider`, and holds a sandbox with its user, folder, variables and proxy.
    """
    compose = await in_own_thread(find_compose)
    provider = with_limits_of(config["services"][main], provider)
    # A start without Compose lends the image a Python if it has none, and removes abandoned containers.
    async with replace(provider, network="none").launch() as alone:
        file = as_file(_with_guest(config, main, alone.details["image_id"], provider))
    async with open_engine() as api, temporary_project(api) as name, AsyncExitStack() as stack:
        await in_own_thread(sweep_projects, api)
        check_mounts(config, api)
        await check_other_services(api, config, main, provider)
        compose = [
            *compose,
            f"--project-name={name}",
            "--project-directory=/",
            f"--env-file={os.devnull}",
            "--file=-",
        ]
        # The engine would finish a creation that was cut short, and only after the project's removal.
        await uninterrupted(run_compose([*compose, "create"], file, timeout))
        project = Project(api, name)
        with starting("attach to a container"):
            container = await stack.enter_async_context(
                attach_container(api, await project.container_of(main))
            )
        details = {**alone.details, "container_id": container.id}
        connection = replace(
            alone, stream=container.stream, explain_loss=container.explain_loss, details=details
        )
        # Compose may wait for the health of `main`, which may need the command that only the guest can start.
        start = _Start(container)
        up = partial(run_compose, [*compose, "up", "--detach", "--wait"], file, timeout)
        await stack.enter_async_context(in_background(partial(start.watch, up, is_compose=True)))
        async with start.waiting():
            container.stream.unread(await container.stream.receive())  # its dependencies may take long
            await read_report(container, details["image"])
            sandbox = await stack.enter_async_context(start_guest(provider, connection))
            await sandbox.prepare_for_tests()
            await stack.enter_async_context(
                in_background(partial(start.watch, partial(command.run, sandbox)))
            )
            await command.settle(sandbox)
        yield sandbox, project


class _Start:
    """Watches the jobs that run beside a start. The first to fail ends the start, and is reported as its cause."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._may_end, self._is_over = anyio.Event(), False
        self._failure: Exception | None = None

    async def watch(self, job: Callable[[], Awaitable[None]], *, is_compose: bool = False) -> None:
        try:
            await job()
        except (RoundpenError, OSError) as error:
            if not (self._is_over or self._failure):
                self._failure = error
                await self._container.stream.aclose()
        if is_compose or self._failure:
            self._may_end.set()

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Run the block, and then wait for Compose."""
        own = None
        try:
            yield
        except (RoundpenError, *STREAM_ERRORS) as error:
            own = error
        await self._may_end.wait()
        self._is_over = True
        if failure := self._failure or own:
            raise SandboxStartError(str(failure) or await self._container.explain_loss())


def _with_guest(config: Config, main: str, image: str, provider: DockerCodeExecToolProvider) -> Config:
    config = deepcopy(config)
    for kind in ("services", "networks", "volumes"):
        for each in config.get(kind, {}).values():
            if not each.get("external"):
                each.setdefault("labels", {})[OWNER_LABEL] = this_process()
    service, python = config["services"][main], lent_python_mount()
    # All sandboxes share this volume. Under a key that the file could know, another service could write to it.
    key = f"python-{secrets.token_hex(8)}"
    config.setdefault("volumes", {})[key] = {"external": True, "name": python["Source"]}
    mount = {"source": key, "target": python["Target"], "volume": {"nocopy": True}}
    service.setdefault("volumes", []).append({"type": "volume", "read_only": True, **mount})
    service["environment"].update(provider.resolved_env())
    if service.get("cap_drop"):
        service["cap_add"] = sorted({*service.get("cap_add", ()), *GUEST_CAPABILITIES})
    service.get("deploy", {}).pop("restart_policy", None)
    service.update(
        image=image,
        entrypoint=launcher_command(provider.guest_command(), needs_workspace=False),
        command=[],
        user="0:0",
        stdin_open=True,
        tty=False,
        init=False,
        restart="no",
        logging={"driver": "none"},  # or the whole channel is written to disk
    )
    return config


def check_mounts(config: Config, api: "APIClient") -> None:
    """An engine mounts an empty folder in place of one that it does not find."""
    volumes = [volume for service in config["services"].values() for volume in service.get("volumes", ())]
    files = [each for kind in ("secrets", "configs") for each in config.get(kind, {}).values()]
    paths = [each["source"] for each in volumes if each["type"] == "bind"]
    for path in (*paths, *(each["file"] for each in files if "file" in each)):
        if is_remote(api):
            raise SetupError(f"The Docker engine is on another machine, so it cannot mount {path}.")
        if not os.path.exists(path):
            raise SetupError(f"The Compose file mounts {path}, which does not exist.")
