"""Whose a container is, and removing those that nobody will come back for."""

import hashlib
import logging
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundpen.backends.docker.engine import engine_failures

if TYPE_CHECKING:
    from docker import APIClient

OWNER_LABEL = "roundpen.owner"
NEVER_STARTED_AFTER = 3600

log = logging.getLogger("roundpen")


def this_process() -> str:
    return f"{_process_table()}:{os.getpid()}"


def sweep(api: "APIClient") -> None:
    """A running container ends with its channel. This is for a harness that was killed before the start."""
    with suppress(*engine_failures()):
        for container in api.containers(all=True, filters={"label": OWNER_LABEL}):
            if _is_abandoned(container):
                with suppress(*engine_failures()):  # another sweep may be at it
                    api.remove_container(container["Id"], v=True, force=True)
                    log.debug("Removed the abandoned container %s", container["Id"][:12])


def _is_abandoned(container: Mapping[str, Any]) -> bool:
    table, _, pid = container["Labels"][OWNER_LABEL].partition(":")
    if table == _process_table() and pid.isdecimal() and not _is_alive(int(pid)):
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
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
