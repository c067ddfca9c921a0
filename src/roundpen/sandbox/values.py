"""Passing values into a kernel's variables and out of them. `guest/values.py` has the format."""

import difflib
import json
import keyword
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

import anyio
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from roundpen.core.errors import SandboxError, SetupError, describe
from roundpen.core.messages import Image
from roundpen.core.text import clip, format_size, printable
from roundpen.guest import values
from roundpen.sandbox.files.systems import SandboxFiles
from roundpen.sandbox.guest_client import GuestClient

MAX_BYTES = 2 * 1024**3
TIMEOUT = 300.0
#: An encoded value of up to this size is quick to handle, and is stored in the journal itself.
SMALL = 4096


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


def decode_arguments(data: bytes | memoryview) -> dict[str, Any]:
    """Decode values by name, which nobody vouches for. Whatever is wrong with them is a `ValueError`."""
    try:
        arguments = values.decode(data, is_trusted=False)
    except ImportError as error:
        raise ValueError(f"They need {error.name}, which is not installed on the host.") from None
    except Exception as error:
        raise ValueError(f"They arrived damaged. {_last_line(describe(error))}") from None
    if not (isinstance(arguments, dict) and all(isinstance(name, str) for name in arguments)):
        raise ValueError("Each needs a name.")
    return arguments


def encode_result(value: object) -> list[Any]:
    """Encode a tool's value for a kernel, or raise `ValueError`. This blocks."""
    try:
        pieces = values.encode(value, _as_data)
    except Exception as error:  # a generator, say, runs the tool's own code
        raise ValueError(str(error) if isinstance(error, values.NotData) else describe(error)) from None
    if _size_of(pieces) > MAX_BYTES:
        raise ValueError(f"it is over {format_size(MAX_BYTES)}")
    return pieces


def _as_data(value: Any) -> Any:
    """What a kernel gets for an object of a class that it does not have."""
    if isinstance(value, Image):
        return value.data
    if isinstance(value, BaseModel):
        return _with_attributes(value.model_dump())
    if is_dataclass(value) and not isinstance(value, type):
        return values.Fields({each.name: getattr(value, each.name) for each in fields(value)})
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    try:
        return json.loads(to_json(value))  # such as a UUID or a URL
    except ValueError:
        return value


def _with_attributes(dumped: Any) -> Any:
    if isinstance(dumped, dict):
        return values.Fields({key: _with_attributes(each) for key, each in dumped.items()})
    return list(map(_with_attributes, dumped)) if isinstance(dumped, list) else dumped


def is_flat(value: object) -> bool:
    """Whether a value is so small that encoding it is quicker than starting a thread."""
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return len(parts) < 100 and all(
        isinstance(each, int | float | None) or (isinstance(each, str) and len(each) < SMALL)
        for each in parts
    )


def json_size(start: bytes | memoryview) -> int:
    """The size of the JSON in the encoded value that starts like this."""
    return int.from_bytes(start[: values.LENGTH.size], "little")


def is_small(pieces: Sequence[Any]) -> bool:
    """Whether an encoded value is short, and all JSON."""
    return len(pieces) == 1 and values.LENGTH.size + json_size(pieces[0]) == len(pieces[0]) <= SMALL


def small_as_text(pieces: Sequence[Any]) -> str:
    return bytes(pieces[0][values.LENGTH.size :]).decode().rstrip()


def small_from_text(text: str) -> bytes:
    data = text.encode(errors="replace")
    return values.LENGTH.pack(len(data)) + data


def as_text(value: object) -> str:
    """A value as JSON for people to read. A table, an array or bytes are only described."""

    def describe_part(part: object) -> str:
        is_large = isinstance(part, bytes) or hasattr(part, "shape")
        return f"<{values.describe(part)}>" if is_large else str(part)

    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=describe_part)


def summarise(value: object, pieces: Sequence[Any]) -> str:
    """A few words on a value that has been encoded as `pieces`."""
    if isinstance(value, str):
        return value
    return as_text(value) if _size_of(pieces) <= SMALL else f"<{values.describe(value)}>"


def _scratch_file(client: GuestClient) -> str:
    return f"{client.scratch}/value-{secrets.token_hex(4)}"


def _size_of(pieces: Sequence[Any]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)


def _last_line(problem: object) -> str:
    return printable(clip(str(problem).strip().rpartition("\n")[2], 500))
