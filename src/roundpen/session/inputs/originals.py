"""Reading the inputs that have yet to be copied from the host, so that the profile need not wait for them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import anyio

from roundpen.core.concurrency import in_background
from roundpen.core.encodings import Encoding
from roundpen.sandbox.files.open_inputs import OpenInput, answer_reads
from roundpen.sandbox.files.text_files import read_start, read_start_on_host
from roundpen.sandbox.sandbox import Sandbox


async def read_start_of_input(path: str, sandbox: Sandbox) -> tuple[str, Encoding]:
    """As `read_start`, from wherever the input is."""
    async with _originals(sandbox) as originals:
        if path in originals:
            return await anyio.to_thread.run_sync(read_start_on_host, originals[path].file)
    return await read_start(sandbox.without_waiting().files, path)


@asynccontextmanager
async def serving_originals(sandbox: Sandbox, folder: str) -> AsyncIterator[dict[str, Any] | None]:
    """Answer the profiler's reads of what the sandbox lacks. Yields the arguments of its `HostFiles`, if any."""
    async with _originals(sandbox) as originals:
        if not originals:
            yield None
            return
        pipes = {"requests": f"{folder}/requests", "answers": f"{folder}/answers"}
        async with (
            sandbox.without_waiting().files.relay(pipes["requests"], pipes["answers"]) as call,
            in_background(lambda: answer_reads(call, list(originals.values()))),
        ):
            yield {**pipes, "sizes": {path: each.entry.size for path, each in originals.items()}}


def _originals(sandbox: Sandbox) -> AbstractAsyncContextManager[Mapping[str, OpenInput]]:
    return sandbox.background_copy.originals() if sandbox.background_copy else nullcontext({})
