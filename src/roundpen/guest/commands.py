"""Shell commands. Each has a shell process of its own, which cannot be wedged for the next one."""

from __future__ import annotations

import os
import signal

from . import wire
from .capture import Capture
from .enforcement import is_gvisor
from .foreground import end_foreground
from .link import Call
from .loop import Reader, Writer, discard, until
from .processes import Child, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Mapping

    from .state import Guest

# The command arrives on descriptor 3, so it is in no process's arguments and may be of any length. On 9
# leave a sign that it has begun, and at its end the directory and the exports: from a trap too, in case it
# exits. This stays on one line so that the line numbers in error messages are the command's own.
# The bash 3.2 of macOS sources only what a pipe already holds, so there the slower `read` takes the script.
WRAPPER = (
    "{ echo 500 >/proc/self/oom_score_adj; } 2>/dev/null; "
    "__save() { [ -p /dev/fd/9 ] && { printf '%s\\0' \"$PWD\"; export -p; printf '\\0'; } >&9; }; "
    "case ${BASH_VERSION-} in [23].*) ;; *) . /dev/fd/3; esac; "
    '[ "${__command+set}" ] || { IFS= read -rd "" __command <&3; eval "$__command"; }; '
    "exec 3<&-; printf '\\0' >&9; SECONDS=0; "
    "trap '{ __save || :; } 2>/dev/null' EXIT; "
    'eval "$__command" 9>&-; '
    '{ __status=$?; set +aeux; unset __command; __save; exec 9>&-; exit "$__status"; } 2>/dev/null'
)


class Shell:
    """What carries over from one command to the next. The exports are kept in the shell's own words."""

    def __init__(self, guest: Guest) -> None:
        self.cwd = guest.workspace
        self.exports = b""
        self.running: set[ShellProcess] = set()
        self.program = _find_program(("bash", "sh"), guest.env["PATH"] + ":/bin")

    def remember(self, state: bytes, cwd_before: str, exports_before: bytes) -> None:
        """Keep only what a command changed, since others may have run beside it."""
        if state.count(b"\0") >= 3:
            cwd, exports = state.split(b"\0")[1:3]
            if cwd and os.fsdecode(cwd) != cwd_before:
                self.cwd = os.fsdecode(cwd)
            if exports != exports_before:
                self.exports = exports


class ShellProcess:
    """One shell process, which waits for its script, and what it has written."""

    def __init__(
        self, guest: Guest, program: str, env: Mapping[str, str], stdin: bytes | None = None
    ) -> None:
        self.stdout, self.stderr, self.state = Capture(), Capture(), Capture()
        self.must_stop = False
        self._guest = guest
        self._readers: list[Reader] = []
        self._writers: dict[int, Writer] = {}
        fds = {
            0: os.open(os.devnull, os.O_RDONLY) if stdin is None else self._feed(0),
            1: self._collect(self.stdout),
            2: self._collect(self.stderr),
            3: self._feed(3),
            9: self._collect(self.state),
        }
        if stdin is not None:
            self._writers[0].write(stdin, last=True)
        try:
            self.child = guest.processes.spawn([program, "-c", WRAPPER, os.path.basename(program)], env, fds)
        except OSError as error:  # a full process table, most likely
            self.stderr.add(f"Cannot start a shell: {error.strerror}\n".encode())
            self.child = Child(pid=0, mark=0, exit_code=126)

    def start(self, script: bytes) -> None:
        # An earlier command may have stopped it as it waited. Sent later, this could undo the script's own stop.
        if not self.child.ended:
            send(self.child.pid, signal.SIGCONT)
        self._writers[3].write(script, last=True)

    async def finish(self, call: Call, timeout: float) -> bool:
        """Wait for the script, and end it if it takes too long or is cancelled. Returns whether it was in time."""
        in_time = await until(lambda: self.child.ended or call.cancelled or self.must_stop, timeout)
        if not self.child.ended:
            if self._guest.keeps_background:
                await end_foreground(self._guest, self.child.pid)
            else:
                await self._guest.processes.end_job(self.child)
            await until(lambda: self.child.ended, 1)
        for writer in self._writers.values():
            writer.close()
        for reader in self._readers:
            reader.drain()
            reader.sink = discard  # background jobs may go on writing
        return in_time

    def _feed(self, fd: int) -> int:
        read, write = os.pipe()
        self._writers[fd] = Writer(self._guest.loop, write)
        return read

    def _collect(self, capture: Capture) -> int:
        read, write = os.pipe()
        self._readers.append(Reader(self._guest.loop, read, capture.add))
        return write


