import pytest

from roundpen.runs.trust import config_concerns

HARMLESS = {
    "name": "agent",
    "model": {"name": "openai/gpt-5", "temperature": 0},
    "sandbox": {"profile": "docker", "image": "python:3.12", "memory_mb": 512, "network": "none"},
    "tools": [],
    "budget": {"cost": 1},
}


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"mcpServers": {"files": {"command": "x"}}}, "mcpServers"),
        ({"tools": ["mine.py:tool"]}, "tools"),
        ({"skills": ["/home"]}, "skills"),
        ({"added_later": True}, "added_later"),
        ({"model": {"base_url": "https://example.org"}}, "model.base_url"),
        ({"model": {"api_key_env": "OPENAI_API_KEY"}}, "model.api_key_env"),
        ({"model": {"name": "${SECRET}"}}, "model.name"),
        ({"model": {"provider": "gguf", "name": "/a/file"}}, "model.name"),
        ({"sandbox": {"mounts": ["/home"]}}, "sandbox.mounts"),
        ({"sandbox": {"isolation": "none"}}, "sandbox.isolation"),
        ({"sandbox": {"local": {"isolation": "none"}}}, "sandbox.local"),
        ({"sandbox": {"network": ["example.org"]}}, "sandbox.network"),
        ({"sandbox": {"env": ["SECRET"]}}, "sandbox.env"),
        ({"sandbox": {"image": "example.org/${SECRET}"}}, "sandbox.image"),
        ({"sandbox": {"memory_mb": "unlimited"}}, "sandbox.memory_mb"),
        ({"sandbox": {"profile": "online"}}, "sandbox.profile"),
        ({"sub_agents": [{"name": "child", "sandbox": {"python": "/a/program"}}]}, "child.sandbox.python"),
    ],
)
def test_whatever_reaches_beyond_an_isolated_sandbox_is_a_concern(settings, key):
    assert [name for name, _ in config_concerns(HARMLESS | settings)] == [key]
