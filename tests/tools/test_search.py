"""One server on loopback stands in for the three services, with the replies and errors of each."""

import json
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

import pytest

from roundpen import Agent, SetupError, ToolContext, web_search
from roundpen.testing import ScriptedClient, call
from tests.support.tools import results_of
from tests.support.web import serving

KEY = "search-key-0123456789"
PAGE = {"title": "Round\npens", "url": "https://example.com/pens"}
FOUND = {
    "brave": {"type": "search", "web": {"results": [PAGE | {"description": "For horses."}] * 3}},
    "tavily": {"results": [PAGE | {"content": "For horses.", "score": 0.9}] * 3},
    "searxng": {"results": [PAGE | {"content": "For horses."}] * 3, "unresponsive_engines": []},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = self.headers["X-Subscription-Token"] or self.headers["Authorization"]
        self.server.seen.append((url.path, key, json.loads(sent) if sent else dict(parse_qsl(url.query))))
        status, body, headers = self.server.replies.pop(0)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_POST = do_GET


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("BRAVE_API_KEY", KEY)
    monkeypatch.setenv("TAVILY_API_KEY", KEY)
    with serving(Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


async def search(server, backend, *replies):
    server.replies = list(replies)
    tool = web_search(backend=backend, base_url=f"{server.url}/")
    [result] = await results_of([tool], call("web_search", query="a & b", max_results=2, since="month"))
    return result


@pytest.mark.parametrize(
    ("backend", "sent"),
    [
        (
            "brave",
            (
                "/res/v1/web/search",
                KEY,
                {"q": "a & b", "count": "2", "freshness": "pm", "text_decorations": "false"},
            ),
        ),
        ("tavily", ("/search", f"Bearer {KEY}", {"query": "a & b", "max_results": 2, "time_range": "month"})),
        ("searxng", ("/search", None, {"q": "a & b", "format": "json", "time_range": "month"})),
    ],
)
async def test_each_service_is_asked_in_its_own_way_and_gives_the_same_results(server, backend, sent):
    result = await search(server, backend, (200, FOUND[backend], {}))
    assert server.seen == [sent]
    assert result.content.split("\n\n")[1:] == ["Round pens\nhttps://example.com/pens\nFor horses."] * 2


@pytest.mark.parametrize(
    ("backend", "status", "body", "headers", "said"),
    [
        ("brave", 422, {"error": {"code": "SUBSCRIPTION_TOKEN_INVALID", "detail": KEY}}, {}, "TOKEN_INVALID"),
        ("brave", 200, {"status": "ok"}, {}, "not in the format of Brave"),
        ("brave", 302, "", {"Location": "/elsewhere"}, "HTTP 302"),
        ("tavily", 401, {"detail": {"error": "Unauthorized: invalid API key."}}, {}, "invalid API key"),
        ("tavily", 432, {"detail": {"error": "Over your plan's limit."}}, {}, "credit is spent"),
        ("tavily", 429, {"error": "Too many requests."}, {"Retry-After": "60"}, "Too many requests"),
        ("searxng", 403, "<html>", {"Content-Type": "text/html"}, "Forbidden Its owner has to add json"),
        ("searxng", 200, {"results": [], "unresponsive_engines": [["bing", "timeout"]]}, {}, "bing: timeout"),
    ],
)
async def test_a_failure_is_an_error_with_its_cause_and_no_key(server, backend, status, body, headers, said):
    result = await search(server, backend, (status, body, headers))
    assert (result.is_error, len(server.seen)) == (True, 1)
    assert said in result.content
    assert KEY not in result.content


async def test_a_short_rate_limit_is_waited_out(server):
    limited = (429, {"error": {"code": "RATE_LIMITED"}}, {"X-RateLimit-Reset": "0, 1419704"})
    result = await search(server, "brave", limited, (200, {"type": "search"}, {}))
    assert (result.content, result.is_error) == ("No results.", False)


async def test_a_config_finds_the_service_by_its_variable_and_code_gets_data(server, monkeypatch):
    for name in "BRAVE_API_KEY", "TAVILY_API_KEY", "SEARXNG_URL":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SetupError, match="Set one of BRAVE_API_KEY, TAVILY_API_KEY, SEARXNG_URL"):
        web_search()
    with pytest.raises(SetupError, match="needs TAVILY_API_KEY"):
        web_search(backend="tavily")
    monkeypatch.setenv("SEARXNG_URL", server.url)
    server.replies = [(200, FOUND["searxng"], {})]
    [tool] = Agent.from_config({"sandbox": False, "tools": "web_search"}, client=ScriptedClient([])).tools
    context = ToolContext(sandbox=None, agent_path="agent", budget=None, from_code=True)
    result = await tool.execute(tool.validate({"query": "pens", "max_results": 1}), context)
    assert result.value == [
        {"title": "Round pens", "url": "https://example.com/pens", "snippet": "For horses."}
    ]
