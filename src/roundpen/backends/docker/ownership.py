"""Whose a container is, and removing those that nobody will come back for."""

import hashlib
import logging
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundpen.backends.docker.engine import engine_failures
from roundpen.core.host import IS_WINDOWS

if TYPE_CHECKING:
    from docker import APIClient

OWNER_LABEL = "roundpen.owner"
NEVER_STARTED_AFTER = 3600
FOLDER_PREFIX = "roundpen-docker-"

log = logging.getLogger("roundpen")


def this_process() -> str:
    return f"{_process_table()}:{os.getpid()}"


def temporary_prefix() -> str:
    """For a temporary folder that `sweep` removes if this process is killed."""
    return f"{FOLDER_PREFIX}{this_process().replace(':', '-')}-"


def sweep(api: "APIClient") -> None:
    """A running container ends with its channel. This is for a harness that was killed before the start."""
    with suppress(*engine_failures()):
        for container in api.containers(all=True, filters={"label": OWNER_LABEL}):
            if _is_abandoned(container):
                with suppress(*engine_failures()):  # another sweep may be at it
                    api.remove_container(container["Id"], v=True, force=True)
                    log.debug("Removed the abandoned container %s", container["Id"][:12])
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{FOLDER_PREFIX}*"):
            if _has_died(":".join(folder.name.removeprefix(FOLDER_PREFIX).split("-")[:2])):
                shutil.rmtree(folder, ignore_errors=True)


def sweep_projects(api: "APIClient") -> None:
    """Remove the networks and volumes too. This is for a harness that was killed with all of its processes."""
    with suppress(*engine_failures()):
        remove_labelled(api, OWNER_LABEL, lambda each: _has_died(each["Labels"][OWNER_LABEL]))


def remove_labelled(
    api: "APIClient", label: str, is_unwanted: Callable[[Mapping[str, Any]], bool] = lambda each: True
) -> bool:
    """Try to remove the containers, networks and volumes that have a label. Return whether there were any."""
    from docker.errors import APIError

    filters = {"label": label}
    removals = [
        partial(remove, each[key])
        for found, key, remove in (
            (
                api.containers(all=True, filters=filters),
                "Id",
                partial(api.remove_container, v=True, force=True),
            ),
            (api.networks(filters=filters), "Id", api.remove_network),
            (api.volumes(filters=filters)["Volumes"] or (), "Name", api.remove_volume),
        )
        for each in filter(is_unwanted, found)
    ]
    for remove in removals:
        with suppress(APIError):  # another process may be at it
            remove()
    return bool(removals)


def _has_died(owner: str) -> bool:
    table, _, pid = owner.partition(":")
    return table == _process_table() and pid.isdecimal() and not _is_alive(int(pid))


def _is_abandoned(container: Mapping[str, Any]) -> bool:
    if _has_died(container["Labels"][OWNER_LABEL]):
        return True
    # Of a process elsewhere we know only that a start does not take this long.
    return bool(container["State"] == "created" and time.time() - container["Created"] > NEVER_STARTED_AFTER)


def _process_table() -> str:
    """The same for two processes only if a process id means the same to both."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        identity = socket.gethostname()
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _is_alive(pid: int) -> bool:
    if IS_WINDOWS:  # where signal 0 is Ctrl-C
        return True
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
