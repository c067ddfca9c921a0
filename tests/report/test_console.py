import errno
import io

from rich.console import Console

from roundpen import Agent, tool
from roundpen.cli.execute import live_view
from roundpen.report.console import ConsoleView
from roundpen.testing import ScriptedClient, call

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e[bold red]x[/]\rgone"


def watch(agent, *, terminal):
    screen = io.StringIO()
    with ConsoleView(Console(file=screen, force_terminal=terminal, width=100, _environ={})) as view:
        agent.run_sync("Go.", on_event=view)
    return screen.getvalue()


@tool
def python(code: str):
    return code


def test_off_a_terminal_there_are_plain_lines():
    client = ScriptedClient([["Looking.", call("python", code="a = 1\nb = 2")], "Done."])
    lines = watch(Agent(client, "lead", tools=[python]), terminal=False).splitlines()
    assert lines[1:6] == ["lead · turn 1/30 · 0 tokens", "  Looking.", "  python", "    a = 1", "    b = 2"]
    assert lines[-1] == "lead finished · 0 tokens"


def test_text_from_models_and_sandboxes_cannot_drive_the_terminal():
    turn = [HOSTILE, call("python", code=HOSTILE), call(HOSTILE, x=HOSTILE)]
    screen = watch(
        Agent(ScriptedClient([turn, RuntimeError(HOSTILE)]), "lead", tools=[python]), terminal=True
    )
    assert [
        each for each in ("\x1b]0", "\x07", "\x1b[2J", "\x9b", "\u202e", "\rgone") if each in screen
    ] == []
    assert screen.count("[bold red]x[/]") >= 4


def test_a_terminal_shows_the_tree_of_agents():
    leaf = Agent(ScriptedClient(["ok"]), "leaf", tools=[])
    middle = Agent(ScriptedClient([call("leaf", task="Go."), "ok"]), "middle", tools=[leaf.to_tool()])
    lead = Agent(ScriptedClient([call("middle", task="Go."), "ok"]), "lead", tools=[middle.to_tool()])
    screen = watch(lead, terminal=True)
    assert "\n└─ ✓\x1b[1m middle-1" in screen
    assert "\n   └─ ✓\x1b[1m leaf-1" in screen


def test_a_screen_that_cannot_be_written_to_does_not_end_the_run():
    class Closed(io.StringIO):
        def write(self, text):
            raise OSError(errno.EIO, "Input/output error")

    agent = Agent(ScriptedClient([call("python", code="1"), "Done."]), "lead", tools=[python])
    with live_view(ConsoleView(Console(file=Closed(), _environ={}))) as view:
        assert agent.run_sync("Go.", on_event=view).answer == "Done."
