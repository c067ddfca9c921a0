"""Starting a Python kernel, talking to it and interrupting it. `repl.py` is what runs in one."""

from __future__ import annotations

import _socket  # `socket` is slow to import
import json
import marshal
import os
import selectors
import signal
import sys
import time

from . import wire
from .capture import Capture
from .foreground import end_foreground
from .link import Call
from .loop import Reader, Writer, discard, until
from .processes import send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

    from .relay import Relay
    from .state import Guest

# Without the first entry of sys.path, a json.py in the workspace is not the kernel's json.
BOOTSTRAP = (
    "import marshal,sys;sys.path[:]=filter(None,sys.path);requests=open(3,'rb');bundle=marshal.load(requests);"
    "exec(bundle['loader']);start(bundle,'repl',requests)"
)
# All kernels hash strings alike, so that sets keep their order in a copy. A Python that is started with -I, -E or
# -R ignores the seed. It starts again without them, and without the variables that they made it ignore.
RESTART_IF_UNSEEDED = f"""import sys
if sys.flags.hash_randomization:
    sys.path[:] = filter(None, sys.path)
    import os, subprocess
    flags = ["-s" if flag == "-I" else flag for flag in subprocess._args_from_interpreter_flags() if flag != "-E"]
    env = {{k: v for k, v in os.environ.items() if not (sys.flags.ignore_environment and k.startswith("PYTHON"))}}
    os.execve(sys.executable, [sys.executable, *flags, "-u", "-c", {BOOTSTRAP!r}], dict(env, PYTHONHASHSEED="0"))
"""
START_TIMEOUT = 120.0
INTERRUPT_GRACE = 2.0
FD_SIZE = 4
MAX_REPLY = 32 * 1024 * 1024


