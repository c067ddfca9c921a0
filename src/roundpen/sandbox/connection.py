"""What a backend hands over: a byte stream to the guest, and what only the backend can know."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field

import anyio
from anyio.abc import ByteStream, Process
from anyio.streams.stapled import StapledByteStream

from roundpen.core.concurrency import in_background, in_own_process
from roundpen.core.errors import SandboxStartError

EXIT_WAIT = 10.0
STDERR_KEPT = 2000


@dataclass(frozen=True)
class Connection:
    """A byte stream to a guest. All but `stream` is optional.

    - `workspace`: where the agent works, made if it is missing. None is a temporary folder that the guest
      removes at its end.
    - `user`: who commands and file operations run as, a name or "uid[:gid]", where the guest is root.
    - `python`: the command that starts Python for the kernel, where `sys.executable` would not.
    - `lease`: seconds of silence from the host after which the guest exits, for streams that may never close.
    - `watchdog`: have the guest enforce `memory_mb` and `max_processes`, where nothing else does.
    - `proxy`: carry connections to the hosts of an allow-list over the stream, for a sandbox with no network.
    - `explain_loss`: says why the stream ended, for the error that the user sees.
    - `details`: facts for the record of a run, such as the id of an image.
    """

    stream: ByteStream
    _: KW_ONLY
    workspace: str | None = None
    user: str | None = None
    python: Sequence[str] | None = None
    lease: float | None = None
    watchdog: bool = False
    proxy: bool = False
    explain_loss: Callable[[], Awaitable[str]] | None = None
    details: Mapping[str, str] = field(default_factory=dict)


@asynccontextmanager
async def connect_process(
    command: Sequence[str], *, env: Mapping[str, str] | None = None
) -> AsyncIterator[Connection]:
    """Start a command whose standard input and output lead to a guest, and see to its end."""
    async with AsyncExitStack() as stack:
        try:
            process = await stack.enter_async_context(in_own_process(command, _see_to_its_end, env=env))
        except OSError as error:
            raise SandboxStartError(f"Cannot start {command[0]}: {error.strerror}.") from error
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin is not None and stdout is not None and stderr is not None  # noqa: PT018
        last_words = bytearray()
        stderr_ended = anyio.Event()

        async def keep_last_words() -> None:
            async for chunk in stderr:
                last_words[:] = (last_words + chunk)[-STDERR_KEPT:]
            stderr_ended.set()

        async def explain_loss() -> str:
            with anyio.move_on_after(2):
                await process.wait()
                await stderr_ended.wait()
            status = "" if process.returncode is None else f" (exit status {process.returncode})"
            return (last_words.decode(errors="replace").strip() + status).strip()

        async with in_background(keep_last_words):
            yield Connection(StapledByteStream(stdin, stdout), explain_loss=explain_loss)


async def _see_to_its_end(process: Process) -> None:
    assert process.stdin is not None and process.stdout is not None  # noqa: PT018
    with anyio.move_on_after(EXIT_WAIT):
        await process.stdin.aclose()
        async for _ in process.stdout:  # the guest exits at end-of-file, and must not be stuck in a write
            pass
        await process.wait()
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.aclose()
