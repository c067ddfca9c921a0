"""Agents from config files: `load_config` reads one into an `AgentConfig`, and `build_agent` makes the agent."""

from roundpen.agent.config.build import agent_from_config, build_agent, build_client, build_sandbox
from roundpen.agent.config.load import ConfigSource, load_config
from roundpen.agent.config.schema import AgentConfig

__all__ = [
    "AgentConfig",
    "ConfigSource",
    "agent_from_config",
    "build_agent",
    "build_client",
    "build_sandbox",
    "load_config",
]
