import os
from pathlib import Path

import pytest

from roundpen.clients.litellm import _import_litellm

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    """A developer's own keys and servers must not take part."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "OLLAMA_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)


def pytest_collection_finish(session):
    """Import LiteLLM before any test's timeout starts. On a busy machine the import takes minutes."""
    if not session.config.option.collectonly and any(item.path.parent == HERE for item in session.items):
        _import_litellm()
