"""Runs in a pod's second container, through `exec`, and answers the host's requests: a line of JSON each.

All that a container's first process prints goes to the pod's log, and what `exec` starts beside that process can
be killed by the agent's code. So this program is out of the agent's reach, and passes its own input and output to
the first process of the sandbox, which then becomes the guest. It uses only the standard library of Python 3.8.
"""

from __future__ import annotations

import array
import json
import os
import select
import socket
import sys
import time
from contextlib import ExitStack, suppress

ADDRESS = "\0roundpen"  # in the network namespace that the containers share
#: The sandbox's first process. Its arguments are those of the guest.
RECEIVER = f"""
import array, os, socket, sys
server = socket.socket(socket.AF_UNIX)
server.bind({ADDRESS!r})
server.listen()
_, [(_, _, data)], _, _ = server.accept()[0].recvmsg(1, socket.CMSG_SPACE(12))
for target, fd in enumerate(array.array("i", data)):
    os.dup2(fd, target)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
#: A DNS query with no question. A server answers it with an error, and asks no other.
EMPTY_QUERY = b"rp" + bytes(10)


def describe() -> dict[str, object]:
    """This container has the image's own folder and, in a pod that allows root, the image's own user."""
    resolver = ""
    with suppress(OSError), open("/etc/resolv.conf") as file:
        resolver = file.read()
    return {
        "user": str(os.getuid()),
        "workdir": os.getcwd(),
        "interfaces": [name for _, name in socket.if_nameindex()],
        "service": [os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT")],
        "resolver": resolver,
    }


def probe(targets: list[tuple[str, int, str]], seconds: float) -> int | None:
    """Try each (address, port, protocol) at once, and return the index of the first that answers, if any."""
    with ExitStack() as stack:
        waiting = {}
        for index, (address, port, protocol) in enumerate(targets):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            kind = socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM
            each = stack.enter_context(socket.socket(family, kind))
            each.setblocking(False)
            with suppress(OSError):  # which is no answer
                with suppress(BlockingIOError):
                    each.connect((address, port))
                if protocol == "udp":
                    each.send(EMPTY_QUERY)
                waiting[each] = index
        deadline = time.monotonic() + seconds
        while waiting:
            streams = [each for each in waiting if each.type == socket.SOCK_STREAM]
            readable, writable, _ = select.select(waiting, streams, [], max(0, deadline - time.monotonic()))
            if not (readable or writable):
                break
            for each in {*readable, *writable}:
                index = waiting.pop(each)
                if not each.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return index
    return None


def hand_over() -> bool:
    """Pass the channel on, and stay until the guest has ended. Return False if the sandbox does not listen yet."""
    with socket.socket(socket.AF_UNIX) as receiver:
        if receiver.connect_ex(ADDRESS):
            return False
        errors, guests_end = os.pipe()
        print("true", flush=True)
        receiver.sendmsg(
            [b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0, 1, guests_end]))]
        )
    os.close(guests_end)
    while data := os.read(errors, 4096):
        os.write(2, data)
    sys.exit()


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), flush=True)
