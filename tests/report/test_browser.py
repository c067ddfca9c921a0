"""The page in Chromium, which can resolve no name and so reaches only the test's own server."""

import html
import json
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from roundpen.testing import call
from tests.report.recorded import Page, agent, edit_manifest, python, record

FLAGS = (
    "--headless --no-sandbox --disable-gpu --no-first-run --no-proxy-server --disable-background-networking "
    "--disable-component-update --disable-sync --disable-breakpad --dump-dom"
)
# The page runs no script, so another one holds it in frames and looks at it.
INSPECTOR = """<!doctype html><link rel="icon" href="data:,">
<iframe id="light" src="page.html" style="width: 1100px; color-scheme: light"></iframe>
<iframe id="dark" src="page.html" style="width: 360px; color-scheme: dark"></iframe>
<iframe id="brief" src="brief.html" style="width: 360px; color-scheme: dark"></iframe>
<iframe id="tampered" src="tampered.html"></iframe>
<iframe id="unguarded" src="unguarded.html"></iframe>
<script>
onload = () => {
  const seen = {};
  for (const {id, contentDocument: page, contentWindow: view} of document.querySelectorAll("iframe")) {
    page.querySelectorAll("details").forEach(each => each.open = true);
    const all = [...page.body.querySelectorAll("*")];
    seen[id] = {
      ran: view.ran === true,
      text: page.body.innerText,
      tags: all.map(each => each.localName),
      attributes: all.flatMap(each => each.getAttributeNames()),
      links: [...page.links].map(each => each.getAttribute("href")),
      pictures: [...page.images].map(each => each.naturalWidth),
      background: view.getComputedStyle(page.body).backgroundColor,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    };
  }
  document.body.textContent = JSON.stringify(seen);
};
</script>"""


class Site(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.requests.add(self.path)

    def log_message(self, *_):
        pass


def hostile(url):
    return (
        f"</pre></title>\"'><script>ran=true</script><img src={url}/img onerror='ran=true'>"
        f"<link rel=stylesheet href={url}/css> ![x]({url}/markdown) [y](javascript:ran=true) [z]({url}/link) "
        f"{{{{ 7 * 7 }}}} \x1b[2J\u202e &#x202e; {'long' * 100}"
    )


def record_hostile_run(folder, url):
    text = hostile(url)
    drawing = (
        '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">'
        f'<script>parent.ran=true</script><image href="{url}/svg"/></svg>'
    )
    files = {"a.md": text, "a.csv": f"{text},b\n1,{text}", "a.html": text, "a.svg": drawing, "<i>.txt": text}
    script = [
        [text, python(f"print({text!r})"), call(text, **{text: text}), call("child", task=text)],
        [call("write_file", path=path, content=content) for path, content in files.items()],
        call("finish", answer=f"```{text}\n{text}\n```\n{text}"),
    ]
    bundle = record(folder, agent(script, tools=[agent([text], "child").to_tool()]), text)
    edit_manifest(bundle, **dict.fromkeys(["run_id", "status", "model", "error", "trace_id"], text))
    return bundle


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("ROUNDPEN_REQUIRE_BROWSER") == "1" else pytest.skip)("needs Chromium")
    folder = tmp_path_factory.mktemp("site")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=folder)) as server:
        server.requests, url = set(), f"http://127.0.0.1:{server.server_port}"
        bundle = record_hostile_run(folder, url)
        Page(bundle, folder, "--brief").path.rename(folder / "brief.html")
        page = Page(bundle, folder).html
        (folder / "tampered.html").write_text(page.replace("<main>", f"<main>{hostile(url)}"))
        (folder / "unguarded.html").write_text(hostile(f"{url}/unguarded"))
        (folder / "index.html").write_text(INSPECTOR)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            command = [chromium, *FLAGS.split(), only_loopback, f"--user-data-dir={folder}/profile", url]
            dom = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True).stdout
        finally:
            server.shutdown()
    frames = json.loads(html.unescape(dom.partition("<body>")[2].rpartition("</body>")[0]))
    return frames | {"requests": server.requests}


def test_hostile_text_stays_text(seen):
    page = seen["light"]
    assert page["text"].count("<script>ran=true</script>") > 10
    assert "{{ 7 * 7 }}" in page["text"]
    assert not {"\x1b", "\u202e"} & set(page["text"])
    assert not {"script", "link", "i"} & set(page["tags"])
    assert not {"onerror", "style"} & set(page["attributes"])
    assert all(link.startswith("#") for link in (*page["links"], *seen["brief"]["links"]))
    assert page["pictures"] == [9]


def test_hostile_text_stays_text_in_a_brief(seen):
    page = seen["brief"]
    assert "<script>ran=true</script>" in page["text"]
    assert not {"script", "link", "i", "onerror", "style"} & {*page["tags"], *page["attributes"]}
    assert (page["ran"], page["pictures"]) == (False, [9])


def test_no_script_runs_even_if_one_gets_into_the_page(seen):
    assert [seen[frame]["ran"] for frame in ("light", "tampered", "unguarded")] == [False, False, True]


def test_nothing_is_fetched_even_if_markup_gets_into_the_page(seen):
    pages = {"/", "/page.html", "/brief.html", "/tampered.html", "/unguarded.html"}
    assert seen["requests"] - pages == {"/unguarded/img", "/unguarded/css"}


def test_the_page_is_light_or_dark_as_the_reader_prefers(seen):
    assert seen["light"]["background"] == "rgb(247, 246, 243)"
    assert seen["dark"]["background"] == "rgb(17, 19, 23)"


def test_the_page_fits_a_phone(seen):
    assert (seen["dark"]["overflow"], seen["brief"]["overflow"]) == (0, 0)
