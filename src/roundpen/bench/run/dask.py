"""Attempts on the workers of a Dask cluster.

Only the process that holds the job's folder stores results, one for each order. So when Dask runs an attempt
again because its worker was lost, that costs time and never makes a duplicate.
"""

import logging
import secrets
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import anyio
from anyio.to_thread import run_sync

from roundpen.bench.run.attempt import Attempt, Builds, Result, TrialSpec, failure_facts
from roundpen.bench.run.payload import (
    TrialPayload,
    pack_bundle,
    pack_trial,
    pickle_without_keys,
    unpack_bundle,
)
from roundpen.core.concurrency import in_background
from roundpen.core.errors import RoundpenError, SetupError, missing_extra

CONNECT_WAIT = 10.0
CANCEL_POLL = 0.5

logger = logging.getLogger("roundpen")


@dataclass(frozen=True)
class Cluster:
    client: Any
    threads: int

    async def execute(self, order: TrialSpec, folder: Path) -> Result:
        try:
            result, bundle = await self._submit(await pack_trial(order))
            await run_sync(unpack_bundle, bundle, folder)
        except Exception as error:
            if self.client.status != "running":
                raise RoundpenError(
                    "The scheduler was lost. The same command again goes on from here."
                ) from error
            return Result.of(order, **failure_facts("worker", error))
        return result

    async def _submit(self, payload: TrialPayload) -> tuple[Result, bytes]:
        from dask import config

        with config.set({"distributed.admin.large-graph-warning-threshold": "2GiB"}):
            future = self.client.submit(attempt_on_worker, payload, key=f"trial-{secrets.token_hex(8)}")
        try:
            result, bundle = await future
            return result, bundle
        finally:
            future.release()


@asynccontextmanager
async def open_cluster(address: str, cargo: Iterable[object]) -> AsyncIterator[Cluster]:
    """`cargo` is what has to travel, so that whatever cannot is refused before anything runs."""
    try:
        distributed = await run_sync(import_module, "distributed")
    except ImportError:
        raise missing_extra("A scheduler", "dask") from None
    await run_sync(pickle_without_keys, list(cargo))
    client = distributed.Client(address, asynchronous=True, set_as_default=False, timeout=CONNECT_WAIT)
    try:
        try:
            await client
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot reach the Dask scheduler at {address}: {error}") from error
        if not await client.nthreads():
            logger.warning("The cluster has no worker yet. Waiting for one.")
            await client.wait_for_workers(1)
        yield Cluster(client, sum((await client.nthreads()).values()))
    finally:
        with anyio.move_on_after(CONNECT_WAIT, shield=True):
            await client.close()


def attempt_on_worker(payload: TrialPayload) -> tuple[Result, bytes]:
    """It has a thread and an event loop of its own, so nothing in it can hold up the worker's heartbeat."""
    with tempfile.TemporaryDirectory(prefix="roundpen-trial-") as scratch:
        order, folder = payload.unpack(Path(scratch, "files")), Path(scratch, "trial")
        folder.mkdir()
        return anyio.run(_while_wanted, Attempt(order, folder, Builds())), pack_bundle(folder)


async def _while_wanted(attempt: Attempt) -> Result:
    """Dask does not interrupt a task that nobody waits for any more, and this one may be spending money."""
    from distributed import get_worker

    async def watch() -> None:
        while task.state != "cancelled":  # noqa: ASYNC110 (another thread sets it)
            await anyio.sleep(CANCEL_POLL)
        scope.cancel()

    worker, scope = get_worker(), anyio.CancelScope()
    task = worker.state.tasks[worker.get_current_task()]
    async with in_background(watch):
        with scope:
            async with attempt.solver.ready():
                return await attempt.run()
    raise RoundpenError("The job was stopped.")
