"""A session as a conversation: variables, later files, the user's own cells, messages, typed results and undo."""

import random
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from pydantic import BaseModel

from roundpen import Agent, SetupError, load_run, tool
from roundpen.runs import checkpoints
from roundpen.testing import ScriptedClient, call
from tests.support.agents import tree_of

SALES = pd.DataFrame({"zip": ["01234", "09999"], "n": pd.array([1, None], "Int64")}, index=["a", "b"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def obey(request):
    """Run the task as a cell, and answer with its result."""
    last = request.messages[-1]
    return last.content if last.role == "tool" else call("python", code=last.content)


def analyst(script=(obey,) * 200, **settings):
    return Agent(ScriptedClient(list(script)), "analyst", **settings)


def visible(folder):
    return {name: data for name, data in tree_of(Path(folder)).items() if not name.startswith(".")}


def test_a_table_goes_in_is_changed_and_comes_out():
    with analyst().session_sync(variables={"sales": SALES}, output_dir="out") as session:
        assert "sales: pandas DataFrame of 2 rows: 'zip' (str), 'n' (Int64)" in session.messages[1].content
        session.run("sales = sales.dropna()")
        pd.testing.assert_frame_equal(session.get("sales"), SALES.dropna())
        assert list(session.list_variables()) == ["sales"]
    with pytest.raises(RuntimeError, match="closed"):
        session.get("sales")
    session.close()


def test_a_program_that_never_closes_its_session_still_exits():
    program = (
        "from roundpen import Agent; from roundpen.testing import ScriptedClient\n"
        "session = Agent(ScriptedClient(['Done.']), 'a').session_sync(runs_dir='runs'); session.run('Go.')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("takes_checkpoints", [True, False])
def test_what_the_user_did_is_resumed_replayed_reported_and_exported(takes_checkpoints):
    Path("late.txt").write_text("5")
    options = {"runs_dir": "runs", "output_dir": "out", "checkpoints": takes_checkpoints}
    with analyst().session_sync(variables={"sales": SALES, "log": []}, **options) as session:
        session.run("log.append(len(sales))")
        assert session.add_files("late.txt").paths == ["late.txt"]
        assert "late.txt" in session.messages[-1].content
        cell = session.run_cell(
            "log.append(int(open('late.txt').read())); open('mine.txt', 'w').write('m'); log"
        )
        assert (cell.text, "[2, 5]" in session.messages[-1].content) == ("[2, 5]", True)
        assert [path.name for path in session.run("open('sum.txt', 'w').write(str(sum(log)))").files] == [
            "sum.txt"
        ]
        session.run_cell("log.append('last')")
    assert visible("out") == {"mine.txt": b"m", "sum.txt": b"7"}
    with analyst().session_sync(resume=session.run_dir) as again:
        assert again.get("log") == [2, 5, "last"]
        assert again.run("open('late.txt').read(), len(sales)").answer == "('5', 2)"
    run = load_run(session.run_dir)
    replay = run.replay_sync()
    assert (replay.is_identical, sorted(replay.outputs)) == (True, ["mine.txt", "sum.txt"])
    assert "The user ran a cell" in run.write_report().read_text()
    assert run.export().read_text().count("The user ran this cell") == 2


def test_variables_that_hold_a_key_or_are_redacted_are_not_stored(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789")
    for redaction, value in (("none", "sk-0123456789"), ("strict", "private")):
        result = analyst().run_sync("len(v)", variables={"v": value}, runs_dir=redaction, redaction=redaction)
        assert result.answer == str(len(value))
        assert not any(value.encode() in data for data in tree_of(result.run_dir).values())
        assert load_run(result.run_dir).write_report().exists()
    assert "not on record: v" in load_run(next(Path("none").iterdir())).replay_sync().problems[0]


def test_a_file_is_not_added_over_one_in_the_workspace():
    Path("a.txt").write_text("host")
    with analyst().session_sync(output_dir="out") as session:
        session.run("open('a.txt', 'w').write('agent')")
        for paths, message in (
            (["a.txt"], r"already has a file 'a\.txt'"),
            (["b.txt"], "No file matches"),
            ([], "Name"),
        ):
            with pytest.raises(SetupError, match=message):
                session.add_files(*paths)
        assert session.run("open('a.txt').read()").answer == "'agent'"


@pytest.mark.parametrize("first", [call("wait"), "Gross: 5", call("finish", answer="Gross: 5")])
def test_a_message_from_another_thread_is_read_before_the_answer_is_final(first):
    def send_meanwhile(request):
        thread = threading.Thread(target=session.send, args=["Use net prices."])
        thread.start()
        thread.join()
        return first

    wait = tool(lambda: "Waited.", name="wait", description="Wait.")
    agent = analyst([send_meanwhile, lambda request: request.messages[-1].content], tools=[wait])
    with agent.session_sync(runs_dir="runs") as session:
        assert session.run("Total.").answer == "Use net prices."
    assert agent.run_sync(resume=session.run_dir).answer == "Use net prices."


def test_ctrl_c_ends_a_blocking_run_and_keeps_the_session(request):
    # A shell starts its background jobs with SIGINT ignored.
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def press(event):
        if event.type == "tool_started" and "sleep" in event.call.arguments["code"]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with analyst().session_sync(output_dir="out", on_event=press) as session:
        session.run("kept = 1")
        with pytest.raises(KeyboardInterrupt):
            session.run("import time; time.sleep(600)")
        assert (session.result.status, session.run("kept").answer) == ("cancelled", "1")


class Forecast(BaseModel):
    units: int


@pytest.mark.parametrize(
    ("output_type", "arguments", "output"),
    [
        (Forecast, {"output": {"units": "3"}}, Forecast(units=3)),
        (Forecast, {"units": 3}, Forecast(units=3)),
        (Forecast, {"variable": "found"}, Forecast(units=3)),
        (list[int], {"output": [3]}, [3]),
        (int | None, {"output": None}, None),
    ],
)
def test_an_output_is_validated_and_given_again_by_a_resume(output_type, arguments, output):
    wrong = [
        call("finish", output="many"),
        call("finish"),
        call("finish", variable="nope"),
        call("finish", variable="text"),
    ]
    script = [
        call("python", code="found, text = {'units': 3}, 'x'"),
        "In words.",
        *wrong,
        call("finish", **arguments),
    ]
    agent = analyst(script, output_type=output_type)
    result = agent.run_sync("Forecast.", runs_dir="runs")
    assert (result.status, result.output, result.usage.calls) == ("finished", output, 7)
    assert agent.run_sync(resume=result.run_dir).output == output


def test_a_table_is_an_output_without_being_retyped():
    agent = analyst([call("finish", variable="sales")], output_type=pd.DataFrame)
    pd.testing.assert_frame_equal(
        agent.run_sync("Go.", variables={"sales": SALES}, output_dir="out").output, SALES
    )


def test_a_table_does_not_pass_for_a_list_of_its_column_names():
    agent = analyst(
        [call("finish", variable="sales"), call("finish", output=["01234"])], output_type=list[str]
    )
    assert agent.run_sync("Go.", variables={"sales": SALES}, output_dir="out").output == ["01234"]


@pytest.mark.parametrize("wrong", ["Forecast", Forecast(units=1)])
def test_an_output_type_must_be_a_type(wrong):
    with pytest.raises(SetupError, match="output_type must be a type"):
        analyst(output_type=wrong)


def test_undo_takes_back_a_task_with_its_files_and_variables_and_keeps_the_record():
    Path("late.txt").write_text("5")
    with analyst().session_sync(runs_dir="runs", output_dir="out") as session:
        drawn = session.run("import os; x = os.urandom(8).hex(); open('r.txt', 'w').write('first'); x").answer
        session.run("x = y = 0; open('r.txt', 'w').write('second'); open('new.txt', 'w').write('n')")
        session.add_files("late.txt")
        with pytest.raises(SetupError, match="Another process"):
            load_run(session.run_dir).undo()
    journal, run = (session.run_dir / "events.jsonl").read_bytes(), load_run(session.run_dir)
    assert run.undo().startswith("x = y = 0")
    assert (run.answer, visible("out"), visible(run.path / "artifacts")) == (
        drawn,
        *[{"r.txt": b"first"}] * 2,
    )
    assert (run.path / "events.jsonl").read_bytes().startswith(journal)
    for kept in (run.path / "earlier", Path("out/.roundpen-replaced")):
        assert {b"second", b"n"} <= set(tree_of(kept).values())
    with analyst().session_sync(resume=run.path) as again:
        assert "x = y = 0" not in str(again.messages)
        assert again.run().answer == drawn
        seen = again.run("x, 'y' in dir(), sorted(os.listdir()), open('r.txt').read()").answer
    assert seen == f"({drawn}, False, ['late.txt', 'r.txt'], 'first')"
    assert "Undone:" in load_run(run.path).write_report().read_text()


def test_past_the_limit_on_disk_a_value_that_was_drawn_again_is_reported(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_EARLIER_BYTES", 20_000)
    with analyst().session_sync(runs_dir="runs") as session:
        for _ in range(3):
            session.run("import os; blob = os.urandom(50_000)")
    assert sum(map(len, tree_of(session.run_dir / "checkpoints").values())) < 90_000
    load_run(session.run_dir).undo()
    events = []
    with analyst().session_sync(resume=session.run_dir, on_event=events.append) as again:
        assert len(again.get("blob")) == 50_000
    assert any("from chance" in event.text for event in events if event.type == "notice")


@pytest.mark.parametrize("seed", range(6))
def test_after_any_undos_the_state_is_that_of_the_steps_that_stand(seed):
    rng, takes_checkpoints = random.Random(seed), seed % 2 == 0
    options = {"output_dir": "out", "checkpoints": takes_checkpoints}
    session = analyst().session_sync(variables={"log": []}, runs_dir="runs", **options)
    log, starts = [], []
    for step in range(9):
        code = f"log.append({step}); open('log.txt', 'w').write(str(log))"
        match rng.choice(["task", "task", "cell", "undo", "undo", "reopen"]):
            case "task":
                starts.append(len(log))
                log.append(step)
                assert session.run(code).status == "finished"
            case "cell":
                log.append(step)
                session.run_cell(code)
            case other:
                session.close()
                if other == "undo" and starts:
                    load_run(session.run_dir).undo()
                    del log[starts.pop() :]
                session = analyst().session_sync(resume=session.run_dir, **options)
        assert session.get("log") == log
        assert visible("out").get("log.txt", b"[]") == str(log).encode()
    assert session.run("import os; open('log.txt').read() if os.listdir() else '[]'").answer == repr(str(log))
    session.close()
    assert load_run(session.run_dir).replay_sync().is_identical
