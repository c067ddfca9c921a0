"""Renting one virtual machine from E2B: within the plan's limits, and for no longer than it is used."""

import asyncio
import logging
import random
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import e2b

from roundpen.core.concurrency import in_background, uninterrupted
from roundpen.core.errors import SandboxStartError, describe

logger = logging.getLogger(__name__)

KILL_WAIT = 10.0


def backoff(first: float = 0.02, longest: float = 1.0) -> Iterator[float]:
    """Pauses that double, with jitter so that sessions that were refused together come back apart."""
    while True:
        yield first * random.uniform(0.5, 1)
        first = min(2 * first, longest)


@asynccontextmanager
async def rent(request: Mapping[str, Any], *, queue_timeout: float) -> AsyncIterator[e2b.AsyncSandbox]:
    """Create a machine with these arguments of the SDK, keep it alive through the block, then kill it."""
    try:
        machine = await _wait_for_a_place(request, queue_timeout)
    except Exception as error:
        raise _start_error(error, request["template"], queue_timeout) from error
    try:
        async with in_background(partial(_renew, machine, request["timeout"])):
            await _check_size(machine, request)
            yield machine
    finally:
        await uninterrupted(_kill(machine))


async def _wait_for_a_place(request: Mapping[str, Any], queue_timeout: float) -> e2b.AsyncSandbox:
    deadline, pauses = anyio.current_time() + queue_timeout, backoff(0.5, 10.0)
    while True:
        try:
            return await _create(request)
        except (e2b.RateLimitException, e2b.ServiceBusyException) as error:
            if (left := deadline - anyio.current_time()) <= 0:
                raise
            logger.info("Waiting for E2B: %s", error)
            await anyio.sleep(min(next(pauses), left))


async def _create(request: Mapping[str, Any]) -> e2b.AsyncSandbox:
    # The key keeps the SDK's own retries from making a second machine.
    creating = asyncio.ensure_future(e2b.AsyncSandbox.create(idempotency_key=str(uuid.uuid4()), **request))
    try:
        return await asyncio.shield(creating)
    except asyncio.CancelledError:
        # E2B goes on to make the machine, and only its reply says which one to kill.
        with anyio.move_on_after(KILL_WAIT, shield=True), suppress(Exception):
            await _kill(await creating)
        raise


async def _check_size(machine: e2b.AsyncSandbox, request: Mapping[str, Any]) -> None:
    """A deployment that predates these two arguments takes the template's size without a word."""
    asked = {name: request[name] for name in ("cpu_count", "memory_mb") if request[name] is not None}
    if not asked:
        return
    try:
        info = await machine.get_info()
    except Exception as error:
        raise SandboxStartError(f"E2B did not report the sandbox's size: {describe(error)}") from error
    if any(getattr(info, name) != value for name, value in asked.items()):
        raise SandboxStartError(
            f"E2B made a sandbox with cpus={info.cpu_count} and memory_mb={info.memory_mb}, not the size "
            "asked for. Leave those settings out, or build the template in that size."
        )


async def _renew(machine: e2b.AsyncSandbox, lifetime: int) -> None:
    while True:
        await anyio.sleep(lifetime / 6)
        try:
            await machine.set_timeout(lifetime, request_timeout=lifetime / 3)
        except e2b.SandboxNotFoundException:
            return  # the stream finds that out too, and reports it
        except Exception as error:
            logger.info("E2B did not renew sandbox %s: %s", machine.sandbox_id, describe(error))


async def _kill(machine: e2b.AsyncSandbox) -> None:
    try:
        with anyio.fail_after(KILL_WAIT, shield=True):
            await machine.kill()
    except Exception as error:
        logger.warning("E2B sandbox %s is left to expire: %s", machine.sandbox_id, describe(error))


def _start_error(error: Exception, template: str, queue_timeout: float) -> SandboxStartError:
    if isinstance(error, e2b.AuthenticationException):
        return SandboxStartError("E2B refused the API key. Check E2B_API_KEY, or api_key=.")
    if isinstance(error, e2b.RateLimitException | e2b.ServiceBusyException):
        return SandboxStartError(
            f"E2B had no room for another sandbox within {queue_timeout:g} s ({error}). "
            "Run fewer sessions at once, or raise queue_timeout."
        )
    if getattr(error, "status_code", None) == 404:
        return SandboxStartError(
            f"E2B has no template {template!r} for this key. Check the name, or build it."
        )
    return SandboxStartError(f"E2B did not start a sandbox from {template!r}: {describe(error)}")
