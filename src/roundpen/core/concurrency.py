"""Work apart: beside the body of an `async with`, out of a cancellation's reach, in a thread or in a process."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

if TYPE_CHECKING:
    from anyio.abc import Process

T = TypeVar("T")


@asynccontextmanager
async def in_background(*jobs: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `jobs` until the body ends.

    They outlive a cancellation from outside, so that the body's clean-up can still count on them, and an
    exception from the body comes out as itself, not in a group. A job handles its own errors.
    """

    async def run(job: Callable[[], Awaitable[object]], scope: anyio.CancelScope) -> None:
        with scope:
            await job()

    scopes = [anyio.CancelScope(shield=True) for _ in jobs]
    raised: BaseException | None = None
    async with anyio.create_task_group() as group:
        for job, scope in zip(jobs, scopes, strict=True):
            group.start_soon(run, job, scope)
        try:
            yield
        except BaseException as error:
            raised = error
        for scope in scopes:
            scope.cancel()
    if raised is not None:
        raise raised


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """See `work` to its end. A shield is not enough, since `Task.cancel` and `asyncio.timeout` ignore it."""
    import asyncio  # a running program has it already, and it is slow to import

    task = asyncio.create_task(work)
    with anyio.CancelScope(shield=True):
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:  # a second one gets through, for a user who insists
            await asyncio.wait([task])
            raise
    return task.result()


@asynccontextmanager
async def in_own_task(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave `manager` in a task of its own, so that one task may start the block and another end it.

    A cancellation during the entry or the exit is passed on to that task, and waits for its clean-up. An
    exception from the block is not passed to `manager`.
    """
    async with entering(manager) as entered:
        yield await entered()


@asynccontextmanager
async def entering(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[Callable[[], Awaitable[T]]]:
    """As `in_own_task`, but the block starts at once, with a function that waits for the entry.

    If the block ends without calling that, an unfinished entry is cancelled, and a failed one is ignored.
    """
    import asyncio

    entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    scope, may_leave = anyio.CancelScope(), anyio.Event()

    async def hold() -> None:
        with scope:
            async with manager as value:
                entered.set_result(value)
                with anyio.CancelScope(shield=True):
                    await may_leave.wait()

    async def wait_for(goal: asyncio.Future[Any]) -> None:
        try:
            await asyncio.wait([goal, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            scope.cancel()
            may_leave.set()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
            raise
        finally:
            if task.done():
                task.result()

    async def value() -> T:
        await wait_for(entered)
        return entered.result()

    task = asyncio.create_task(hold())
    try:
        yield value
    finally:
        may_leave.set()
        if not entered.done():
            scope.cancel()
            with anyio.CancelScope(shield=True), suppress(Exception):
                await wait_for(task)
        else:
            await wait_for(task)


async def in_own_thread(function: Callable[..., T], *args: object) -> T:
    """For a blocking call that may take minutes, and so must hold no slot of the shared pool.

    A cancellation leaves it running, so it has to be safe to abandon.
    """
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True, limiter=limiter)


@asynccontextmanager
async def in_own_process(
    command: Sequence[str], end: Callable[["Process"], Coroutine[Any, Any, None]], **options: Any
) -> AsyncIterator["Process"]:
    """Start a process, and have `end` see to it afterwards, whenever a cancellation comes.

    It has a session of its own, so that Ctrl-C leaves the order of stopping to us.
    """
    started: list[Process] = []

    async def start() -> None:
        started.append(await anyio.open_process(command, start_new_session=True, **options))

    try:
        await uninterrupted(start())  # asyncio leaves the pipes of a cancelled start open, and may hang
        yield started[0]
    finally:
        if started:
            await uninterrupted(end(started[0]))
