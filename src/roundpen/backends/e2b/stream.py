"""The host's end of the relay: a byte stream that loses nothing when E2B's command stream drops."""

import asyncio
import inspect
import logging
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio
import e2b
from anyio.abc import ByteStream

from roundpen.backends.e2b import relay
from roundpen.backends.e2b.machine import backoff
from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxStartError, describe

logger = logging.getLogger(__name__)

BATCH = 1 << 20  # input for one request
SMALLEST_BATCH = 1 << 14
PATIENCE = 50.0  # with failures that do not stop; the channel would give up soon after, and know less
SILENCE = 15.0  # without a beat for this long, a connection is taken for dead
# The ENV lines of a Dockerfile hold while E2B builds a template, and cannot be counted on after that.
USE_IMAGE_VENV = '[ -d /opt/venv/bin ] && PATH="/opt/venv/bin:$PATH"'

Handle = e2b.AsyncCommandHandle[None]


@asynccontextmanager
async def connect_relay(
    machine: e2b.AsyncSandbox, command: Sequence[str], *, patience: float = PATIENCE, silence: float = SILENCE
) -> AsyncIterator["RelayStream"]:
    """Run `command` as root behind the relay."""
    stream = RelayStream(machine, patience, silence)
    await stream.start(command)
    try:
        async with in_background(stream.stay_attached, stream.deliver):
            yield stream
    finally:
        with anyio.CancelScope(shield=True):
            await stream.aclose()


class Outage:
    """A run of failures."""

    def __init__(self) -> None:
        self.began = anyio.current_time()
        self.pauses = backoff()


