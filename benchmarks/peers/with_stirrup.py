"""Stirrup. Its workspace is a folder of the host's, mounted, so its copies never pass through Docker."""

import json
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from stirrup import Agent
from stirrup.core.models import AssistantMessage, ToolCall
from stirrup.tools.code_backends.docker import DockerCodeExecToolProvider

from benchmarks.peers.driver import python_command, serve
from benchmarks.peers.stopping import StoppingDriver


class Script:
    model_slug, context_window_tokens = "scripted", 128_000

    def __init__(self, calls):
        self.calls = iter(calls)

    async def generate(self, messages, tools):
        self.last_heard = str(messages[-2:])  # a warning about turns may follow the result
        name, arguments = next(self.calls)
        return AssistantMessage(blocks=[ToolCall(name=name, arguments=json.dumps(arguments))])


class Stirrup(StoppingDriver):
    @asynccontextmanager
    async def open(self, image):
        async with (provider := DockerCodeExecToolProvider.from_image(image)):
            yield provider

    async def run(self, box, command):
        return (await box.run_command(command)).stdout

    async def send(self, box, folder, to):
        await box.upload_files(folder, dest_dir=to)

    async def pass_on(self, parent, folder, child, to):
        await child.upload_files(folder, dest_dir=to, source_env=parent)

    async def analysis(self, image, sales, last_line, steps):
        calls = [("code_exec", {"cmd": python_command(step)}) for step in steps]
        model = Script([*calls, ("finish", {"reason": "Done.", "paths": ["months.csv"]})])
        agent = Agent(model, "analyst", tools=[DockerCodeExecToolProvider.from_image(image)])
        with tempfile.TemporaryDirectory() as out:
            async with agent.session(input_files=sales, output_dir=out, cache_on_interrupt=False) as session:
                await session.run("Analyse sales.csv.")
            assert Path(out, "months.csv").exists()
        assert last_line in model.last_heard


if __name__ == "__main__":
    serve(Stirrup())
