"""Reaching a Docker engine, and calling its blocking SDK from async code."""

import os
import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from typing import TYPE_CHECKING, Any

from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SandboxStartError

if TYPE_CHECKING:
    from docker import APIClient

OLDEST_API = "1.41"
PING_TIMEOUT = 10.0
CALL_TIMEOUT = 120


@asynccontextmanager
async def open_engine() -> AsyncIterator["APIClient"]:
    with closing(await in_own_thread(connect)) as api:
        yield api


def connect() -> "APIClient":
    """A client for the engine that DOCKER_HOST or the current context names."""
    import docker

    try:
        api = docker.from_env(version=OLDEST_API, timeout=CALL_TIMEOUT).api
    except Exception as error:  # the SDK lets through whatever ssh and its own config files raise
        raise SandboxStartError(
            f"Cannot reach Docker: {_cause(error)}. Check DOCKER_HOST and `docker context ls`."
        ) from error
    api.trust_env = False  # or REQUESTS_CA_BUNDLE would replace the engine's own certificate authority
    try:
        # The SDK would ask for /version, for which the engine starts several programs.
        api._version = _api_version(api)
    except BaseException:
        api.close()
        raise
    return api


def docker_problem() -> str | None:
    """Why Docker cannot be used and what to do about it, or None if it can. It blocks."""
    try:
        connect().close()
    except SandboxStartError as error:
        return str(error)
    return None


def is_remote(api: "APIClient") -> bool:
    return bool(api.base_url != "http+docker://localhost")


def socket_path(api: "APIClient") -> str | None:
    return None if is_remote(api) else str(api._custom_adapter.socket_path)


def is_rootless(info: Mapping[str, Any]) -> bool:
    return "name=rootless" in (info.get("SecurityOptions") or ())


def engine_failures() -> tuple[type[Exception], ...]:
    """What a call raises when the engine refuses it or goes away."""
    from docker.errors import DockerException
    from urllib3.exceptions import HTTPError

    return (DockerException, HTTPError, OSError)


@contextmanager
def starting(what: str) -> Iterator[None]:
    """Report a failed call as "Docker could not `what`"."""
    try:
        yield
    except engine_failures() as error:
        reason = getattr(error, "explanation", None) or _cause(error)
        raise SandboxStartError(f"Docker could not {what}: {str(reason).rstrip('. ')}.") from error


def _api_version(api: "APIClient") -> str:
    from docker.utils import version_lt

    path = socket_path(api)
    try:
        if path:
            with socket.socket(socket.AF_UNIX) as probe:  # the SDK leaks a socket that fails to connect
                probe.settimeout(PING_TIMEOUT)
                probe.connect(path)
        reply = api.get(f"{api.base_url}/_ping", timeout=PING_TIMEOUT)
        reply.raise_for_status()
    except engine_failures() as error:
        where = path or os.environ.get("DOCKER_HOST") or "the current context"
        advice = "Install or start it, or set DOCKER_HOST."
        if isinstance(_cause(error), PermissionError):
            advice = "Join the docker group (sudo usermod -aG docker $USER) and log in again."
        raise SandboxStartError(f"Docker does not answer at {where}: {_cause(error)}. {advice}") from error
    version: str = reply.headers.get("Api-Version", "0")
    if version_lt(version, OLDEST_API):
        raise SandboxStartError(
            f"This engine speaks API {version}. Upgrade to Docker 20.10 (API {OLDEST_API})."
        )
    if reply.headers.get("OSType", "linux") != "linux":
        raise SandboxStartError("This engine does not run Linux containers. Switch it to them.")
    return version


def _cause(error: BaseException) -> BaseException:
    """The failure under the layers that requests and urllib3 put around it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
