"""The host's side of `connector.py`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from roundpen.backends.kubernetes.api import ExecStream
from roundpen.backends.kubernetes.pod import Pod
from roundpen.core.errors import SandboxStartError
from roundpen.sandbox.channel import STREAM_ERRORS

#: It reads the connector's source from its input, since a command travels in a URL.
COMMAND = ["python3", "-I", "-S", "-Xutf8", "-c", "import json; exec(json.loads(input()))"]
MAX_REPLY = 2**16


@dataclass(frozen=True)
class Connector:
    pod: Pod
    stream: ExecStream

    @classmethod
    async def start(cls, pod: Pod, stream: ExecStream) -> Self:
        connector = cls(pod, stream)
        await connector._send(Path(__file__).with_name("connector.py").read_text(encoding="utf-8"))
        return connector

    async def call(self, function: str, *arguments: object) -> Any:
        await self._send([function, *arguments])
        try:
            # Nothing follows a reply before the next request, so a buffer of its own loses nothing.
            return json.loads(await BufferedByteReceiveStream(self.stream).receive_until(b"\n", MAX_REPLY))
        except (anyio.IncompleteRead, anyio.DelimiterNotFound, ValueError):
            raise await self._failure() from None

    async def hand_over(self) -> None:
        """From here on the stream leads to the guest. An image's entrypoint may take a while to start it."""
        while not await self.call("hand_over"):
            self.pod.check()
            await anyio.sleep(0.02)

    async def explain_loss(self) -> str:
        reason = await self.pod.explain_loss() or "The connection to the pod was dropped."
        return f"{reason} {self.stream.last_words}".strip()

    async def _send(self, value: object) -> None:
        try:
            await self.stream.send(json.dumps(value).encode() + b"\n")
        except STREAM_ERRORS:
            raise await self._failure() from None

    async def _failure(self) -> SandboxStartError:
        return SandboxStartError(f"The sandbox did not start. {await self.explain_loss()}".strip())
