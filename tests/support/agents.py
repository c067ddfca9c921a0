"""Running an agent against a scripted server, through the real `openai` package."""

from dataclasses import dataclass

import anyio

from roundpen import Agent, RunResult
from tests.support.model_server import ModelServer


@dataclass
class Played:
    result: RunResult
    requests: list
    events: list

    @property
    def system_prompt(self):
        return self.requests[0]["messages"][0]["content"]

    @property
    def results(self):
        """What each call was answered with."""
        return [each.content for stretch in self.result.history for each in stretch if each.role == "tool"]

    def last_words(self, request):
        return self.requests[request]["messages"][-1]["content"]


async def play(script, *, out=None, inputs=None, task="Do it.", default=None, client=None, **settings):
    """With no `out` folder, the agent has no sandbox unless `tools` holds one."""
    events = []
    settings.setdefault("tools", None if out else [])
    with ModelServer(script, default=default) as server:
        agent = Agent(server.client(**(client or {})), "lead", **settings)
        async with agent.session(input_files=inputs, output_dir=out, on_event=events.append) as session:
            result = await session.run(task)
        assert server.rejected == []
    return Played(result, server.requests, events)


def tree_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def file_appears(sandbox, path):
    with anyio.fail_after(30):
        while (await sandbox.run_command(f"test -e {path}", cwd=".")).exit_code:
            await anyio.sleep(0.02)
