"""A gateway in front of a scripted server. Its sandbox shares this machine's loopback, so a test can be the agent."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest

from roundpen import Budget, LocalCodeExecToolProvider
from roundpen.gateway.gateway import Gateway
from roundpen.gateway.journal import Journal
from roundpen.gateway.upstream import Upstream
from tests.gateway.requests import KEY, PRICES


@pytest.fixture(scope="module")
async def sandbox():
    async with LocalCodeExecToolProvider(network="open").open() as opened:
        yield opened


@pytest.fixture
def serving(sandbox, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", KEY)

    @asynccontextmanager
    async def serve(server, name="real", *, budget=None, max_turns=None, **options):
        defaults = {"api_key_env": "UPSTREAM_KEY", "retry_delays": [0], "prices": PRICES}
        upstream = Upstream(name, base_url=server.url, **defaults | options)
        gateway = Gateway(upstream, Journal("agent", "real"), budget or Budget(), max_turns)
        with server:
            async with upstream.connected(), gateway.serving(sandbox) as env:
                url, key = env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"]
                direct = {"trust_env": False, "verify": False, "timeout": 60}
                async with httpx2.AsyncClient(base_url=url, headers={"x-api-key": key}, **direct) as http:
                    yield SimpleNamespace(gateway=gateway, env=env, http=http, server=server)

    return serve
