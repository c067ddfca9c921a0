"""Opening the default sandbox before the rest of Roundpen is imported, so that it imports pandas meanwhile."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import PurePath

from roundpen.backends.local.provider import LocalCodeExecToolProvider
from roundpen.backends.provider import CodeExecToolProvider, open_ahead
from roundpen.core.concurrency import in_own_task
from roundpen.core.errors import RoundpenError
from roundpen.session.inputs.profiling import FORMATS, expect_tables


@contextmanager
def open_early(runner: asyncio.Runner, inputs: Sequence[str]) -> Iterator[CodeExecToolProvider | None]:
    """Yield a local provider whose first sandbox is open already, on the loop of `runner`.

    It is None if no input may be a table, or if the sandbox did not start. The usual choice of a sandbox then
    finds another, or says what is wrong.
    """

    async def start() -> CodeExecToolProvider | None:
        with suppress(RoundpenError, OSError):
            provider = LocalCodeExecToolProvider()
            sandbox = await stack.enter_async_context(in_own_task(open_ahead(provider)))
            await expect_tables(inputs, sandbox)
            return provider
        return None

    stack = AsyncExitStack()
    try:
        yield (
            runner.run(start()) if any(PurePath(each).suffix.lower() in FORMATS for each in inputs) else None
        )
    finally:
        runner.run(stack.aclose())
