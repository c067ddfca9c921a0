"""Work that goes on beside the body of an `async with`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio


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
