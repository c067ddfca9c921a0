import io
import json
import shutil
from pathlib import Path

import pytest
from pydantic import BaseModel
from rich.console import Console

from roundpen import (
    Agent,
    ConsoleView,
    LocalCodeExecToolProvider,
    SetupError,
    Tool,
    ToolResult,
    load_run,
    tool,
)
from roundpen.events import ToolFinished
from roundpen.testing import ScriptedClient, call

TOTAL = call(
    "python", code="total = sum(map(int, open('a.txt'))); open('t.txt', 'w').write(str(total)); total"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("3\n4\n")


def record(script=(TOTAL, "It is 7."), tools=None, **options):
    agent = Agent(
        ScriptedClient(list(script)), "lead", tools=tools, finish_tool=options.pop("finish_tool", None)
    )
    return agent.run_sync(
        "Add.", input_files="a.txt" if agent.sandbox else None, **{"runs_dir": "runs"} | options
    )


def test_a_saved_run_gives_its_result_and_writes_its_report_and_exports():
    result = record()
    run = load_run(result.run_dir)
    assert (run.status, run.answer, run.files, run.usage) == (
        "finished",
        "It is 7.",
        result.files,
        result.usage,
    )
    assert "It is 7." in run.write_report().read_text()
    assert run.write_report("page.html") == Path("page.html")
    assert "total = sum" in run.export().read_text()
    assert json.loads(run.export("atif", "t.json").read_text())["agent"]["model_name"] == "scripted"
    with pytest.raises(SetupError, match="no export format 'pdf'"):
        run.export("pdf")


def test_a_saved_run_is_replayed_on_the_old_data_and_on_new():
    run = load_run(record().run_dir)
    assert run.replay_sync().is_identical
    Path("b.txt").write_text("10\n")
    again = run.replay_sync(input_files="b.txt", output_dir="new")
    assert (again.outputs, again.files[0].read_text()) == ({"t.txt": "different"}, "10")


def test_a_copied_run_gets_a_network_only_if_it_is_trusted():
    run = load_run(shutil.copytree(record(tools=[LocalCodeExecToolProvider(network="open")]).run_dir, "copy"))
    with pytest.raises(SetupError, match=r"sandbox\.network"):
        run.replay_sync()
    assert run.replay_sync(trust=True).is_identical
    assert run.replay_sync(sandbox=LocalCodeExecToolProvider()).is_identical


def test_the_end_of_a_call_names_the_call_live_and_on_record():
    echo = tool(lambda word: word, name="echo", description="Echo.", parallel=True)
    live = []
    result = record([[call("echo", word="a"), call("echo", word="b")], "Done."], [echo], on_event=live.append)
    for events in (live, load_run(result.run_dir).events()):
        ends = [event for event in events if isinstance(event, ToolFinished)]
        assert sorted((end.call.arguments["word"], end.result.content) for end in ends) == [
            ("a", "a"),
            ("b", "b"),
        ]


@pytest.mark.parametrize(
    ("redaction", "start"), [("none", "x x"), ("metadata_only", "[redacted: 20"), ("strict", "sha256:")]
)
def test_the_audit_log_has_a_short_redacted_summary_of_each_result(monkeypatch, redaction, start):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    leak = tool(lambda: "x\n" * 94 + "sk-0123456789abcdef", name="leak", description="Leak.")
    result = record([call("leak"), "Done."], [leak], redaction=redaction)
    summary = json.loads((result.run_dir / "audit.jsonl").read_text())["result_summary"]
    assert summary.startswith(start)
    assert len(summary) <= 200
    assert "sk-" not in summary


class Verdict(BaseModel):
    sound: bool


class Reason(BaseModel):
    why: str


@pytest.mark.parametrize(
    ("ending", "parameters"),
    [(call("submit", sound=True), Verdict(sound=True)), (call("give_up", why="Lame."), Reason(why="Lame."))],
)
def test_any_of_several_finish_tools_ends_a_run_and_gives_its_result_again(ending, parameters):
    finish_tools = [
        Tool[Verdict, int]("submit", "Submit.", Verdict, lambda verdict: ToolResult[int]("Noted.", 1)),
        Tool("give_up", "Give up.", Reason, lambda reason: "Noted."),
    ]
    result = record([TOTAL, "Just text.", ending], finish_tool=finish_tools)
    assert (result.status, result.finish_params) == ("finished", parameters)
    assert "call `submit` or `give_up`" in result.history[0][0].content
    assert record([], finish_tool=finish_tools, resume=result.run_dir).finish_params == parameters
    assert load_run(result.run_dir).replay_sync().not_run == []


def test_the_console_view_is_a_listener_by_itself(capsys):
    record(on_event=ConsoleView())
    assert "total = sum" in capsys.readouterr().err
    terminal = io.StringIO()
    record(on_event=ConsoleView(Console(file=terminal, force_terminal=True)))
    hide_cursor, show_cursor = (terminal.getvalue().rindex(f"\x1b[?25{code}") for code in "lh")
    assert hide_cursor < show_cursor
