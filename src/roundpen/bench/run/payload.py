"""What travels between the machines of a cluster, which share no disk. All of it blocks but `pack_trial`."""

import io
import pickle
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
import cloudpickle

from roundpen.agent.config import AgentConfig
from roundpen.agent.config.headers import written_headers
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import TrialError, list_source
from roundpen.bench.run.attempt import TrialSpec
from roundpen.clients.endpoint import Endpoint
from roundpen.core.errors import SetupError, describe
from roundpen.core.text import format_size

MAX_BYTES = 2**30


@dataclass(frozen=True)
class TrialPayload:
    """An order with the files that it reads. `places` has each one's name in the archive."""

    order: bytes
    archive: bytes
    places: dict[Path, str]

    def unpack(self, folder: Path) -> TrialSpec:
        with tarfile.open(fileobj=io.BytesIO(self.archive)) as archive:
            archive.extractall(folder, filter="fully_trusted")  # as is the pickle beside it
        order: TrialSpec = pickle.loads(self.order)
        places = {source: folder / name for source, name in self.places.items()}
        return replace(order, task=order.task.moved(places), solver=order.solver.moved(places))


async def pack_trial(order: TrialSpec) -> TrialPayload:
    sources = dict.fromkeys(order.solver.sources(), False) | dict.fromkeys(
        order.task.sources(), order.task.exact_copy
    )
    parents = list(dict.fromkeys(source.parent for source in sources))
    places = {source: f"{parents.index(source.parent)}/{source.name}" for source in sources}
    entries = [
        (source, entry)
        for source, exact in sources.items()
        for entry in await list_source(source, exact=exact)
    ]
    _check_size("The task's files", sum(entry.size for _, entry in entries))

    def pack() -> TrialPayload:
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
            for source, entry in entries:
                archive.dereference = entry.kind != "link"
                archive.add(
                    source / entry.path, f"{places[source]}/{entry.path}".rstrip("/"), recursive=False
                )
        return TrialPayload(pickle_without_keys(order), file.getvalue(), places)

    return await anyio.to_thread.run_sync(pack)


def pack_bundle(folder: Path) -> bytes:
    _check_size("The trial's files", sum(path.lstat().st_size for path in folder.rglob("*")))
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.add(folder, ".")
    return file.getvalue()


def unpack_bundle(bundle: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(bundle)) as archive:
        archive.extractall(folder, filter="data")


def pickle_without_keys(value: object) -> bytes:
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
        if (isinstance(value, Endpoint) and value.headers) or (
            isinstance(value, AgentConfig) and any(written_headers(value.given()))
        ):
            raise SetupError(
                "A header's value, which can be a key, would be sent through the cluster. Give the agent as a "
                "config, write the value as ${VARIABLE}, and set that in the workers' environment."
            )
        return super().reducer_override(value)


def _check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        sizes = f"{format_size(size)}, and at most {format_size(MAX_BYTES)} travel"
        raise TrialError(f"{what} hold {sizes} with a trial.", final=True)
