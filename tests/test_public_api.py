import subprocess
import sys

import roundpen


def test_every_exported_name_exists():
    assert [name for name in roundpen.__all__ if getattr(roundpen, name) is None] == []


def test_naming_the_agent_a_client_and_the_backends_loads_no_sdk():
    names = "Agent, ChatCompletionsClient, LiteLLMClient, DockerCodeExecToolProvider, E2BCodeExecToolProvider"
    code = f"import sys; from roundpen import {names}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint(
        {"openai", "litellm", "docker", "e2b", "mcp", "opentelemetry", "genai_prices", "rich"}
    )
