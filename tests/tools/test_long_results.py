import re

from roundpen import Agent, LocalCodeExecToolProvider, ToolResult, tool
from roundpen.testing import ScriptedClient, call
from roundpen.tools.long_results import MAX_SHOWN, cut_to_size


@tool
def rows() -> str:
    """All the rows."""
    return "".join(f"{number}\n" for number in range(40_000))


async def test_code_can_read_all_of_a_tools_long_result_which_is_no_output(tmp_path):
    def add_them_up(request):
        seen = request.messages[-1].content
        assert len(seen) < MAX_SHOWN + 200
        return call("python", code=f"sum(map(int, open({re.search(r'they are in ([^)]+)', seen)[1]!r})))")

    client = ScriptedClient([call("rows"), add_them_up, lambda request: request.messages[-1].content])
    agent = Agent(client, "agent", tools=[LocalCodeExecToolProvider(), rows])
    async with agent.session(output_dir=tmp_path) as session:
        result = await session.run("Add them up.")
    assert result.answer == str(sum(range(40_000)))
    assert not list(tmp_path.iterdir())


async def test_without_a_sandbox_a_long_result_keeps_its_ends_and_its_metadata():
    result = await cut_to_size(ToolResult("a" * 100_000 + "z" * 100_000, 7, is_error=True), None)
    assert result.text == f"{'a' * 8000}\n[... 184,000 characters left out (truncated) ...]\n{'z' * 8000}"
    assert (result.metadata, result.is_error) == (7, True)
