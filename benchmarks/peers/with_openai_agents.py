"""The OpenAI Agents SDK's Docker sandbox. It has nothing that copies from one sandbox to another."""

import io
import tarfile
from contextlib import asynccontextmanager, closing

import docker
from agents import set_tracing_disabled
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

from benchmarks.peers.driver import serve
from benchmarks.peers.stopping import StoppingDriver


class OpenAIAgents(StoppingDriver):
    @asynccontextmanager
    async def open(self, image):
        with closing(docker.from_env()) as engine:
            client = DockerSandboxClient(engine)
            session = await client.create(options=DockerSandboxClientOptions(image, network_mode="none"))
            try:
                async with session:
                    yield session
            finally:
                await client.delete(session)

    async def run(self, box, command):
        return (await box.exec(command)).stdout.decode()

    async def send(self, box, folder, to):
        """As one archive for the workspace. Its `LocalDir` and `extract` run several commands for each file."""
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
            archive.add(folder, to)
        data.seek(0)
        await box.hydrate_workspace(data)


if __name__ == "__main__":
    set_tracing_disabled(True)
    serve(OpenAIAgents())