class Kernel:
    """One kernel process. It says "started", then "ready" after its preloading, then "done" to each request."""

    def __init__(self, guest: Guest, preload: list[str], ahead: Sequence[str] = ()) -> None:
        self.said: dict[str, dict[str, Any]] = {}
        self.variables: list[str] = []
        self.busy = False
        self.mourned = False
        #: How the one before it died, until a reply has said so.
        self.lost_earlier: dict[str, object] | None = None
        self._guest = guest
        self._stopped = False
        self._line = bytearray()
        self._breaches = dict(guest.limits.breaches)  # as of when it was last known to live
        self._start_errors = Capture()
        self._relay: Relay | None = None
        self._calls, calls = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        with guest.user:
            requests, replies, stdout, stderr = (os.pipe() for _ in range(4))
            self._requests = Writer(guest.loop, requests[1])
            self._replies = Reader(guest.loop, replies[0], self._hear)
            self._outputs = [Reader(guest.loop, pipe[0], self._start_errors.add) for pipe in (stdout, stderr)]
            fds = {
                0: os.open(os.devnull, os.O_RDONLY),
                1: stdout[1],
                2: stderr[1],
                3: requests[0],
                wire.CALLS_FD: calls.detach(),
                9: replies[1],
            }
            command = [*guest.python, "-u", "-c", RESTART_IF_UNSEEDED + BOOTSTRAP]
            try:
                self.child = guest.processes.spawn(command, {**guest.env, "PYTHONHASHSEED": "0"}, fds)
            except OSError:
                self._requests.close()
                raise
        guest.loop.selector.register(self._calls, selectors.EVENT_READ, self._take_call)
        self._requests.write(marshal.dumps(guest.bundle))
        python_variables = {name: value for name, value in guest.env.items() if name.startswith("PYTHON")}
        settings = {"workspace": guest.workspace, "python_variables": python_variables}
        self._tell({**settings, "preload": preload, "ahead": ahead})

    @property
    def is_dying(self) -> bool:
        """Killed by us, and not yet known to be gone. Whatever it has said, it will run no other cell."""
        return self._stopped and not (self.child.ended or self.mourned)

    async def wait_for(self, call: Call, word: str) -> dict[str, Any]:
        await call.wait(lambda: word in self.said or self.child.ended, START_TIMEOUT)
        if word not in self.said:
            self.stop()
            self.mourned = True
            self._outputs[1].drain()
            last_words = self._start_errors.value()[-2000:].decode(errors="replace")
            raise ChildProcessError(f"The Python kernel did not start. {last_words}".strip())
        return self.said[word]

    async def ask(self, call: Call, request: dict[str, Any], outputs: list[Capture]) -> dict[str, Any]:
        """Have the kernel do something, within the request's timeout."""
        self.said.pop("done", None)
        self._redirect([capture.add for capture in outputs])
        mark = self._guest.processes.new_mark()
        self._tell({**request, "mark": mark})
        limits = self._guest.limits
        if "stubs" in request:
            from .relay import Relay

            self._relay = Relay(self._guest.loop, call, mark)
        in_time = await (self._relay.run_until if self._relay else until)(
            lambda: self._is_idle() or call.cancelled or limits.ended_mark == mark, request["timeout"]
        )
        self._relay = None
        if not self._is_idle():
            await self._interrupt(mark)
        self._replies.drain()
        if self.is_dying:
            await until(lambda: self.child.ended, 1)
        self._redirect([discard, discard])
        reply = self.said.get("done", {})
        self.variables = reply.pop("variables", self.variables)
        breaches = await limits.report()
        if not reply or self.child.ended or self._stopped:
            reply = {"lost": self.obituary(killed=not in_time)}
            self.mourned = not call.cancelled
        else:
            self._breaches = dict(limits.breaches)
        return {**reply, **breaches, "timed_out": not in_time}

    def obituary(self, killed: bool = False) -> dict[str, object]:
        self._close()
        breached = [
            name for name, count in self._guest.limits.breaches.items() if count > self._breaches[name]
        ]
        by_a_limit = breached and self.child.exit_code == 128 + signal.SIGKILL
        cause = "ignored_interrupt" if killed else breached[0] if by_a_limit else "exited"
        return {"cause": cause, "exit_code": self.child.exit_code, "variables": self.variables}

    def stop(self) -> None:
        self._close()
        self._stopped = True
        if not self.child.ended:
            send(self.child.pid, signal.SIGKILL)

    async def _interrupt(self, mark: int) -> None:
        """Interrupt the cell and end what it started. A kernel that takes no notice is killed."""
        deadline = time.monotonic() + INTERRUPT_GRACE
        ends_all = not self._guest.keeps_background
        while not self._is_idle() and time.monotonic() < deadline:
            send(self.child.pid, signal.SIGINT)
            # os.system() takes no notice until its child has ended.
            if ends_all:
                await self._guest.processes.end_marked(mark, spare=self.child.pid)
            if not (await until(self._is_idle, 0.5) or ends_all):
                await end_foreground(self._guest, self.child.pid, spare_root=True)
        if not self._is_idle():
            self.stop()
        if ends_all:
            await self._guest.processes.end_marked(mark, spare=self.child.pid)

    def _close(self) -> None:
        self._requests.close()
        if self._calls.fileno() >= 0:
            self._guest.loop.selector.unregister(self._calls)
            self._calls.close()

    def _take_call(self) -> None:
        """A cell has passed us a socket, to call a tool. Between cells it is closed unanswered."""
        try:
            passed = self._calls.recvmsg(1, _socket.CMSG_LEN(FD_SIZE), _socket.MSG_DONTWAIT)[1]
        except OSError:
            return
        for fd in (int.from_bytes(data, sys.byteorder) for _, _, data in passed if len(data) == FD_SIZE):
            os.set_inheritable(fd, False)
            (self._relay.accept if self._relay else os.close)(fd)

    def _is_idle(self) -> bool:
        return "done" in self.said or self.child.ended

    def _redirect(self, sinks: list[Any]) -> None:
        for reader, sink in zip(self._outputs, sinks):
            reader.drain()
            reader.sink = sink

    def _tell(self, request: dict[str, Any]) -> None:
        self._requests.write(json.dumps(request).encode() + b"\n")

    def _hear(self, data: bytes) -> None:
        self._line += data
        try:
            if b"\n" in data:
                *lines, self._line = self._line.split(b"\n")
                self.said.update(json.loads(line) for line in lines)
        except (ValueError, TypeError, RecursionError):  # a cell wrote to a descriptor that was not its own
            self.stop()
        if len(self._line) > MAX_REPLY:
            self._line.clear()
            self.stop()
