"""Runs attempts on the workers of a Dask cluster.

The machines share no disk, so each trial is sent with the files that it reads, and its run bundle is sent back.
Only the process that holds the job's folder stores results. So when Dask repeats an attempt because its worker
was lost, that costs time but never stores a trial twice.
"""

import io
import logging
import os
import pickle
import secrets
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import anyio
import cloudpickle
from anyio.to_thread import run_sync

from roundpen.agent.config import AgentConfig
from roundpen.agent.config.headers import written_headers
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import TrialError
from roundpen.bench.digests import list_source
from roundpen.bench.run.attempt import Attempt, AttemptResult, ImageCache, TrialSpec, error_fields
from roundpen.clients.endpoint import Endpoint
from roundpen.core.concurrency import in_background
from roundpen.core.errors import RoundpenError, SetupError, describe, missing_extra
from roundpen.core.text import format_size, well_formed
from roundpen.tools.database.provider import Database

CONNECT_WAIT = 10.0
CANCEL_POLL = 0.5
MAX_BYTES = 2**30

logger = logging.getLogger("roundpen")


@dataclass(frozen=True)
class TrialPayload:
    """A pickled `TrialSpec`, and an archive of the files that it reads. `places` has their names in the archive.

    `bundle` is the archive of a stored trial that is to be graded again.
    """

    spec: bytes
    archive: bytes
    places: dict[Path, str]
    bundle: bytes

    def unpack(self, folder: Path) -> TrialSpec:
        with tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
            # The sender is trusted in any case, since its pickle can run any code.
            archive.extractall(folder, filter="fully_trusted")
        spec: TrialSpec = pickle.loads(self.spec)
        places = {source: folder / name for source, name in self.places.items()}
        return replace(spec, task=spec.task.moved(places), solver=spec.solver.moved(places))


@dataclass(frozen=True)
class Cluster:
    """A connection to a Dask scheduler. `threads` is how many trials its workers can run at once."""

    client: Any
    threads: int

    async def execute(self, spec: TrialSpec, folder: Path) -> AttemptResult:
        try:
            result, bundle = await self._submit(await pack_trial(spec, folder))
            await run_sync(_unpack_bundle, bundle, folder)
        except Exception as error:
            if self.client.status != "running":
                raise RoundpenError(
                    "The scheduler was lost. The same command again goes on from here."
                ) from error
            return _failure(spec, error)
        return result

    async def _submit(self, payload: TrialPayload) -> tuple[AttemptResult, bytes]:
        from dask import config

        with config.set({"distributed.admin.large-graph-warning-threshold": "2GiB"}):
            future = self.client.submit(attempt_on_worker, payload, key=f"trial-{secrets.token_hex(8)}")
        try:
            return cast(tuple[AttemptResult, bytes], await future)
        finally:
            future.release()


def _failure(spec: TrialSpec, error: Exception) -> AttemptResult:
    from distributed import KilledWorker

    fields = error_fields("worker", error)
    if stored := spec.stored:  # its answer still waits for a grade
        fields |= {"phase": stored.phase, "cause": stored.cause, "counts_as": stored.counts_as}
    elif isinstance(error, KilledWorker):  # Dask has tried it on several workers, and each of them died
        fields |= {"cause": "killed_worker", "counts_as": 0.0, "final": True}
    return AttemptResult.of(spec, **fields)


@asynccontextmanager
async def open_cluster(address: str, to_send: Iterable[object]) -> AsyncIterator[Cluster]:
    """Connect to a scheduler. Before that, refuse anything in `to_send` that cannot be sent to a worker."""
    try:
        distributed = await run_sync(import_module, "distributed")
    except ImportError:
        raise missing_extra("A scheduler", "dask") from None
    await run_sync(pickle_without_keys, list(to_send))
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


def attempt_on_worker(payload: TrialPayload) -> tuple[AttemptResult, bytes]:
    """Run an attempt in an event loop of its own, so that it cannot hold up the worker's heartbeat."""
    with tempfile.TemporaryDirectory(prefix="roundpen-trial-") as scratch:
        spec, folder = payload.unpack(Path(scratch, "files")), Path(scratch, "trial")
        folder.mkdir()
        if spec.stored:  # the job has the bundle already, so it need not travel back
            _unpack_bundle(payload.bundle, folder)
            return anyio.run(_run_until_cancelled, spec, folder), b""
        result = anyio.run(_run_until_cancelled, spec, folder)
        bundle, left_behind = _pack_bundle(folder)
    if left_behind:
        warning = (
            f"Some files were too large to leave the worker, or unreadable: {', '.join(left_behind[:5])}."
        )
        trial = result.trial.model_copy(update={"warnings": (*result.trial.warnings, well_formed(warning))})
        result = replace(result, trial=trial)
    return result, bundle


