import os

import pytest


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """A developer's own keys and servers must not take part."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
