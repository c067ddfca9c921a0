"""What a manifest says of how a run was set up."""

import hashlib
import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any

from roundpen.agent.delegation import SubAgent
from roundpen.core.tools import Tool
from roundpen.runs.settings import settings_of
from roundpen.sandbox.provider import CodeExecToolProvider

if TYPE_CHECKING:
    from roundpen.agent.agent import Agent

PACKAGES = (
    "roundpen",
    "anyio",
    "pydantic",
    "cloudpickle",
    "openai",
    "litellm",
    "aisuite",
    "docker",
    "e2b",
    "mcp",
)
SETTINGS = (
    "name",
    "system_prompt",
    "max_turns",
    "budget",
    "context_summarization_cutoff",
    "text_only_tool_responses",
)


def config_hash(agent: "Agent") -> str:
    """The same for two trees of agents with the same model settings, prompts, limits, tools and sandboxes."""
    config = {name: getattr(agent, name) for name in SETTINGS}
    describe = getattr(agent.client, "describe", None)
    config["model"] = [agent.client.model_slug, describe() if callable(describe) else None]
    config["tools"] = [_describe(each) for each in (*(agent.tools or ()), agent.finish_tool)]
    return hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode()).hexdigest()


def _describe(tool: object) -> Any:
    if isinstance(tool, Tool):
        return [tool.spec.model_dump(), config_hash(tool.agent) if isinstance(tool, SubAgent) else None]
    return [type(tool).__name__, settings_of(tool) if isinstance(tool, CodeExecToolProvider) else None]


def versions() -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)