async def _run_until_cancelled(spec: TrialSpec, folder: Path) -> AttemptResult:
    """Stop the attempt if the job is stopped. Dask would let it run on, and it may be spending money."""
    from distributed import get_worker

    async def watch() -> None:
        while task.state != "cancelled":  # noqa: ASYNC110 (another thread sets it)
            await anyio.sleep(CANCEL_POLL)
        scope.cancel()

    worker, scope = get_worker(), anyio.CancelScope()
    task = worker.state.tasks[worker.get_current_task()]
    async with in_background(watch):
        with scope:
            async with spec.solver.ready(), spec.task.ready():
                return await Attempt(spec, folder, ImageCache()).run()
    raise RoundpenError("The job was stopped.")


async def pack_trial(spec: TrialSpec, folder: Path | None = None) -> TrialPayload:
    sources = {source: each.exact_copy for each in (spec.solver, spec.task) for source in each.sources()}
    parents = list(dict.fromkeys(source.parent for source in sources))
    places = {source: f"{parents.index(source.parent)}/{source.name}" for source in sources}
    entries = [
        (source, entry)
        for source, exact in sources.items()
        for entry in await list_source(source, exact=exact)
    ]
    if (size := sum(entry.size for _, entry in entries)) > MAX_BYTES:
        sizes = f"{format_size(size)}, and at most {format_size(MAX_BYTES)} travel"
        raise TrialError(f"The task's files hold {sizes} with a trial.", final=True)

    def pack() -> TrialPayload:
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
            for source, entry in entries:
                archive.dereference = entry.kind != "link"
                name = f"{places[source]}/{entry.path}".rstrip("/")
                archive.add(source / entry.path, name, recursive=False)
        bundle = _pack_bundle(folder)[0] if spec.stored and folder else b""
        return TrialPayload(pickle_without_keys(spec), file.getvalue(), places, bundle)

    return await run_sync(pack)


def _pack_bundle(folder: Path) -> tuple[bytes, list[str]]:
    """Pack as much of a trial's folder as can travel, and name the rest.

    The agent decides what is in it, so no file may cost the trial its grade. The record goes first, and then the
    agent's files from the smallest up.
    """
    sizes = {path: path.lstat().st_size for path in folder.rglob("*")}
    room, left_behind = MAX_BYTES, []
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for path in sorted(sizes, key=lambda path: (path.parent != folder, sizes[path])):
            name = str(path.relative_to(folder))
            if sizes[path] <= room and (path.is_symlink() or os.access(path, os.R_OK)):
                archive.add(path, name, recursive=False)
                room -= sizes[path]
            else:
                left_behind.append(name)
    return file.getvalue(), left_behind


def _unpack_bundle(bundle: bytes, folder: Path) -> None:
    def safe(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        try:
            return tarfile.data_filter(member, path)
        except tarfile.FilterError:  # such as a link that leads out of the folder
            return None

    if bundle:
        with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
            archive.extractall(folder, filter=safe)


def pickle_without_keys(value: object) -> bytes:
    """Pickle a value for the workers, or raise `SetupError` if it holds a key or cannot be pickled."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise SetupError(f"An agent or a task cannot be sent to a worker. {describe(error)}") from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if (isinstance(value, Endpoint) and value.given_key) or (
            isinstance(value, CodeExecToolProvider) and getattr(value, "api_key", None)
        ):
            raise SetupError(
                "An api_key would be sent through the cluster. Set it in the workers' environment instead, "
                "and name the variable with api_key_env."
            )
        if isinstance(value, Database) and value.password:
            raise SetupError(
                "A database's password would be sent through the cluster. Give the agent as a config, write the "
                "password as ${VARIABLE}, and set that in the workers' environment."
            )
        if (isinstance(value, Endpoint) and value.headers) or (
            isinstance(value, AgentConfig) and any(written_headers(value.given()))
        ):
            raise SetupError(
                "A header's value, which can be a key, would be sent through the cluster. Give the agent as a "
                "config, write the value as ${VARIABLE}, and set that in the workers' environment."
            )
        return super().reducer_override(value)
