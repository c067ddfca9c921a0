"""Which kernel each client has: starting one, replacing one that has died, and putting a spare in its place."""

from __future__ import annotations

from . import wire
from .capture import Capture
from .kernel_process import Kernel
from .spare_kernel import Spare, has_room

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Call
    from .state import Guest

#: The kernel of each client, by its number.
kernels: dict[int, Kernel] = {}
#: The kernels that import ahead, each until its client's first request.
spares: dict[int, Spare] = {}
#: The clients that have made one, and so can get no spare.
have_asked: set[int] = set()


async def describe(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, Any]:
    """Start the client's kernel, and say what Python it is, without waiting for its preloading."""
    client = request["client"]
    return await (spares.get(client) or _kernel_of(guest, client)).wait_for(call, "started")


async def ask(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, Any]:
    """Pass a request to the client's kernel, or to a new one if that has died."""
    client = request["client"]
    have_asked.add(client)
    if client in spares:
        await _use_or_drop_spare(call, client, request)
    await guest.limits.check()  # in case a limit has killed the kernel since its last cell
    await call.wait(lambda: not (_kernel_of(guest, client).busy or kernels[client].is_dying))
    kernel = kernels[client]
    if kernel.child.ended or kernel.mourned:
        earlier = kernel.lost_earlier or (None if kernel.mourned else kernel.obituary())
        kernel = kernels[client] = Kernel(guest, preload=[])  # the preloading may be what killed it
        kernel.lost_earlier = earlier
    outputs = [Capture(), Capture()]
    kernel.busy = True
    try:
        await kernel.wait_for(call, "ready")
        reply = await kernel.ask(call, request, outputs)
    finally:
        kernel.busy = False
    end_of_calls = wire.FRAME.pack(0, 0) * ("stubs" in request)
    await call.send(b"".join([end_of_calls, *(wire.blob(capture.value()) for capture in outputs)]))
    earlier, kernel.lost_earlier = kernel.lost_earlier, None
    return {**reply, "lost_earlier": earlier, "omitted_bytes": sum(capture.omitted for capture in outputs)}


async def import_ahead(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Start a spare, unless it is too late. None starts on a guess if the user has said what to preload."""
    client = request["client"]
    is_worth_a_try = has_room(guest.settings["limits"]) and not guest.settings["preload"]
    if (request["is_certain"] or is_worth_a_try) and not (client in spares or client in have_asked):
        spares[client] = Spare(guest, request["modules"], request["is_certain"])


async def call_apart(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, Any]:
    """Call a function in a fork of the client's spare, or else of one that is started for this."""
    waiting = spares.get(request["client"])
    spare = waiting if waiting and not (waiting.busy or waiting.child.ended) else Spare(guest, [])
    try:
        reply = await spare.call(call, "ahead.call_in_fork", request["timeout"], **request["function"])
    finally:
        if spare is not waiting:
            spare.stop()
    return {"data": reply.get("data"), "timed_out": reply["timed_out"]}


async def _use_or_drop_spare(call: Call, client: int, request: dict[str, Any]) -> None:
    can_serve = await spares[client].can_serve(call, request)
    await call.give_way()  # a check that was cancelled has settled nothing
    if not can_serve:
        spares.pop(client).stop()
        return
    if client in kernels:
        kernels[client].stop()
    kernels[client] = spares.pop(client)


def _kernel_of(guest: Guest, client: int) -> Kernel:
    if client not in kernels:
        kernels[client] = Kernel(guest, guest.settings["preload"])
    return kernels[client]
