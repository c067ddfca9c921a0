"""Keeping a tool's result short enough for a model to read."""

from dataclasses import replace

from roundpen.core.text import clip
from roundpen.core.tools import ToolResult
from roundpen.sandbox.sandbox import Sandbox

MAX_RESULT = 80_000


async def cut_to_size(result: ToolResult, sandbox: Sandbox | None) -> ToolResult:
    if len(result.text) <= MAX_RESULT:
        return result
    return replace(result, content=[clip(result.text, MAX_RESULT), *result.images])
