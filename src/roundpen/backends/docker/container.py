"""One container, from its creation to its removal, and the evidence if it dies in between."""

import base64
import io
import json
import logging
import secrets
import tarfile
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from os.path import getmtime
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.backends.docker.engine import engine_failures, starting
from roundpen.backends.docker.ownership import OWNER_LABEL, this_process
from roundpen.backends.docker.pipes import Pipes, offer_pipes
from roundpen.backends.docker.stream import AttachedStream, close_attached
from roundpen.core.concurrency import in_own_thread, uninterrupted
from roundpen.core.errors import SandboxStartError
from roundpen.core.text import printable
from roundpen.sandbox.channel import STREAM_ERRORS

if TYPE_CHECKING:
    from docker import APIClient

REMOVAL_WAIT = 60.0
EVIDENCE_WAIT = 5.0
KILLED = 137  # the exit status after SIGKILL
OOM_WINDOW_NS = 2e9
MTIME_TOLERANCE = 2.0

log = logging.getLogger("roundpen")


@asynccontextmanager
async def run_container(
    api: "APIClient",
    config: Mapping[str, Any],
    files: Mapping[str, str] | None = None,
    *,
    pipes: bool = False,
) -> AsyncIterator["Container"]:
    """Start a container that lives as long as its standard input, and no longer than the block.

    `files` are texts to put in it first, by their paths. `pipes` offers it those of `pipes.py`.
    """
    async with offer_pipes(wanted=pipes) as offered:
        container = Container(api, config, offered)
        try:
            await in_own_thread(container.start, files or {})
            container.stream = AttachedStream(container.attached)
            try:
                yield container
            finally:
                await container.stream.aclose()
        finally:
            await uninterrupted(_remove(container))


@asynccontextmanager
async def attach_container(api: "APIClient", id: str) -> AsyncIterator["Container"]:
    """Attach to a container that another program has created, and that it will start and remove."""
    container = Container(api, await in_own_thread(api.inspect_container, id))
    container.id = id
    try:
        await uninterrupted(in_own_thread(container.attach))
        container.stream = AttachedStream(container.attached)
        yield container
    finally:
        if hasattr(container, "stream"):
            await container.stream.aclose()
        elif container.attached is not None:
            close_attached(container.attached)


async def _remove(container: "Container") -> None:
    with anyio.move_on_after(REMOVAL_WAIT):
        await in_own_thread(container.remove)


