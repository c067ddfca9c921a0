"""What a backend hands over: a byte stream to the guest, and what only the backend can know."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field

import anyio
from anyio.abc import ByteStream, Process
from anyio.streams.stapled import StapledByteStream

from roundpen.core.concurrency import in_background, in_own_process
from roundpen.core.errors import SandboxStartError
from roundpen.core.host import kill_group

EXIT_WAIT = 10.0
STDERR_KEPT = 2000


@dataclass(frozen=True)
class Connection:
    """A byte stream to Roundpen's program in a sandbox (the guest), with what only the backend can know.

    Args:
        stream: The guest's standard input and output.
        workspace: The folder in which the agent works, which is made if it is missing. None is a temporary folder
            that the guest removes at its end.
        user: The user for commands and files, as a name or "uid[:gid]". The guest has to be root for this.
        python: The command that starts Python for the kernel, where `sys.executable` would not.
        lease: Seconds of silence from the host after which the guest exits. Set it if the stream may never close.
        watchdog: Have the guest enforce `memory_mb` and `max_processes`, where nothing else does.
        check_limits: Have the guest check that a cgroup enforces each limit. Where none does, the watchdog takes over
            `memory_mb` and `max_processes`, and `cpus` is refused. What it finds is `details["limits"]`.
        proxy: Carry connections to allowed hosts over the stream, for a sandbox that has no network.
        explain_loss: A function that says why the stream ended, for the error that the user sees.
        details: Facts for the record of a run, such as the id of an image.
    """

    stream: ByteStream
    _: KW_ONLY
    workspace: str | None = None
    user: str | None = None
    python: Sequence[str] | None = None
    lease: float | None = None
    watchdog: bool = False
    check_limits: bool = False
    proxy: bool = False
    explain_loss: Callable[[], Awaitable[str]] | None = None
    details: Mapping[str, str] = field(default_factory=dict)


@asynccontextmanager
async def connect_process(
    command: Sequence[str], *, env: Mapping[str, str] | None = None
) -> AsyncIterator[Connection]:
    """Start a command that leads to a guest, such as `ssh` or `kubectl exec`, for a backend's `launch`.

    Args:
        command: The command and its arguments, which end in `guest_command()`.
        env: Its environment variables. The default is those of this process.

    Yields:
        A connection over the command's standard input and output. The command is ended with the block.

    Raises:
        SandboxStartError: The command cannot be started.
    """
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
        kill_group(process)
    await process.aclose()
