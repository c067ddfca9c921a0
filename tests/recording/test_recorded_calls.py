"""The record of calls from code: nothing that has finished is done again."""

import json
import re
import shutil
import time
from itertools import count

import pytest

from roundpen import Agent, Tool, ToolContext, load_run, tool
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import read_transcript
from roundpen.session.cell_calls import CellCalls
from roundpen.testing import ScriptedClient, call
from roundpen.tools.base import ResultWithFiles
from tests.report.test_notebook import export
from tests.support.agents import tree_of
from tests.support.runs import agent_of, cut_journal, events_of, lines_of, python, results_of

TASK = "Book them."
CELL = """
from concurrent.futures import ThreadPoolExecutor
names = open('names.txt').read().split()
tickets = [book(name) for name in names]
pages = list(ThreadPoolExecutor().map(tools.page, [1, 2, 3]))
notes = tools.map(tools.clerk, [{'task': 'Note it.', 'variables': {'ticket': each}} for each in tickets[:2]])
tools.sweeper('Sweep.')
"""
REPORT = """
with open('report.txt', 'w') as file:
    print(tickets, [len(each) for each in pages], [each.output for each in notes], file=file)
    print([open(each.files[0]).read() for each in notes], open('floor.txt').read(), open('saved.txt').read(), file=file)
"""
EXPECTED = b"['ann 1', 'ann 2', 'bob 3'] [5000, 10000, 15000] [5, 5]\n['ann 1', 'ann 2'] swept kept\n"