#: The shell state of each client, by its number.
shells: dict[int, Shell] = {}
#: A shell that was started ahead of the next command, since starting is most of what a command costs.
_spare: ShellProcess | None = None


def drop_spare() -> None:
    global _spare
    if _spare:
        _spare.start(b"exit\n")
    _spare = None


async def run(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """Run a command. One with its own directory, variables or user leaves the shell's state as it was."""
    global _spare
    stdin = await call.receive_blob() if request["has_input"] else None
    if request["client"] not in shells:
        shells[request["client"]] = Shell(guest)
    shell = shells[request["client"]]
    user = guest.user_of(request)
    env, cwd, exports = guest.env, shell.cwd, shell.exports
    if request["user"]:  # another user does not get the agent's PATH
        env, cwd, exports = guest.env_for(user, plain=guest.plain_users), guest.workspace, b""
    with user:
        start = _starting_folder(guest, cwd, request["cwd"])
    script = _script(request["command"], start, env, exports, request["env"])

    is_usual = stdin is None and not request["user"]
    for waiting in (_spare if is_usual else None, None):
        with user:
            process = waiting or ShellProcess(guest, shell.program, env, stdin)
            if not is_gvisor():
                process.start(script)
            if is_usual and _spare in (None, process):
                _spare = ShellProcess(guest, shell.program, env)
        if is_gvisor():  # where the command could kill the guest while that acts as its user
            process.start(script)
        shell.running.add(process)
        in_time = await process.finish(call, request["timeout"])
        shell.running.remove(process)
        if not waiting or process.state.value() or not in_time or call.cancelled:
            break  # otherwise something killed the spare before it read its script

    if start != cwd and not request["cwd"]:
        process.stderr.add(os.fsencode(f"{cwd} is gone, so this command started in {start}\n"))
    if in_time and not (call.cancelled or request["cwd"] or request["env"] or request["user"]):
        shell.remember(process.state.value(), cwd, exports)
    await call.send(wire.blob(process.stdout.value()) + wire.blob(process.stderr.value()))
    return {
        "exit_code": 137 if process.child.exit_code is None else process.child.exit_code,
        "timed_out": not in_time,
        "omitted_bytes": process.stdout.omitted + process.stderr.omitted,
        **await guest.limits.report(),
    }


async def stop(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """End a client's commands as a timeout would. Unlike a cancel, this leaves them their output."""
    for process in shells[request["client"]].running if request["client"] in shells else ():
        process.must_stop = True


def _starting_folder(guest: Guest, cwd: str, asked: str | None) -> str:
    if asked:
        folder = os.path.join(guest.workspace, asked)
        os.stat(os.path.join(folder, "."))
        return folder
    if not os.access(os.path.join(cwd, "."), os.X_OK):
        os.makedirs(guest.workspace, exist_ok=True)
        return guest.workspace
    return cwd


def _script(command: str, cwd: str, env: Iterable[str], exports: bytes, extra: Mapping[str, str]) -> bytes:
    lines = [b"cd %b || exit 126" % _quote(cwd)]
    if exports:
        names = " ".join(name for name in env if name.isidentifier())
        lines += [
            b"unset OLDPWD " + os.fsencode(names),
            b"{ " + exports + b"} 2>/dev/null",
            b"PWD=" + _quote(cwd),
        ]
    lines += [b"export " + _quote(f"{name}={value}") for name, value in extra.items()]
    return b"\n".join([*lines, b"__command=" + _quote(command), b""])


def _quote(text: str) -> bytes:
    return b"'" + os.fsencode(text).replace(b"'", b"'\\''") + b"'"


def _find_program(names: Iterable[str], path: str) -> str:
    candidates = (os.path.join(folder, name) for name in names for folder in path.split(":") if folder)
    return next((candidate for candidate in candidates if os.access(candidate, os.X_OK)), "/bin/sh")
