"""ipykernel at its best: on the host, with no sandbox between it and its client."""

import subprocess
from contextlib import asynccontextmanager

from jupyter_client.manager import start_new_async_kernel

from benchmarks.peers.driver import Driver, serve


class IPyKernel(Driver):
    @asynccontextmanager
    async def open(self, image):
        manager, client = await start_new_async_kernel(stderr=subprocess.DEVNULL)  # which listens on loopback
        try:
            yield client
        finally:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)

    async def empty_cell(self):
        assert (await self.boxes[0].execute_interactive("pass"))["content"]["status"] == "ok"


if __name__ == "__main__":
    serve(IPyKernel())
