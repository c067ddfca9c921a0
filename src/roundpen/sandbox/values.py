"""Passing values into a kernel's variables and out of them. `guest/values.py` has the format."""

import difflib
import keyword
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
from pydantic import TypeAdapter

from roundpen.core.errors import SandboxError, SetupError, describe
from roundpen.core.text import clip, format_size, printable
from roundpen.guest import values
from roundpen.sandbox.files.systems import SandboxFiles
from roundpen.sandbox.guest_client import GuestClient

MAX_BYTES = 2 * 1024**3
TIMEOUT = 300.0


@dataclass(frozen=True)
class Encoded:
    """Variables as they travel, with each one's type and size in words."""

    pieces: Sequence[Any]
    descriptions: Mapping[str, str]


def encode_variables(variables: Mapping[str, object]) -> Encoded:
    """Raise `SetupError` for a variable that is not data. This blocks."""
    for name in variables:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise SetupError(f"{name!r} is not a name that a Python variable can have.")
    try:
        pieces = values.encode(dict(variables))
    except Exception:
        for name, value in variables.items():  # to find the one that is at fault
            try:
                values.encode(value)
            except Exception as error:
                raise SetupError(f"The variable {name!r} cannot be passed in: {error}.") from None
        raise
    if _size_of(pieces) > MAX_BYTES:
        raise SetupError(f"The variables are over {format_size(MAX_BYTES)}. Pass the data as a file.")
    return Encoded(pieces, {name: values.describe(value) for name, value in variables.items()})


async def set_variables(client: GuestClient, pieces: Sequence[Any]) -> None:
    path = _scratch_file(client)
    async with client.call("files.write", path=path, size=_size_of(pieces), user=None) as call:
        for piece in pieces:
            await call.send(memoryview(piece).cast("B"))
        await call.receive_all(0)
    reply = await client.ask_between_cells("values.set_variables", TIMEOUT, path=path)
    if problem := reply.lost or reply.error:
        raise SetupError(f"The sandbox could not take the variables. {_last_line(problem)}")


async def get_variable(client: GuestClient, name: str) -> Any:
    path = _scratch_file(client)
    reply = await client.ask_between_cells("values.get_variable", TIMEOUT, name=name, path=path)
    answer = (
        reply.data if isinstance(reply.data, dict) else {"refused": _last_line(reply.lost or reply.error)}
    )
    if isinstance(known := answer.get("known"), list):
        meant = "".join(
            f" Did you mean {each}?" for each in difflib.get_close_matches(name, map(str, known), 1)
        )
        names = clip(", ".join(map(str, known)), 1000) or "none"
        raise KeyError(printable(f"There is no variable {name}.{meant} The variables are: {names}."))
    if "refused" in answer:
        raise TypeError(f"The variable {name!r} cannot be taken out: {_last_line(answer['refused'])}.")
    try:
        data = await SandboxFiles(client).read(path, MAX_BYTES)
    finally:
        with anyio.CancelScope(shield=True):
            await client.ask_between_cells("values.discard", TIMEOUT, path=path)
    try:
        return await anyio.to_thread.run_sync(lambda: values.decode(data, is_trusted=False))
    except ImportError as error:
        raise TypeError(f"The variable {name!r} needs {error.name}, which is not installed here.") from None
    except Exception as error:
        raise SandboxError(f"The variable {name!r} arrived damaged. {_last_line(describe(error))}") from None


async def list_variables(client: GuestClient) -> dict[str, str]:
    reply = await client.ask_between_cells("values.list_variables", TIMEOUT)
    return TypeAdapter(dict[str, str]).validate_python(reply.data or {})


def _scratch_file(client: GuestClient) -> str:
    return f"{client.scratch}/value-{secrets.token_hex(4)}"


def _size_of(pieces: Sequence[Any]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)


def _last_line(problem: object) -> str:
    return printable(clip(str(problem).strip().rpartition("\n")[2], 500))
