"""Saving and restoring a kernel's variables. The host moves the pickles and never opens them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from roundpen.core.errors import SandboxError
from roundpen.core.record import Record
from roundpen.core.tasks import in_background
from roundpen.sandbox.seat import Seat

TIMEOUT = 300.0

Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


class SavedVariables(Record):
    """`files` names each variable's file, by its SHA-256. `skipped` says why the others have none."""

    python: str = ""
    files: dict[str, Digest] = Field(default_factory=dict)
    skipped: dict[str, str] = Field(default_factory=dict)
    submodules: tuple[str, ...] = ()

    @property
    def has_failed(self) -> bool:
        return not self.python


@asynccontextmanager
async def importing_like(original: Seat, copy: Seat) -> AsyncIterator[None]:
    """While the block runs, one kernel imports what another has: that is most of the time of loading its variables."""
    reply = await original.ask_between_cells("variables.list_imports", TIMEOUT)

    async def import_them() -> None:
        with suppress(SandboxError):  # the block's own calls will meet it too
            await copy.ask_kernel("variables.import_modules", TIMEOUT, names=reply.data or [])

    async with in_background(import_them):
        yield


async def save_variables(
    seat: Seat, folder: str, *, max_bytes: int, timeout: float = TIMEOUT
) -> SavedVariables:
    """Write the variables to `folder` in the sandbox, in place of what it held."""
    reply = await seat.ask_between_cells("variables.save", timeout, folder=folder, max_bytes=max_bytes)
    try:
        return SavedVariables.model_validate(reply.data)
    except ValidationError:
        return SavedVariables(skipped={"all variables": str(reply.lost or reply.error)[-300:]})


async def load_variables(seat: Seat, folder: str, saved: SavedVariables) -> dict[str, str]:
    """Load the variables from `folder`, which is emptied. Returns those that are missing, with reasons."""
    _, _, reply = await seat.ask_kernel("variables.load", TIMEOUT, folder=folder, saved=saved.model_dump())
    try:
        return saved.skipped | TypeAdapter(dict[str, str]).validate_python(reply.data)
    except ValidationError:
        return saved.skipped | dict.fromkeys(saved.files, str(reply.lost or reply.error)[-300:])
