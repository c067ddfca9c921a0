"""Claims in the report, in Jupyter's view and in the terminal."""

import io
import json
import re

import pytest
from rich.console import Console

from roundpen import Agent, ConsoleView, load_run, tool
from roundpen.cli.chat.view import TerminalView
from roundpen.cli.execute import print_result
from roundpen.testing import ScriptedClient, call
from tests.report.recorded import agent, python, record

ANSWER = 'It is **41.5**, 8,675.3, 66.7, 7.25 or 12, not 97.3. ![a "97.3"](a.png) \U000f0000'


@tool
def dump() -> str:
    """Give a long log."""
    return "nothing\n" * 2000 + "deep 8675.309\n" + "nothing\n" * 2000


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    child = Agent(ScriptedClient([call("dump"), "Done."]), "reader", tools=[dump])
    helper = agent([python("print('share', 200 / 3)"), "Done."], "helper")
    script = [
        python("print('first\\n<b>mean</b>', 83 / 2, '\\ncount', 3 * 4)\nopen('a.png', 'wb').write(b'x')"),
        [call("reader", task="Read."), call("helper", task="Divide.")],
        call("write_file", path="notes.md", content="It grew by 55.5%."),
        ANSWER,
    ]
    lead = agent(script, tools=[child.to_tool(), helper.to_tool()])
    bundle = record(tmp_path_factory.mktemp("marks"), lead, "The rate is 7.25.")
    return load_run(bundle).write_report().read_text()


def test_each_sourced_figure_links_to_the_line_that_shows_it(page):
    links = re.findall(r'<a class="(sourced[^"]*)" href="#([^"]+)"[^>]*>(.*?)</a>', page)
    lines = {text: (kind, *re.findall(rf'id="{id}">(.*?)</', page)) for kind, id, text in links}
    assert lines == {
        "41.5": ("sourced", "&lt;b&gt;mean&lt;/b&gt; 41.5 "),
        "8,675.3": ("sourced", "deep 8675.309"),
        "66.7": ("sourced", "share 66.66666666666667"),
        "7.25": ("sourced", "The rate is 7.25."),
        "12": ("sourced weak", "count 12"),
    }
    assert '<details class="sub-agent" open>' in page
    assert "<script" not in page


def test_figures_with_no_source_are_marked_in_the_answer_and_in_typed_files(page):
    mark = '<mark class="unverified" title="No source in this run">{}</mark>'.format
    assert f"not {mark('97.3')}." in page
    assert f"It grew by {mark('55.5%')}." in page
    assert 'alt="a &#34;97.3&#34;"' in page


@pytest.fixture
def guesser():
    measure = tool(lambda: "mean 41.52 of 12", name="measure", description="Give the mean.")
    return Agent(ScriptedClient([call("measure"), "41.5 of 12, or 97.3"]), "analyst", tools=[measure])


def test_the_terminal_names_the_figures_and_standard_output_stays_plain(guesser, capsys):
    result = guesser.run_sync("Go.", on_event=ConsoleView(Console(file=(shown := io.StringIO()))))
    assert re.findall(r"(No source for|Found in the run:|chance:) ([\d.]*\d)", shown.getvalue()) == [
        ("No source for", "97.3"),
        ("Found in the run:", "41.5"),
        ("chance:", "12"),
    ]
    print_result(result, as_json=False)
    print_result(result, as_json=True)
    plain, summary = capsys.readouterr().out.splitlines()
    assert (plain, json.loads(summary)["unverified"]) == ("41.5 of 12, or 97.3", ["97.3"])


def test_a_chat_names_the_figures_once_after_the_answer(guesser):
    view = TerminalView(Console(file=(shown := io.StringIO())))
    view.show_result(guesser.run_sync("Go.", on_event=view))
    assert re.findall("or 97.3\\s*\n|No source for 97.3", shown.getvalue())[1:] == ["No source for 97.3"]


def test_jupyter_shows_the_figures_and_their_lines(guesser):
    html = guesser.run_sync("Go.")._repr_html_()
    assert "<mark>97.3</mark>" in html
    assert "<b>12</b>, a weak match: turn 1, measure: <code>mean 41.52 of 12</code>" in html
