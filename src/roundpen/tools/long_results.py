"""Keeping a tool's result short enough for a model to read. Every result is cut here and nowhere else."""

import hashlib
from dataclasses import replace

from roundpen.core.errors import SandboxLostError
from roundpen.core.text import clip, well_formed
from roundpen.sandbox.sandbox import Sandbox
from roundpen.tools.base import ToolResult

MAX_SHOWN = 16_000


class UncutResult(ToolResult):
    """A result that its tool has already bounded and that must be read whole, such as one page of a file."""


async def cut_to_size(result: ToolResult, sandbox: Sandbox | None) -> ToolResult:
    """Keep both ends of a long result, and save all of it in the sandbox, where code can read it."""
    text = result.text
    if len(text) <= MAX_SHOWN or isinstance(result, UncutResult):
        return result
    where = await _save(text, sandbox) if sandbox else ""
    return replace(result, content=[clip(text, MAX_SHOWN, note=f" (truncated{where})"), *result.images])


async def _save(text: str, sandbox: Sandbox) -> str:
    """Save the text outside the workspace, so that it is not an output, and say where it is."""
    data = well_formed(text).encode()
    path = f"{sandbox.scratch}/output-{hashlib.sha256(data).hexdigest()[:10]}.txt"
    try:
        await sandbox.write_file_bytes(path, data)
    except (OSError, SandboxLostError):  # the result is still worth showing
        return "; they could not be saved"
    return f"; they are in {path}"
