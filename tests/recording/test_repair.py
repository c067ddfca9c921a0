import shutil
from pathlib import Path

import pytest

from roundpen import Agent, ModelError, SetupError, load_run, tool
from roundpen.cli.replay import _describe
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.support.agents import tree_of
from tests.support.runs import BILL, TASK, agent_of, events_of, python, shell

LOAD = "import json; data = json.load(open('may'))"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("june").write_text('{"amount": [90.25, 9.5]}')
    Path("july").write_text('{"revenue": [700.5, 70.25]}')


@pytest.fixture(scope="module")
def ten_steps(tmp_path_factory):
    """Its fourth step has a figure from the third, its fifth uses the fourth, and its eighth types a summary."""
    folder = tmp_path_factory.mktemp("may")
    (folder / "may").write_text('{"amount": [40.5, 42.6]}')
    agent = agent_of(
        python(LOAD),
        [python("print(undefined)"), python("values = data['amount']")],
        ["The first is 40.5.", python("sum(values) / 2")],
        python("above = [each for each in values if each > 41.55]  # the mean, 41.55"),
        python("open('above', 'w').write(str(above))"),
        python("total = sum(values); total"),
        python("open('total', 'w').write(str(total))"),
        call("write_file", path="summary.md", content="The mean is 41.6, and twice the total is 166."),
        shell("wc -c < may > size"),
        python("open('most', 'w').write(str(max(values)))"),
        call("finish", answer="The mean is 41.55.", paths=["above", "total", "summary.md", "size", "most"]),
    )
    run_dir = agent.run_sync(TASK, input_files=folder / "may", runs_dir=folder / "runs").run_dir
    before = tree_of(run_dir)
    yield load_run(run_dir)
    assert tree_of(run_dir) == before


def repair(run, new, *script, **settings):
    agent = agent_of(*script, **settings)
    result = run.replay_sync(input_files=new, output_dir="out", repair=agent, runs_dir="runs")
    return result, agent.client.requests


ABOVE = python("open('above', 'w').write(str([each for each in values if each > sum(values) / 2]))")


def test_with_the_same_columns_the_model_only_rewrites_what_is_stale(ten_steps):
    summary = call("write_file", path="summary.md", content="The mean is 49.9.")
    finish = call("finish", answer="49.875", paths=["summary.md"])
    result, requests = repair(ten_steps, "june", [ABOVE, summary], finish, max_turns=2)
    assert (result.repaired.status, result.repaired.answer) == ("finished", "49.875")
    assert tree_of(Path("out")) == {
        "above": b"[90.25]",
        "total": b"99.75",
        "summary.md": b"The mean is 49.9.",
        "size": b"24\n",
        "most": b"90.25",
    }
    new = load_run(result.repaired.run_dir)
    assert (len(requests), new.usage, new.parent, new.at_turn) == (2, BILL + BILL, ten_steps.run_id, None)

    seen = str(requests[0].messages)
    [told] = [each.content for each in requests[0].messages if "steps remain" in each.content]
    assert TASK in seen
    assert "49.875" in seen
    assert [old for old in ("40.5", "41.5", "41.6", "83.1", "166") if old in seen] == []
    assert "each > <old figure>]" in told
    assert "open('above', 'w')" in told
    assert "The mean is <old figure>, and" in told
    assert "'total'" not in told
    assert new.replay_sync().is_identical


def test_from_a_step_that_fails_the_model_takes_over_and_its_run_is_repaired_in_its_turn(ten_steps):
    mend = python("values = data['revenue']; open('total', 'w').write(str(sum(values)))")
    result, requests = repair(ten_steps, "july", [mend, ABOVE], "Mended.")
    assert (result.first_failure.turn, len(result.calls)) == (2, 3)
    told = requests[0].messages[-1].content
    assert "KeyError: 'amount'" in requests[0].messages[-2].content
    assert ("failed" in told, told.count("\nStep "), "41.55" in told) == (True, 8, False)
    assert (result.outputs["total"], result.outputs["most"]) == ("different", "missing")

    Path("august").write_text('{"revenue": [1.5, 2.5]}')
    again, requests = repair(load_run(result.repaired.run_dir), "august", "It is 4.")
    assert (again.first_failure, len(requests), Path("out/total").read_text()) == (None, 1, "4.0")


