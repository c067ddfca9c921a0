"""Running a function in a forked copy of the kernel, where it can neither change the kernel nor kill it."""

from __future__ import annotations

import gc
import json
import os
import select
import signal
from contextlib import suppress
from typing import Any, Callable

from .processes import FIRST_TO_KILL, read_proc, set_oom_score

#: A fork has no threads, so code that waits for one waits for ever. This many seconds of sleep count as that.
BLOCKED_AFTER = 1.0


class Blocked(Exception):
    """The function stopped making progress in the step that it had last announced."""

    def __init__(self, step: str) -> None:
        self.step = step


def run_in_fork(work: Callable[[Callable[[str | None], None]], dict[str, Any]]) -> dict[str, Any]:
    """Return the result of `work`, or raise `ChildProcessError` with the reason that there is none.

    `work` gets a function with which it names each step that may block, or None when no more can.
    """
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as answers, open(writing, "w") as to_parent:

        def send(**message: object) -> None:
            print(json.dumps(message), file=to_parent, flush=True)

        try:
            child = os.fork()
        except OSError as error:
            raise ChildProcessError(f"no process could be started for it: {error.strerror}") from None
        if not child:
            try:
                gc.disable()  # collecting a forgotten file would flush it, and the kernel will flush it too
                set_oom_score(FIRST_TO_KILL)
                send(result=work(lambda step: send(step=step)))
            except BaseException as error:
                send(failure=str(error)[:200] or type(error).__name__)
            finally:
                os._exit(0)
        to_parent.close()
        try:
            last = _last_message(answers.fileno(), child)
        finally:
            with suppress(ChildProcessError):  # the kernel may have been told to reap it
                if not os.waitpid(child, os.WNOHANG)[0]:
                    os.kill(child, signal.SIGKILL)
                    os.waitpid(child, 0)
    if "result" not in last:
        raise ChildProcessError(
            last.get("failure", "the process that wrote them ran out of memory or crashed")
        )
    return dict(last["result"])


def _last_message(pipe: int, child: int) -> dict[str, Any]:
    received, poll, asleep_at = bytearray(), select.poll(), None
    poll.register(pipe, select.POLLIN)

    def last() -> dict[str, Any]:
        lines = received.rsplit(b"\n", 2)[:-1]
        return dict(json.loads(lines[-1])) if lines else {}

    while True:
        if poll.poll(BLOCKED_AFTER / 2 * 1000):
            if not (data := os.read(pipe, 65536)):
                return last()
            received += data
            asleep_at = None
            continue
        fields = read_proc(child, "stat").rpartition(b")")[2].split()
        before, asleep_at = asleep_at, fields[11:13] if fields[:1] == [b"S"] else None  # its processor time
        if asleep_at and asleep_at == before and (step := last().get("step")):
            raise Blocked(step)
