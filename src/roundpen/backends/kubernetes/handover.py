"""The host's side of `connector.py`."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from roundpen.backends.kubernetes.api import ApiError, ExecStream
from roundpen.backends.kubernetes.manifests import CONNECTOR
from roundpen.backends.kubernetes.pod import Pod
from roundpen.backends.kubernetes.status import is_running, node_address
from roundpen.core.errors import SandboxStartError
from roundpen.sandbox.channel import STREAM_ERRORS

#: It reads the connector's source from its input, since a command travels in a URL.
COMMAND = ["python3", "-I", "-S", "-Xutf8", "-c", "import json; exec(json.loads(input()))"]
MAX_REPLY = 2**16
EARLY_TRIES, EARLY_PAUSE = 12, 0.2


@dataclass(frozen=True)
class Connector:
    pod: Pod
    stream: ExecStream

    async def call(self, function: str, *arguments: object) -> Any:
        await self.send([function, *arguments])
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

    async def send(self, value: object) -> None:
        try:
            await self.stream.send(json.dumps(value).encode() + b"\n")
        except STREAM_ERRORS:
            raise await self._failure() from None

    async def _failure(self) -> SandboxStartError:
        return SandboxStartError(f"The sandbox did not start. {await self.explain_loss()}".strip())


@asynccontextmanager
async def open_connector(pod: Pod) -> AsyncIterator[Connector]:
    """The kubelet reports a container's start up to a second late, so a few tries are made before it has."""
    async with AsyncExitStack() as stack:
        await pod.wait_until(node_address)
        stream = None
        for _ in range(EARLY_TRIES):
            if stream or is_running(pod.latest):
                break
            await anyio.sleep(EARLY_PAUSE)
            pod.check()
            with suppress(ApiError):
                stream = await stack.enter_async_context(pod.api.execute(pod.name, CONNECTOR, COMMAND))
        if not stream:
            await pod.wait_until(is_running)
            stream = await stack.enter_async_context(pod.api.execute(pod.name, CONNECTOR, COMMAND))
        connector = Connector(pod, stream)
        await connector.send(Path(__file__).with_name("connector.py").read_text(encoding="utf-8"))
        yield connector
