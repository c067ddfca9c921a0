from roundpen.tools.base import ToolContext
from roundpen.tools.code import CODE_TOOLS
from roundpen.tools.long_results import cut_to_size


async def result_of(sandbox, name, **arguments):
    """What a model gets from one of the sandbox's tools."""
    [tool] = [tool for tool in CODE_TOOLS if tool.name == name]
    context = ToolContext(sandbox=sandbox, agent_path="agent", budget=None)
    return await cut_to_size(await tool.execute(tool.validate(arguments), context), sandbox)


async def shown(sandbox, name, **arguments):
    return (await result_of(sandbox, name, **arguments)).text
