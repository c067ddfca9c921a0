"""Calling tools as a model does."""

from roundpen import Agent
from roundpen.testing import ScriptedClient


async def results_of(tools, *calls, output_dir=None, **options):
    """The result of each call, made one a turn by an agent that then finishes."""
    agent = Agent(
        ScriptedClient([*calls, "Done."]), "agent", tools=tools, text_only_tool_responses=False, **options
    )
    async with agent.session(output_dir=output_dir) as session:
        result = await session.run("Go.")
    assert result.status == "finished", result.error
    return [message for message in session.messages if message.role == "tool"]
