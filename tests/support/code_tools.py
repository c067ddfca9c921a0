from roundpen.core.tools import ToolContext
from roundpen.sandbox.code_tools import CODE_TOOLS


async def shown(sandbox, name, **arguments):
    """What a model reads after calling one of the sandbox's tools."""
    [tool] = [tool for tool in CODE_TOOLS if tool.name == name]
    context = ToolContext(sandbox=sandbox, agent_path="agent", budget=None)
    return (await tool.executor(tool.parameters(**arguments), context)).text