class Office:
    """An agent whose tools count, so that a call which is repeated shows."""

    def __init__(self, first_ticket=1):
        self.done, numbers = [], count(first_ticket)

        @tool
        def book(name: str) -> str:
            self.done.append(name)
            return f"{name} {next(numbers)}"

        @tool(parallel=True)
        def page(number: int) -> bytes:
            self.done.append(number)
            return b"x" * 5000 * number

        def save():
            self.done.append("save")
            return ResultWithFiles("Saved.", files={"saved.txt": b"kept"})

        self.clerk = agent_of(
            python("open('note.txt', 'w').write(ticket); size = len(ticket); del ticket"),
            python("assert 'ticket' not in dir()"),
            call("finish", variable="size"),
            name="clerk",
            output_type=int,
        )
        sweeper = agent_of(python("open('floor.txt', 'a').write('swept')"), "Swept.", name="sweeper")
        tools = [
            book,
            page,
            Tool("save", "", None, save),
            self.clerk.to_tool(),
            sweeper.to_tool(sandbox="shared"),
        ]
        script = [[call("save"), python("book = tools.book")], python(CELL), python(REPORT), "Done."]
        self.lead = agent_of(*script, tools=tools, call_from_code=True)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Also gives copies of the bundle as a kill would have left it, at three moments within the cell."""
    folder, stopped = tmp_path_factory.mktemp("office"), {}
    (folder / "names.txt").write_text("ann ann bob")

    def listen(event):
        name = event.call.name if event.type == "tool_finished" else None
        moment = name if name in ("book", "sweeper") else (event.agent, event.type, getattr(event, "turn", 0))
        if moment in ("book", "sweeper", ("lead/clerk-2", "turn_finished", 1)) and moment not in stopped:
            (run_dir,) = (folder / "runs").iterdir()
            ignored = shutil.ignore_patterns(".*-*", "incoming")
            stopped[moment] = shutil.copytree(run_dir, folder / str(len(stopped)), ignore=ignored)

    result = Office().lead.run_sync(
        TASK, input_files=folder / "names.txt", runs_dir=folder / "runs", on_event=listen, max_children=1
    )
    assert (result.run_dir / "artifacts/report.txt").read_bytes() == EXPECTED
    return result.run_dir, list(stopped.values()), folder / "names.txt"


@pytest.mark.parametrize(
    ("moment", "first_ticket", "left", "clerk_turns"),
    [(0, 2, ["ann", "bob", 1, 2, 3], 6), (1, 9, [], 2), (2, 9, [], 0)],
    ids=["after a call", "within a sub-agent", "after the last call"],
)
def test_a_cell_that_was_killed_goes_on_where_it_was(recorded, moment, first_ticket, left, clerk_turns):
    run_dir, office = recorded[1][moment], Office(first_ticket)
    result = office.lead.run_sync(resume=run_dir, input_files=recorded[2])

    assert tree_of(run_dir / "artifacts") == tree_of(recorded[0] / "artifacts")
    assert sorted(office.done, key=str) == sorted(left, key=str)
    assert len(office.clerk.client.requests) == clerk_turns
    assert not [each for each in events_of(run_dir, "tool_finished") if each.outcome != "ok"]
    assert result.usage_by_agent.keys() == {"lead", "lead/clerk-1", "lead/clerk-2", "lead/sweeper-1"}
    root, whole = (read_transcript(RunBundle.open(each).events()) for each in (run_dir, recorded[0]))
    assert root.spent.tool_calls == whole.spent.tool_calls == 18
    assert [len(each.cell_calls) for each in root.calls] == [0, 0, 9, 0]


def test_a_branch_and_a_replay_call_nothing(recorded, tmp_path):
    replay = load_run(recorded[0]).replay_sync()
    assert (replay.is_identical, replay.not_run) == (True, ["save", "book", "page", "clerk", "sweeper"])

    office = Office()
    branch = office.lead.run_sync(resume=recorded[0], at_turn=2, runs_dir=tmp_path)
    assert (branch.run_dir / "artifacts/report.txt").read_bytes() == EXPECTED
    assert office.done == office.clerk.client.requests == []


def test_a_replay_whose_calls_differ_says_so_and_calls_only_if_it_may(recorded, tmp_path):
    (tmp_path / "names.txt").write_text("ann ann eve")
    run, options = (
        load_run(recorded[0]),
        {"input_files": tmp_path / "names.txt", "output_dir": tmp_path / "out"},
    )
    (problem,) = run.replay_sync(**options).problems
    assert problem.startswith("In turn 2 of lead: A call of book was not made")

    office = Office(first_ticket=7)
    assert run.replay_sync(**options, call_tools=office.lead).problems == []
    assert office.done == ["eve"]
    assert (tmp_path / "out/report.txt").read_bytes() == EXPECTED.replace(b"bob 3", b"eve 7")


def test_the_notebook_runs_from_the_recorded_results(recorded, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    notebook, work = export(recorded[0], tmp_path), tmp_path / "work"
    work.mkdir()
    shutil.copy(recorded[2], work)
    nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": work}}).execute()
    assert (work / "report.txt").read_bytes() == EXPECTED


def test_the_audit_log_the_spans_and_the_report_nest_the_calls(recorded, tmp_path):
    audit = [each for each in lines_of(recorded[0] / "audit.jsonl") if each["agent"] == "lead"]
    nested = [each for each in audit if "parent_call_id" in each]
    (cell,) = [each for each in audit if each["call_id"] == nested[0]["parent_call_id"]]
    assert (len(nested), nested[0]["arguments"], nested[0]["result_summary"]) == (9, {"name": "ann"}, "ann 1")

    spans = [
        each["resourceSpans"][0]["scopeSpans"][0]["spans"][0]
        for each in lines_of(recorded[0] / "trace.jsonl")
    ]
    below = {span["spanId"] for span in spans if span["parentSpanId"] == cell["span_id"]}
    assert below == {each["span_id"] for each in nested}
    assert {span["parentSpanId"] for span in spans if span["name"] == "invoke_agent clerk"} < below

    steps = json.loads(load_run(recorded[0]).export("atif", tmp_path).read_text())["steps"]
    (of_cell,) = [step for step in steps if "observation" in step][1]["observation"]["results"]
    assert (of_cell["extra"]["calls_from_code"], len(of_cell["subagent_trajectory_ref"])) == (9, 3)

    page = load_run(recorded[0]).write_report(tmp_path).read_text()
    assert "<b>9 calls from code</b>" in page
    assert "<b>clerk-2</b>" in page


def sender(code, sent, reply="Sent.", **settings):
    @tool
    def send(text: str) -> str:
        sent.append(text)
        return reply

    return agent_of(python(code), "Done.", tools=[send], call_from_code=True, **settings)


def killed_after_one_call(agent, folder):
    run_dir = agent.run_sync(TASK, runs_dir=folder, checkpoints=False).run_dir
    cut_journal(run_dir, "tool_finished")
    return run_dir


def test_sub_agents_that_had_not_started_keep_their_numbers(tmp_path):
    child = Agent(ScriptedClient([lambda request: request.messages[-1].content]), "child", tools=[])
    code = "[each.answer for each in tools.map(tools.child, ['a', 'b', 'c'])]"
    agent = agent_of(python(code), "Done.", tools=[child.to_tool()], call_from_code=True)
    run_dir = agent.run_sync(TASK, runs_dir=tmp_path, checkpoints=False).run_dir
    cut_journal(run_dir, "run_started", agent="lead/child-2")
    journal = run_dir / "events.jsonl"  # as if the second had been the quickest to start
    journal.write_text(
        "".join(each for each in journal.read_text().splitlines(True) if not re.search("child-[13]", each))
    )

    assert results_of(agent.run_sync(resume=run_dir)) == ["['a', 'b', 'c']"]
    tasks = {each.agent: each.task for each in events_of(run_dir, "run_started")}
    assert tasks == {"lead": TASK, "lead/child-1": "a", "lead/child-2": "b", "lead/child-3": "c"}


def test_a_resumed_cell_that_asks_for_something_else_is_stopped(tmp_path):
    sent = []
    agent = sender("import os; tools.send(os.urandom(8).hex())", sent)
    (shown,) = results_of(agent.run_sync(resume=killed_after_one_call(agent, tmp_path)))
    assert len(sent) == 1
    assert "might do the same thing twice" in shown


@pytest.mark.parametrize("padding", [0, 10_000])
def test_a_result_with_a_key_is_not_stored_and_its_call_is_not_repeated(padding, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-very-secret-value")
    sent = []
    agent = sender("len(tools.send('hello'))", sent, reply="x" * 240 + key + " " * padding)
    run_dir = killed_after_one_call(agent, tmp_path)
    (shown,) = results_of(agent.run_sync(resume=run_dir))
    assert sent == ["hello"]
    assert "its result is not on record" in shown
    assert not any(b"sk-very" in content for content in tree_of(run_dir).values())


@pytest.mark.parametrize("mode", ["metadata_only", "strict"])
def test_redaction_stores_no_argument_and_no_result(mode, tmp_path):
    agent = sender("tools.send('private' + 'words');", [], reply="privatewords" * 1000, redaction=mode)
    run_dir = agent.run_sync(TASK, runs_dir=tmp_path).run_dir
    assert not any(b"privatewords" in content for content in tree_of(run_dir).values())
    assert not (run_dir / "variables").exists()
    assert len(read_transcript(RunBundle.open(run_dir).events()).calls[0].cell_calls) == 1


def test_a_replay_names_a_tool_that_changed_the_sandbox_by_itself(tmp_path):
    @tool
    async def fetch(context: ToolContext) -> None:
        await context.sandbox.write_file_bytes("page.txt", b"text")

    agent = agent_of(python("tools.fetch()"), "Done.", tools=[fetch], call_from_code=True)
    assert load_run(agent.run_sync(TASK, runs_dir=tmp_path).run_dir).replay_sync().problems == [
        "In turn 1 of lead: fetch was not called again, so what it did in the sandbox may be missing."
    ]


def test_the_calls_of_a_users_cell_are_on_record_too(tmp_path):
    sent = []
    with sender("print(reply)", sent).session_sync(runs_dir=tmp_path) as session:
        session.run_cell("reply = tools.send('hello')")
        result = session.run(TASK)
    assert load_run(result.run_dir).replay_sync().is_identical
    assert (sent, results_of(result)) == (["hello"], ["Sent."])


def test_a_model_that_gets_a_new_task_is_told_what_its_killed_cell_had_done(tmp_path):
    agent = sender("tools.send('a'), tools.send('b')", [])
    agent.run_sync("Carry on.", resume=killed_after_one_call(agent, tmp_path))
    (shown,) = [each.content for each in agent.client.requests[-1].messages if each.role == "tool"]
    assert shown == "Interrupted.\n[These calls of tools had finished, and are not undone: 1 of send.]"


def test_equal_calls_in_a_map_get_their_own_results_again(tmp_path, monkeypatch):
    numbers, delays, read = count(), iter([0.05, 0]), CellCalls._read
    monkeypatch.setattr(CellCalls, "_read", lambda *given: time.sleep(next(delays)) or read(*given))

    @tool(parallel=True)
    async def draw(text: str) -> int:
        return next(numbers)

    code = "print(tools.map(tools.draw, ['x' * 5000] * 2), file=open('drawn.txt', 'w'), flush=True)"
    agent = agent_of(python(code), "Done.", tools=[draw], call_from_code=True)
    assert load_run(agent.run_sync(TASK, runs_dir=tmp_path).run_dir).replay_sync().is_identical


def test_a_tool_that_read_a_file_is_not_answered_from_the_record_on_new_inputs(tmp_path):
    @tool
    async def size(path: str, context: ToolContext) -> int:
        return len(await context.sandbox.read_file_bytes(path))

    (notes := tmp_path / "notes.txt").write_text("old")
    agent = agent_of(python("tools.size('notes.txt')"), "Done.", tools=[size], call_from_code=True)
    run = load_run(agent.run_sync(TASK, input_files=notes, runs_dir=tmp_path / "runs").run_dir)
    assert run.replay_sync().problems == []
    notes.write_text("longer")
    (problem,) = run.replay_sync(input_files=notes).problems
    assert "A call of size was not made" in problem


def test_a_replay_that_makes_fewer_calls_says_so(tmp_path):
    @tool
    def book(name: str) -> None: ...

    (names := tmp_path / "names.txt").write_text("ann bob")
    cell = python("for name in open('names.txt').read().split(): tools.book(name)")
    agent = agent_of(cell, "Done.", tools=[book], call_from_code=True)
    run = load_run(agent.run_sync(TASK, input_files=names, runs_dir=tmp_path / "runs").run_dir)
    names.write_text("ann")
    assert (
        "calls of book that it did not make"
        in run.replay_sync(input_files=names).first_difference.result.text
    )
