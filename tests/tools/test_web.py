"""Every name here is made up, and leads to this file's own server on loopback."""

import gzip
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import trustme

from roundpen import fetch_page
from roundpen.testing import call
from roundpen.tools import web
from tests.support.tools import results_of

STORY = "The café's horses are worked in a round pen every morning, well before the day grows hot. " * 4
ARTICLE = (
    "<html><head>{}<script>track()</script></head><body><nav><a href='/'>Menu</a></nav><article><h1>Horses</h1>"
    f"<p>{STORY}</p><p>There is <a href='/more'>more</a> to be read on this.</p></article></body></html>"
)
PAGES = {
    "/": ("text/html; charset=latin-1", ARTICLE.format("").encode("latin-1")),
    "/meta": ("text/html", ARTICLE.format("<meta charset=utf-8>").encode()),
    "/tiny": ("text/html; charset=nonsense", b"<b>Hi</b>"),
    "/empty": ("text/html", b""),
    "/json": ("application/json", b'{"a": "<b>"}'),
    "/long": ("text/plain", b"a" * 16_000 + b"the rest"),
    "/zip": ("application/zip", b"PK"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append((self.headers["Host"].partition(":")[0], self.path))
        if self.path.startswith("/to/") or self.path == "/circle":
            self.reply(302, b"", Location=unquote(self.path.removeprefix("/to/")))
        elif self.path == "/packed":
            self.reply(200, gzip.compress(b"a" * 10**7), Content_Type="text/plain", Content_Encoding="gzip")
        elif self.path in ("/endless", "/slow"):
            self.reply(200, b"", Content_Type="text/plain")
            with suppress(OSError):
                while not self.server.closing.wait(0.05):
                    self.wfile.write(b"a" * (1 if self.path == "/slow" else 5000))
        elif self.path in PAGES:
            self.reply(200, PAGES[self.path][1], Content_Type=PAGES[self.path][0])
        else:
            self.reply(404, b"")

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.visits, server.closing = [], threading.Event()
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.url = f"http{'s' * bool(tls)}://site.test:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def lookups(monkeypatch):
    """127.0.0.1 plays the internet. Its other spelling, which leads to the same server, stays private."""
    asked, public, private = [], "127.0.0.1", "::ffff:127.0.0.1"
    names = {"site.test": [public], "inner.test": [private], "mixed.test": [public, private]}

    async def resolve(host):
        asked.append(host)
        return names[host]

    monkeypatch.setattr(web, "_resolve", resolve)
    monkeypatch.setattr(web, "is_public", lambda address: address == public)
    return asked


async def fetch(url, start=0, **limits):
    [result] = await results_of([fetch_page(**limits)], call("fetch_page", url=url, start=start))
    return result


@pytest.mark.parametrize("path", ["/", "/meta", "/to//"])
async def test_a_page_becomes_its_readable_text(server, lookups, path):
    text = (await fetch(server.url + path)).content
    assert "The café's horses" in text
    assert f"[more]({server.url}/more)" in text
    assert not any(clutter in text for clutter in ("track()", "Menu", "<p>"))


@pytest.mark.parametrize(
    ("path", "ending"),
    [("/tiny", "Hi"), ("/empty", "(no text)"), ("/json", '{"a": "<b>"}'), ("/long", "start=16000 ...]")],
)
async def test_other_text_comes_as_it_is(server, lookups, path, ending):
    assert (await fetch(server.url + path)).content.endswith(ending)


async def test_a_long_page_is_read_in_parts(server, lookups):
    assert (await fetch(f"{server.url}/long", start=16_000)).content.endswith(":\nthe rest")


async def test_it_connects_to_the_address_that_it_checked_and_uses_no_proxy(server, lookups, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{server.server_port}")
    await fetch(f"{server.url}/json")
    assert (lookups, server.visits) == (["site.test"], [("site.test", "/json")])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused(server, host):
    result = await fetch(f"http://{host}:{server.server_port}/")
    assert "not a public address" in result.content
    assert server.visits == []


@pytest.mark.parametrize("host", ["inner.test", "mixed.test"])
async def test_a_redirect_to_a_private_address_is_refused(server, lookups, host):
    result = await fetch(f"{server.url}/to/http://{host}:{server.server_port}/json")
    assert f"{host} is not a public address" in result.content
    assert len(server.visits) == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone", "HTTP 404"),
        ("/zip", "application/zip, not text"),
        ("/circle", "redirects more than 5 times"),
        ("/to/ftp://site.test/", "Only http and https"),
        ("/to/http://me:pw@site.test/", "no password"),
        ("/slow", "within 1 s"),
    ],
)
async def test_a_failure_says_what_happened(server, lookups, path, message):
    result = await fetch(server.url + path, timeout=1 if path == "/slow" else 30)
    assert result.is_error
    assert message in result.content


@pytest.mark.parametrize("path", ["/endless", "/packed"])
async def test_reading_stops_at_the_size_limit(server, lookups, path):
    _, text, note = (await fetch(server.url + path, max_bytes=1000)).content.splitlines()
    assert (text, note) == ("a" * 1000, "[Only the first 1000 B of the page were read.]")


@pytest.mark.parametrize(("name", "ending"), [("site.test", '"<b>"}'), ("other.test", "mismatch")])
async def test_a_certificate_is_checked_against_the_name(lookups, monkeypatch, tmp_path, name, ending):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with serving(tls) as server:
        assert ending in (await fetch(f"{server.url}/json")).content