class RelayStream(ByteStream):
    """Input is acknowledged by the reply to the request that carried it, and output by lines of its own."""

    _pid: int  # of the relay, which takes the input
    _handle: Handle  # of the command that carries the output

    def __init__(self, machine: e2b.AsyncSandbox, patience: float, silence: float) -> None:
        self._commands = machine.commands
        self._patience = patience
        self._silence = silence
        self._changed = anyio.Event()
        self._decoder = relay.Decoder()
        self._outbox = bytearray()
        self._delivered = 0
        self._inbox = bytearray()
        self._consumed = 0
        self._acknowledged = 0
        self._missed_output = False
        self._times_heard = 0
        self._stderr = ""
        self._ended: str | None = None

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint()
        while len(self._outbox) >= 2 * BATCH and self._ended is None:
            await self._changed.wait()
        if self._ended is not None:
            raise anyio.BrokenResourceError(self._ended)
        self._outbox += item
        self._notify()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint()
        while not self._inbox:
            if self._ended is not None:
                raise anyio.EndOfStream
            await self._changed.wait()
        data = bytes(self._inbox[:max_bytes])
        del self._inbox[:max_bytes]
        self._consumed += len(data)
        self._notify()
        return data

    async def send_eof(self) -> None:
        self._end("It was closed.")  # the guest needs no telling: its machine is about to be killed

    async def aclose(self) -> None:
        await self.send_eof()
        await self._handle.disconnect()

    async def explain_loss(self) -> str:
        return self._ended or ""

    async def start(self, command: Sequence[str]) -> None:
        try:
            await self._run("relay", *command)
        except Exception as error:
            raise SandboxStartError(f"E2B did not run a command in the new sandbox: {error}") from error
        self._pid = self._handle.pid

    async def stay_attached(self) -> None:
        """Follow the relay's output, and attach again whenever it breaks off."""
        outage = None
        while self._ended is None:
            times_heard = self._times_heard
            try:
                if outage:
                    # Under the SDK's own timeout, a cancel leaves a task of its own with an error that nobody takes.
                    with anyio.fail_after(self._silence):
                        await self._run("attach", str(self._received), request_timeout=0)
                self._handle_exit(await self._follow())
            except Exception as error:  # the SDK also lets through those of three libraries, and a bare one
                await self._handle.disconnect()
                outage = outage if outage and self._times_heard == times_heard else Outage()
                await self._sit_out(outage, error)

    async def deliver(self) -> None:
        """Send all that waits in one request, a request at a time."""
        outage, size = None, BATCH
        while self._ended is None:
            ack_is_due = self._consumed - self._acknowledged >= relay.WINDOW // 4
            if not (self._outbox or self._missed_output or ack_is_due):
                await self._changed.wait()
                continue
            try:
                await self._send_batch(size)
                outage, size = None, min(2 * size, BATCH)
            except Exception as error:
                # On a slow link, a request of the same size would only time out again.
                outage, size = outage or Outage(), max(size // 4, SMALLEST_BATCH)
                await self._sit_out(outage, error)

    async def _run(self, *arguments: str, request_timeout: float | None = None) -> None:
        """Start relay.py, and listen to that command from now on."""
        source = await anyio.to_thread.run_sync(inspect.getsource, relay)
        self._decoder = relay.Decoder()
        self._handle = await self._commands.run(
            f"{USE_IMAGE_VENV}; exec " + shlex.join(["python3", "-I", "-S", "-c", source, *arguments]),
            shell=["/bin/sh", "-c"],
            user="root",
            cwd="/",
            background=True,
            stdin=True,
            timeout=0,  # any other value has E2B kill the command
            request_timeout=request_timeout,
            retain_output=False,
            on_stdout=self._hear,
            on_stderr=self._keep_stderr,
        )

    def _handle_exit(self, status: int) -> None:
        """The relay's exit ends the stream. That of an `attach` is only a broken connection."""
        if self._handle.pid == self._pid:
            hint = "; the template needs python3, 3.8 or later" if status == 127 else ""
            self._end(f"{self._stderr.strip()} (the relay ended with status {status}{hint})")
            return
        self._missed_output = True  # the request for it finds out whether the relay still runs
        self._notify()
        raise ConnectionError(f"the attachment ended with status {status}")

    async def _follow(self) -> int:
        """Return the command's exit status, or raise whatever else ends this attachment."""
        # Cancelling a wait() cancels the SDK's reader too, so the clock is watched from outside it.
        waiting = asyncio.ensure_future(self._handle.wait())
        try:
            while True:
                times_heard = self._times_heard
                await asyncio.wait([waiting], timeout=self._silence)
                if waiting.done():
                    return waiting.result().exit_code
                if self._times_heard == times_heard:
                    raise TimeoutError("the sandbox fell silent")
        except e2b.CommandExitException as error:
            return error.exit_code
        finally:
            waiting.cancel()
            waiting.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _send_batch(self, size: int) -> None:
        data, consumed = bytes(self._outbox[:size]), self._consumed
        missed, self._missed_output = self._missed_output, False
        lines = b"\n"  # ends what a failed request may have left half written
        lines += relay.encode(relay.ACK, consumed)
        if missed:
            lines += relay.encode(relay.RESEND, self._received)
        lines += relay.encode(relay.DATA, self._delivered, data)
        try:
            await self._commands.send_stdin(self._pid, lines, request_timeout=2 * self._silence)
        except Exception:
            self._missed_output |= missed
            raise
        del self._outbox[: len(data)]
        self._delivered += len(data)
        self._acknowledged = consumed
        self._notify()

    @property
    def _received(self) -> int:
        return self._consumed + len(self._inbox)

    def _hear(self, text: str) -> None:
        self._times_heard += 1
        for kind, offset, data in self._decoder.feed(text.encode()):
            if kind == relay.DATA and len(self._inbox) > relay.WINDOW:
                self._end("It sent more than the host had room for.")
            elif kind == relay.DATA:
                self._inbox += relay.unseen(self._received, offset, data)
            elif offset > self._received:
                self._missed_output = True
            elif kind == relay.END:
                self._end(data.decode(errors="replace"))
        self._notify()

    def _keep_stderr(self, text: str) -> None:
        self._stderr = (self._stderr + text)[-relay.LAST_WORDS :]

    async def _sit_out(self, outage: Outage, error: Exception) -> None:
        """Pause before the next try, or end the stream if there is no point in one."""
        if isinstance(error, e2b.SandboxNotRunningException):
            self._end(
                "E2B no longer has it: it was killed, it expired, or it reached the plan's longest life."
            )
        elif isinstance(error, e2b.NotFoundException):
            self._end("(the relay is no longer running)")
        elif anyio.current_time() - outage.began > self._patience:
            self._end(f"E2B was out of reach for {self._patience:g} s ({describe(error)}).")
        else:
            logger.debug("Trying E2B again after %s", describe(error))
            await anyio.sleep(next(outage.pauses))

    def _end(self, reason: str) -> None:
        if self._ended is None:
            self._ended = reason.strip()
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
