"""Runs inside an E2B sandbox, between the guest and a command stream that cannot be relied on.

E2B hands a command's output over as text, and drops it while nobody is attached. Input may arrive twice, when
a request is repeated because its reply was lost. So both directions travel as lines, `#KIND OFFSET BASE64;`,
where OFFSET counts the bytes of the channel, and output is kept until the host acknowledges it.

A connection that stalls can block its command's output for good, whoever else attaches. So the host comes back with a
new command, `attach`, which hands its own output to the relay. The relay never waits for a write.

This file is sent as `python3 -c` and runs on Python 3.8 with the standard library alone.
"""

from __future__ import annotations

import array
import base64
import os
import re
import select
import socket
import subprocess
import sys
import time
from typing import Iterator  # noqa: UP035

DATA = b"D"  # either way: the bytes at OFFSET
ACK = b"A"  # from the host: it has used everything before OFFSET
RESEND = b"R"  # from the host: it lacks everything from OFFSET on
BEAT = b"B"  # from the relay: it is alive, and has sent everything before OFFSET
END = b"E"  # from the relay, in place of BEAT: the guest's output ends at OFFSET, and this is why

CHUNK = 1 << 16
WINDOW = 4 << 20  # output that may be unacknowledged
BEAT_INTERVAL = 1.0
LAST_WORDS = 2000
SOCKET = "/run/roundpen-relay"

_LINE = re.compile(rb"#([A-Z]) (\d{1,18}) ([A-Za-z0-9+/]*={0,2});")


def encode(kind: bytes, offset: int, data: bytes = b"") -> bytes:
    """The line, or for much data the lines, that say this."""
    return b"".join(
        b"#%b %d %b;\n" % (kind, offset + start, base64.b64encode(data[start : start + CHUNK]))
        for start in range(0, len(data) or 1, CHUNK)
    )


class Decoder:
    """Finds whole lines in text that comes in pieces, and passes over what is left of broken ones."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, text: bytes) -> Iterator[tuple[bytes, int, bytes]]:
        *lines, partial = (self._partial + text).split(b"\n")
        self._partial = partial[-2 * CHUNK :]
        for line in lines:
            match = _LINE.fullmatch(line)
            if match and len(match[3]) % 4 == 0:
                yield match[1], int(match[2]), base64.b64decode(match[3])


def unseen(received: int, offset: int, data: bytes) -> bytes:
    """The part of `data` that continues a stream of `received` bytes. There is none after a gap."""
    return data[received - offset :] if offset <= received else b""


class Relay:
    def __init__(self, command: list[str]) -> None:
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(SOCKET)
        os.chmod(SOCKET, 0o600)
        self.listener.listen()
        self.attachment: socket.socket | None = None
        self.host_out = os.dup(1)
        os.set_blocking(self.host_out, False)
        self.for_host = b""  # what is left of one line
        pipe = subprocess.PIPE
        self.guest = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        assert self.guest.stdin and self.guest.stdout and self.guest.stderr  # noqa: PT018
        self.guest_in = self.guest.stdin.fileno()
        self.guest_out = self.guest.stdout.fileno()
        self.guest_err = self.guest.stderr.fileno()
        os.set_blocking(self.guest_in, False)
        self.open = {self.guest_out, self.guest_err}
        self.decoder = Decoder()
        self.received = 0
        self.for_guest = bytearray()  # bounded by the credit windows of the channel
        self.acknowledged = 0
        self.unacknowledged = bytearray()
        self.sent = 0
        self.last_words = b""
        self.next_beat = 0.0

    def run(self) -> None:
        while True:
            self.for_host = self.for_host or self.next_line()
            held_back = {self.guest_out} if len(self.unacknowledged) + CHUNK > WINDOW else set()
            waiting = {self.guest_in: self.for_guest, self.host_out: self.for_host}
            readable, writable, _ = select.select(
                [0, self.listener.fileno(), *(self.open - held_back)],
                [descriptor for descriptor, data in waiting.items() if data],
                [],
                None if self.for_host else max(0.0, self.next_beat - time.monotonic()),
            )
            if self.guest_in in writable:
                self.feed_guest()
            if self.host_out in writable:
                self.feed_host()
            for descriptor in readable:
                if descriptor == self.listener.fileno():
                    self.accept()
                elif descriptor != 0:
                    self.hear_guest(descriptor, os.read(descriptor, CHUNK))
                elif data := os.read(0, CHUNK):
                    self.hear_host(data)
                else:
                    return

    def accept(self) -> None:
        """Write to the output of a new `attach` from now on, and let the one before it exit."""
        attachment, _ = self.listener.accept()
        offset, rights, _, _ = attachment.recvmsg(32, socket.CMSG_SPACE(4))
        if not rights:  # it was killed first
            attachment.close()
            return
        if self.attachment:
            self.attachment.close()
        os.close(self.host_out)
        self.attachment, self.host_out = attachment, array.array("i", rights[0][2])[0]
        os.set_blocking(self.host_out, False)
        self.for_host, self.sent, self.next_beat = b"", int(offset), 0.0

    def hear_host(self, text: bytes) -> None:
        for kind, offset, data in self.decoder.feed(text):
            if kind == DATA:
                fresh = unseen(self.received, offset, data)
                self.received += len(fresh)
                self.for_guest += fresh
            elif kind == ACK and offset > self.acknowledged:
                del self.unacknowledged[: offset - self.acknowledged]
                self.acknowledged = offset
            elif kind == RESEND:
                self.sent = offset

    def hear_guest(self, descriptor: int, data: bytes) -> None:
        if not data:
            self.open.remove(descriptor)
            self.next_beat = 0.0
        elif descriptor == self.guest_err:
            self.last_words = (self.last_words + data)[-LAST_WORDS:]
        else:
            self.unacknowledged += data

    def feed_guest(self) -> None:
        try:
            del self.for_guest[: os.write(self.guest_in, self.for_guest[:CHUNK])]
        except BrokenPipeError:
            self.for_guest.clear()

    def feed_host(self) -> None:
        try:
            self.for_host = self.for_host[os.write(self.host_out, self.for_host) :]
        except BrokenPipeError:  # the next attachment says where to go on
            self.for_host = b""

    def next_line(self) -> bytes:
        """Output that is still to be sent, or else a beat if one is due."""
        offset = max(self.sent, self.acknowledged)
        start = offset - self.acknowledged
        data = bytes(self.unacknowledged[start : start + CHUNK])
        self.sent = offset + len(data)
        if data:
            return encode(DATA, offset, data)
        if time.monotonic() < self.next_beat:
            return b""
        self.next_beat = time.monotonic() + BEAT_INTERVAL
        if self.guest_out in self.open:
            return encode(BEAT, offset)
        return encode(END, offset, self.last_words.strip() + b" (exit status %d)" % self.guest.wait())


def attach(offset: str) -> None:
    """Have the relay write to our output, from `offset` on. Return when it no longer does."""
    with socket.socket(socket.AF_UNIX) as relay:
        relay.connect(SOCKET)
        relay.sendmsg([offset.encode()], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [1]))])
        relay.recv(1)


if __name__ == "__main__":
    if sys.argv[1] == "attach":
        attach(sys.argv[2])
    else:
        Relay(sys.argv[2:]).run()
