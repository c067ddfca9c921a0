"""Stirrup's `Agent`, with its own prompts. It reads the task, and prints its answer."""

import asyncio
import os
import sys
from contextlib import redirect_stdout

from stirrup import Agent
from stirrup.clients.chat_completions_client import ChatCompletionsClient
from stirrup.tools.code_backends.local import LocalCodeExecToolProvider


async def solve(task, turns, max_tokens, context_window):
    model = ChatCompletionsClient(
        os.environ["ROUNDPEN_MODEL"],
        max_tokens,
        context_window_tokens=context_window,
        base_url=os.environ["OPENAI_BASE_URL"],
        api_key=os.environ["OPENAI_API_KEY"],
        timeout=3600,
    )
    # Its finish tool has no field for an answer.
    where = "Give your answer as the `reason` of `finish`."
    agent = Agent(model, "analyst", max_turns=turns, system_prompt=where, tools=[LocalCodeExecToolProvider()])
    files = sorted(os.listdir()) or None
    async with agent.session(input_files=files, output_dir=".", cache_on_interrupt=False) as session:
        finish, history, _ = await session.run(task)
    if finish:
        return finish.reason
    return next((each.content for each in reversed(history[-1]) if each.role == "assistant"), "")


with redirect_stdout(sys.stderr):
    answer = asyncio.run(solve(sys.stdin.read(), *map(int, sys.argv[1:])))
print(answer)
