"""Following a build through the engine's messages, from BuildKit or from the classic builder."""

import base64
import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from roundpen.core.text import printable

LINES_KEPT = 15
# Field numbers in BuildKit's control.proto: those of a StatusResponse, of a Vertex and of a VertexLog.
VERTEXES, LOGS = 1, 3
NAME, STARTED = 3, 5
TEXT = 4
NEEDS_IMAGE = re.compile(r"(?:load metadata|resolve image config) for (?:docker-image://)?(\S+)$")
STEP = re.compile(r"Step \d|\[[^]]*\d+/\d+\] ")

log = logging.getLogger("roundpen")


class BuildLog:
    """Logs a build's progress. `lines` are the last of its output, and `images` those that it asked for."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=LINES_KEPT)
        self.images: set[str] = set()
        self._steps: set[str] = set()

    def add(self, message: Mapping[str, Any]) -> None:
        is_trace = message.get("id") == "moby.buildkit.trace"
        texts = self._read_trace(message.get("aux") or "") if is_trace else [message.get("stream", "")]
        for text in texts:
            for line in filter(str.strip, re.sub(r"\x1b\[\d+m", "", text).splitlines()):
                self.lines.append(printable(line[:200]))
                log.log(logging.INFO if STEP.match(line) else logging.DEBUG, "%s", self.lines[-1])

    def _read_trace(self, trace: str) -> Iterator[str]:
        for kind, record in _fields(base64.b64decode(trace)):
            fields = dict(_fields(record))
            if kind == LOGS:
                yield fields.get(TEXT, b"").decode(errors="replace")
            elif kind == VERTEXES and STARTED in fields:
                name = fields.get(NAME, b"").decode(errors="replace")
                self.images.update(NEEDS_IMAGE.findall(name))
                if STEP.match(name) and name not in self._steps:
                    self._steps.add(name)
                    yield name


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the texts and inner messages of a protocol buffer. Its other fields here are all varints."""
    rest = iter(message)

    def varint() -> int:
        value = 0
        for place, byte in enumerate(rest):
            value |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        return value

    while tag := varint():
        number = varint()
        if tag & 7 == 2:
            yield tag >> 3, bytes(islice(rest, number))
