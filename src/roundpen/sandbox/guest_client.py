"""Requests to the guest, on behalf of one agent. Only this package makes them; other code uses `Sandbox`."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from roundpen.core.errors import SandboxError, SandboxLostError
from roundpen.guest.tree import Entry
from roundpen.sandbox.bridge import Bridge, serve
from roundpen.sandbox.channel import CANCEL_WAIT, Call, Channel
from roundpen.sandbox.refusals import Refusals
from roundpen.sandbox.replies import KERNEL_REPLY, KernelLoss, KernelReply
from roundpen.sandbox.settings import SandboxSettings

MAX_OUTPUT = 10 * 1024 * 1024
#: How much longer than its timeout a call may take: the guest has processes to end, or a kernel to start.
COMMAND_SLACK = 30.0
KERNEL_SLACK = 150.0
MAX_FORK_BYTES = 2 * 1024**3

#: The cells that wait for the current task, because it answers a call of theirs, each with its kernel's lock.
_waiting_cells: ContextVar[tuple[tuple[anyio.Lock, Call], ...]] = ContextVar("waiting_cells", default=())


@dataclass(frozen=True)
class GuestClient:
    """The clients of one sandbox share its files. Each has its own shell state and kernel, known by its `number`."""

    channel: Channel
    settings: SandboxSettings
    details: Mapping[str, str]
    workspace: str
    scratch: str
    number: int = 0
    originals: set[str] = field(default_factory=set)
    #: Files whose writer was lost in a resume, as they are until somebody writes them again.
    abandoned: dict[str, Entry] = field(default_factory=dict)
    refusals: Refusals = field(default_factory=Refusals)
    kernel_lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    #: Deaths of the kernel that came to light outside a cell, until the model is told.
    unreported_losses: list[KernelLoss] = field(default_factory=list)
    #: What answers the calls that a cell makes through `tools`.
    bridge: Bridge | None = None
    #: Gets the name of each request.
    watcher: Callable[[str], object] | None = None
    #: Awaited before each request that could see or change the workspace.
    wait_for_inputs: Callable[[], Awaitable[None]] | None = None

    def call(self, op: str, **arguments: Any) -> AbstractAsyncContextManager[Call]:
        if self.watcher:
            self.watcher(op)
        call = self.channel.call(op, client=self.number, **arguments)
        return (
            _after(self.wait_for_inputs, call) if self.wait_for_inputs and op != "kernels.describe" else call
        )

    async def do(self, op: str, **arguments: Any) -> None:
        async with self.call(op, **arguments) as call:
            await call.receive_all(0)

    async def ask_kernel(self, action: str, timeout: float, **arguments: Any) -> tuple[str, str, KernelReply]:
        if any(lock is self.kernel_lock and not cell.ended for lock, cell in _waiting_cells.get()):
            raise SandboxError(
                "The Python kernel is busy with the cell that made this call, and cannot be used."
            )
        patience, bridge = timeout + KERNEL_SLACK, self.bridge if action == "run" else None
        if bridge:
            arguments["stubs"] = [vars(stub) for stub in bridge.stubs]
            arguments["copies"] = {"folder": f"{self.scratch}/fork", "max_bytes": MAX_FORK_BYTES}
        async with (
            self.kernel_lock,
            self.call("kernels.ask", action=action, timeout=timeout, patience=patience, **arguments) as call,
        ):
            if bridge:
                token = _waiting_cells.set((*_waiting_cells.get(), (self.kernel_lock, call)))
                try:
                    await serve(call, bridge)
                finally:
                    _waiting_cells.reset(token)
            return (
                await receive_output(call),
                await receive_output(call),
                await call.receive_message(KERNEL_REPLY),
            )

    async def ask_between_cells(self, action: str, timeout: float, **arguments: Any) -> KernelReply:
        """The model does not see this reply, so a kernel that turns out lost is noted for it."""
        _, _, reply = await self.ask_kernel(action, timeout, **arguments)
        self.unreported_losses.extend(filter(None, (reply.lost_earlier, reply.lost)))
        return reply

    @asynccontextmanager
    async def attach(self) -> AsyncIterator["GuestClient"]:
        """A new client of the same sandbox."""
        client = replace(
            self, number=secrets.randbits(48), kernel_lock=anyio.Lock(fast_acquire=True), unreported_losses=[]
        )
        try:
            yield client
        finally:
            with anyio.move_on_after(CANCEL_WAIT, shield=True), suppress(SandboxLostError):
                await client.do("main.detach")


@asynccontextmanager
async def _after(
    wait: Callable[[], Awaitable[None]], request: AbstractAsyncContextManager[Call]
) -> AsyncIterator[Call]:
    """The guest does not see the request during the wait, which is therefore no part of its timeout."""
    await wait()
    async with request as call:
        yield call


async def receive_output(call: Call) -> str:
    return (await call.receive_blob(MAX_OUTPUT)).decode(errors="replace")