def test_a_step_waits_if_it_would_change_what_a_stale_one_reads():
    Path("may").write_text('{"amount": [40.5, 42.6]}')
    script = (
        python(f"{LOAD}; sum(data['amount'])"),
        python("data['amount'][0] / 83.1"),
        python("data.clear()"),
    )
    recorded = agent_of(*script, "Done.").run_sync(TASK, input_files="may", runs_dir="runs")
    result, requests = repair(load_run(recorded.run_dir), "june", "Done.")
    assert len(result.calls) == 1
    assert "data.clear()" in requests[0].messages[-1].content


def test_tasks_sub_agents_and_what_the_user_did_are_done_again_but_no_outside_call_is():
    Path("may").write_text("4\n")
    Path("rates.txt").write_text("3\n")
    sent = []
    send = tool(lambda: sent.append(1), name="send", description="Send an email.")

    def team(lead, child):
        helper = agent_of(*child, name="child")
        return agent_of(*lead, tools=[send, helper.to_tool()]), helper

    lead, _ = team(
        [
            [shell("ls > listed"), call("send"), call("child", task="Copy.", input_files=["may"])],
            "One.",
            python("open('product', 'w').write(str(len(open('may').read()) * rate * given))"),
            "Two.",
        ],
        [shell("cp may copy"), "Copied 4."],
    )
    with lead.session_sync(input_files="may", variables={"given": 5}, runs_dir="runs") as session:
        session.run("First.")
        session.add_files("rates.txt")
        session.run_cell("rate = int(open('rates.txt').read())")
        session.send("Be exact.")
        session.run("Second.")

    lead, helper = team(["New one.", "New two."], ["Copied anew."])
    result = load_run(session.run_dir).replay_sync(input_files="june", output_dir="out", repair=lead)
    assert tree_of(Path("out")) == {
        "listed": b"listed\nmay\n",
        "child-1/copy": Path("june").read_bytes(),
        "product": b"360",
    }
    assert (sent, result.not_run) == ([1], ["send"])
    assert (len(lead.client.requests), len(helper.client.requests)) == (2, 1)
    new = result.repaired.run_dir
    assert events_of(new, "run_started")[-1].task == "Second.\n\nBe exact."
    answers = [each.answer for each in events_of(new, "run_finished")]
    assert (answers, new.parent) == (["Copied anew.", "New one.", "New two."], session.run_dir.parent)
    assert load_run(new).replay_sync().is_identical


def test_a_repair_that_stops_can_be_resumed_and_is_untrusted_if_its_parent_was(ten_steps):
    copy = load_run(shutil.copytree(ten_steps.path, "copy"))
    result, _ = repair(copy, "june", ModelError("The server is down."))
    assert (result.repaired.status, result.outputs["above"]) == ("error", "missing")
    assert not RunBundle.open(result.repaired.run_dir).is_own
    resumed = agent_of(ABOVE, "Done.").run_sync(resume=result.repaired.run_dir)
    assert (resumed.run_dir / "artifacts/above").read_text() == "[90.25]"


def test_a_repair_needs_an_agent_with_a_sandbox(ten_steps):
    with pytest.raises(SetupError, match="takes an Agent"):
        ten_steps.replay_sync(repair=True)
    with pytest.raises(SetupError, match="needs one"):
        ten_steps.replay_sync(repair=Agent(agent_of().client, "lead", tools=[]))


def test_a_cell_calls_a_tool_anew_only_if_the_user_or_the_model_asks_for_that():
    Path("may").write_text("4")
    asked = []

    @tool
    def look_up(text: str) -> int:
        """Look a text up."""
        asked.append(text)
        return len(text)

    def agent(*script):
        return agent_of(*script, "Done.", tools=[look_up], call_from_code=True)

    cell = python("open('found', 'w').write(str(tools.look_up(text=open('may').read())))")
    run = load_run(agent(cell).run_sync(TASK, input_files="may", runs_dir="runs").run_dir)
    assert "add --call-tools" in _describe(run.replay_sync(input_files="june"))
    run.replay_sync(input_files="june", repair=(mender := agent()))
    assert ("tools.look_up" in mender.client.requests[0].messages[-1].content, asked) == (True, ["4"])
    result = run.replay_sync(input_files="june", output_dir="out", call_tools=agent())
    assert (result.problems, Path("out/found").read_text(), len(asked)) == ([], "24", 2)
