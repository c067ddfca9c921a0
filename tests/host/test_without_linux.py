"""Where there is no local sandbox, the default is Docker, and the user is told."""

import sys

import pytest

from roundpen import (
    Agent,
    ApptainerCodeExecToolProvider,
    DockerCodeExecToolProvider,
    LocalCodeExecToolProvider,
    SandboxStartError,
    load_sandbox,
)
from roundpen.backends.default import say_why_docker
from roundpen.backends.docker import engine
from roundpen.testing import ScriptedClient


@pytest.fixture(autouse=True)
def _not_linux(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr(sys, "platform", "darwin")
    say_why_docker.cache_clear()


@pytest.mark.parametrize("choose", [lambda: load_sandbox({}), lambda: Agent(ScriptedClient([]), "a").sandbox])
def test_the_default_is_docker_and_says_why_once(choose, monkeypatch, caplog):
    monkeypatch.setattr(engine, "docker_problem", lambda: None)
    assert choose() == choose() == DockerCodeExecToolProvider()
    assert caplog.messages == ["The local sandbox needs Linux, so code will run in Docker."]


@pytest.mark.parametrize("provider", [LocalCodeExecToolProvider(), ApptainerCodeExecToolProvider(".")])
async def test_a_backend_for_linux_says_what_it_needs(provider):
    with pytest.raises(SandboxStartError, match=r"needs Linux.*Docker"):
        async with provider.open():
            pass