class Container:
    """All methods but `explain_loss` block."""

    stream: AttachedStream

    def __init__(self, api: "APIClient", config: Mapping[str, Any], pipes: Pipes | None = None) -> None:
        self.name = f"roundpen-{secrets.token_hex(6)}"
        self.id = ""
        self.attached: Any = None
        self.pipes = pipes
        self._api = api
        self._config = config
        # A cancelled start goes on in its thread, and the removal has to come after it.
        self._turn = threading.Lock()
        self._unwanted = False

    def start(self, files: Mapping[str, str]) -> None:
        with self._turn, starting("start a container"):
            if self._unwanted:
                return
            # Putting a file in takes a fifth of a start. A mounted one will do where nobody can become root.
            can_mount = self.pipes and "no-new-privileges" in self._config["HostConfig"]["SecurityOpt"]
            self._create(self.pipes.mounts(files if can_mount else {}) if self.pipes else [])
            self._check_mounts()
            for path, text in ({} if can_mount else files).items():
                self._put(PurePosixPath(path), text.encode())
            # Attaching first loses no output, and leaves no moment in which the container runs on its own.
            self.attach()
            if not self._unwanted:
                self._run()

    def attach(self) -> None:
        self.attached = self._api.attach_socket(self.id, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})

    def remove(self) -> None:
        self._unwanted = True
        with self._turn:
            if self.attached is not None and not hasattr(self, "stream"):
                close_attached(self.attached)
            try:
                self._remove()
            except engine_failures() as error:
                log.warning("Could not remove the container %s: %s", self.name, error)

    async def explain_loss(self) -> str:
        evidence = "The Docker engine no longer answers."
        with anyio.move_on_after(2 * EVIDENCE_WAIT), suppress(*engine_failures()):
            evidence = await in_own_thread(self._cause_of_death)
        if self.pipes:  # so nobody has read its errors yet
            with anyio.move_on_after(1), suppress(*STREAM_ERRORS):
                while True:
                    await self.stream.receive()
        return f"{evidence} {printable(self.stream.last_words)}".strip()

    def _attached_config(self, mounts: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            **self._config,
            **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True),
            "Labels": {**self._config.get("Labels", {}), OWNER_LABEL: this_process()},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                **self._config["HostConfig"],
                "Mounts": [*self._config["HostConfig"]["Mounts"], *mounts],
                "AutoRemove": True,
                "Init": False,  # the guest has to be PID 1
                "LogConfig": {"Type": "none"},  # or the whole channel is written to disk
            },
        }

    def _create(self, mounts: list[dict[str, Any]]) -> None:
        from docker.errors import APIError

        try:
            created = self._api.create_container_from_config(self._attached_config(mounts), self.name)
        except APIError as error:
            if path := str(error.explanation).partition("bind source path does not exist: ")[2]:
                raise _not_shared(path) from error
            raise
        self.id = created["Id"]

    def _put(self, path: PurePosixPath, content: bytes) -> None:
        member = tarfile.TarInfo(path.name)
        member.size = len(content)
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.addfile(member, io.BytesIO(content))
        self._api.put_archive(self.id, str(path.parent), archive.getvalue())

    def _run(self) -> None:
        from docker.errors import APIError

        try:
            self._api.start(self.id)
        except APIError as error:
            if "stat /bin/sh" in str(error.explanation):
                raise SandboxStartError(
                    "The image has no /bin/sh. Use a variant that has a shell."
                ) from error
            raise

    def _check_mounts(self) -> None:
        """An engine on another machine mounts its own folder of that name, if it has one."""
        for mount in self._config["HostConfig"]["Mounts"]:
            if mount["Type"] != "bind":
                continue
            before = getmtime(mount["Source"])
            url = self._api._url("/containers/{0}/archive", self.id)
            reply = self._api.head(url, params={"path": mount["Target"]}, timeout=self._api.timeout)
            reply.raise_for_status()
            seen = json.loads(base64.b64decode(reply.headers["X-Docker-Container-Path-Stat"]))
            modified = datetime.fromisoformat(seen["mtime"]).timestamp()
            if not before - MTIME_TOLERANCE <= modified <= getmtime(mount["Source"]) + MTIME_TOLERANCE:
                raise _not_shared(mount["Source"])

    def _remove(self) -> None:
        from docker.errors import APIError, NotFound

        with suppress(NotFound):
            try:
                self._api.remove_container(self.name, v=True, force=True)
            except APIError as error:
                if error.status_code != 409:  # the engine's own removal came first
                    raise
                self._api.wait(self.name, timeout=REMOVAL_WAIT, condition="removed")

    def _cause_of_death(self) -> str:
        """The container may have removed itself by now, but the engine still has its last events."""
        from docker.errors import NotFound

        end = "removed" if self._config["HostConfig"].get("AutoRemove", True) else "not-running"
        try:
            self._api.wait(self.id, timeout=EVIDENCE_WAIT, condition=end)
        except NotFound:
            pass
        except OSError:
            if self._api.inspect_container(self.id)["State"]["Running"]:
                return "The connection to Docker broke while the container was running."
        now = datetime.fromisoformat(self._api.info()["SystemTime"]).timestamp()
        filters = {"container": self.id, "event": ["oom", "kill", "die"]}
        events = self._api.events(since=1, until=f"{now:.6f}", filters=filters, decode=True)
        return _describe_death(
            {event["Action"]: event for event in events}, self._config["HostConfig"]["Memory"]
        )


def _not_shared(path: str) -> SandboxStartError:
    return SandboxStartError(
        f"The Docker engine does not see this machine's {path}, so it cannot be mounted. "
        "Pass it as an input file, which is copied, or share the folder with the engine."
    )


def _describe_death(events: Mapping[str, Any], memory: int) -> str:
    """Tell a stop from outside, a lack of memory and a plain exit apart by the last event of each kind."""
    if "die" not in events:
        return "Its container is gone."
    status = int(events["die"]["Actor"]["Attributes"]["exitCode"])
    if "kill" in events:
        return f"Its container was stopped from outside (exit status {status})."
    # An earlier shortage may have cost only one command.
    short = "oom" in events and events["die"]["timeNano"] - events["oom"]["timeNano"] < OOM_WINDOW_NS
    if short and status == KILLED:
        advice = f" Raise memory_mb, which is {memory >> 20}." if memory else ""
        return f"Its container ran out of memory (exit status {status}).{advice}"
    if status == 0:
        return (
            "Its container ended by itself (exit status 0), as it does when its connection to Docker breaks."
        )
    return f"Its container ended by itself (exit status {status})."
