import runpy
import shutil
from pathlib import Path

import pytest

from roundpen import Agent, Budget, LocalCodeExecToolProvider, ModelError, SetupError, load_run
from roundpen.runs.bundle import RunBundle
from roundpen.testing import ScriptedClient, call
from tests.support.agents import tree_of
from tests.support.runs import BILL, TASK, agent_of, events_of, python, results_of, shell, team

TESTS = Path(__file__).parent.parent
LOOK = python("import os; steps, given, sorted(os.listdir()), open('log').read()")
NOT_ASKED = ModelError("An earlier turn was asked for again.")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Two tasks of three and two turns. Between them the user adds a file and runs a cell."""
    folder = tmp_path_factory.mktemp("parent")
    for name in ("first.txt", "later.txt"):
        (folder / name).write_text(name)
    agent = agent_of(
        python("import random; steps = [random.random()]; open('log', 'w').write('1'); steps"),
        python("steps.append(2); open('log', 'a').write('2')"),
        call("finish", answer="One.", paths=["log"]),
        python("steps.append(4); open('log', 'a').write('4')"),
        call("finish", answer="Two.", paths=["log"]),
    )
    options = {"input_files": folder / "first.txt", "variables": {"given": 7}, "output_dir": folder / "out"}
    with agent.session_sync(runs_dir=folder / "runs", **options) as session:
        session.run("First.")
        session.add_files(folder / "later.txt")
        session.run_cell("steps.append('cell'); open('mine', 'w').close()")
        session.run("Second.")
    before = tree_of(folder)
    yield session.run_dir
    assert tree_of(folder) == before


def branch(run_dir, at_turn, *script, task=None, settings=None, **options):
    agent = agent_of(*[NOT_ASKED] * at_turn, *script, "Done.", **(settings or {}))
    result = agent.run_sync(task, resume=run_dir, at_turn=at_turn, runs_dir="runs", **options)
    assert result.status == "finished", result.error
    return result


@pytest.mark.parametrize(
    ("at_turn", "steps", "files", "log"),
    [
        (1, [], ["first.txt", "log"], "1"),
        (3, [2], ["first.txt", "log"], "12"),
        (4, [2, "cell", 4], ["first.txt", "later.txt", "log", "mine"], "124"),
    ],
)
def test_a_branch_has_the_conversation_files_and_variables_of_its_turn(parent, at_turn, steps, files, log):
    result = branch(parent, at_turn, LOOK, task="Look.")
    by_chance, *_, seen = results_of(result)
    assert seen == repr(([float(by_chance[1:-1]), *steps], 7, files, log))
    assert len(results_of(result)) == at_turn + 1
    run = load_run(result.run_dir)
    assert (run.parent, run.at_turn) == (parent.name, at_turn)
    assert result.usage == run.usage == BILL + BILL
    assert events_of(run.path, "call_redone") == []
    assert [file.path for file in RunBundle.open(run.path).manifest.inputs] == [
        name for name in files if name.endswith(".txt")
    ]
    assert (run.path / "artifacts/log").read_text() == log


def test_at_turn_0_the_task_starts_again_with_its_inputs_and_variables(parent):
    result = branch(parent, 0, python("import os; given, os.listdir(), 'steps' in dir()"))
    assert results_of(result) == ["(7, ['first.txt'], False)"]
    assert [each.task for each in events_of(result.run_dir, "run_started")] == ["First.", "First."]


def test_at_the_turn_that_finished_a_branch_has_that_result(parent):
    result = branch(parent, 3)
    assert (result.answer, result.usage.calls, load_run(result.run_dir).status) == ("One.", 0, "finished")
    assert result.files == [result.run_dir / "artifacts/log"]
    assert result.files[0].read_text() == "12"


def test_undoing_a_task_in_a_branch_leaves_the_parents_output_folder_alone(parent):
    run = load_run(branch(parent, 5).run_dir)
    assert run.undo() == "Second."
    assert (run.path / "artifacts/log").read_text() == "12"
    assert (parent.parent.parent / "out/log").read_text() == "124"


def test_budgets_count_only_what_the_branch_does(parent):
    branch(parent, 2, LOOK, settings={"budget": Budget(tool_calls=1, cost=0.6)})


def test_the_report_says_where_a_branch_left_its_parent(parent):
    run = load_run(branch(parent, 1, python("'new turn'")).run_dir)
    page = run.write_report().read_text()
    places = [page.index(text) for text in ("random", f"</b> from the run {parent.name}", "new turn")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("at_turn", "message"), [(6, "no turn 6. Choose one from 0 to 5"), (-1, "0 or more"), ("2", "whole")]
)
def test_a_turn_that_the_run_does_not_have_is_refused(parent, at_turn, message):
    with pytest.raises(SetupError, match=message):
        agent_of().session(resume=parent, at_turn=at_turn)


def test_a_turn_needs_a_run():
    with pytest.raises(SetupError, match="Name that run with resume"):
        agent_of().session(at_turn=1)


def test_a_branch_outlives_its_parent_and_is_untrusted_if_that_was(parent):
    copy = shutil.copytree(parent, "copy")
    first = branch(copy, 2, python("steps.append('branch')"))
    shutil.rmtree(copy)
    second = branch(first.run_dir, 3, LOOK)
    assert "2, 'branch'], 7," in results_of(second)[-1]
    assert load_run(second.run_dir).parent == first.run_dir.name
    assert not RunBundle.open(second.run_dir).is_own
    assert RunBundle.open(branch(parent, 3).run_dir).is_own
    assert load_run(second.run_dir).replay_sync().outputs == {"log": "identical"}


def test_undone_turns_are_not_counted_and_an_input_given_later_is_not_there():
    Path("later.txt").touch()
    first = agent_of(shell("touch a"), "One.", shell("touch undone"), "Two.")
    with first.session_sync(runs_dir="runs") as session:
        session.run("First.")
        session.run("Second.")
    load_run(session.run_dir).undo()
    agent_of(*[NOT_ASKED] * 2, shell("touch b"), "Three.").run_sync(
        "Third.", resume=session.run_dir, input_files="later.txt"
    )
    assert results_of(branch(session.run_dir, 3, shell("echo *")))[-1] == "a b later.txt"
    assert results_of(branch(session.run_dir, 2, shell("echo *"), task="Look."))[-1] == "a"


def test_a_branch_has_the_summary_that_its_turn_had():
    def agent():
        script = [python(f"print('{letter} ' * 1500)") for letter in "abcde"]
        client = ScriptedClient([*script, "Done."], summary="So far, letters.", context_window=4000)
        return Agent(client, "lead", tools=[LocalCodeExecToolProvider()])

    first, second = agent(), agent()
    run_dir = first.run_sync(TASK, runs_dir="runs").run_dir
    assert second.run_sync(resume=run_dir, at_turn=4).run_dir.parent == run_dir.parent
    then, now = ([each for each in agent.client.requests if each.tools] for agent in (first, second))
    assert "So far, letters." in str(then[4].messages)
    assert "So far, letters." in str(now[0].messages)
    assert "d d d" in str(now[0].messages)
    assert "a a a" not in str(now[0].messages)
    assert "e e e" not in str(now[0].messages)


def test_a_run_of_the_first_release_with_a_sub_agent_is_branched_by_running_its_calls_again():
    old = shutil.copytree(TESTS / "runs/version_1", "old")
    Path("numbers.txt").write_text("1\n2\n3\n")
    before, (lead, helper) = tree_of(Path(old)), team()
    result = lead.run_sync(resume=old, at_turn=4, input_files="numbers.txt", output_dir="out")
    assert tree_of(Path("out")) == tree_of(Path(old, "artifacts"))
    assert (result.usage.calls, helper.client.requests, tree_of(Path(old))) == (3, [], before)
    assert events_of(result.run_dir, "call_redone")


def test_the_first_task_of_a_sample_of_the_first_release_is_branched():
    samples = TESTS / "version_1/samples"
    program = runpy.run_path(str(samples / "program.py"))
    options = {"resume": samples / "runs/finished", "input_files": samples / "sales.csv", "runs_dir": "runs"}
    result = program["analyst"]().run_sync(at_turn=1, **options)
    assert (result.status, result.finish_params.result.total) == ("finished", 10)


def test_a_branch_finds_a_figure_in_the_part_of_an_earlier_result_that_was_cut():
    script = python("print('x ' * 50_000, 8123 / 8, 'y ' * 50_000)"), "It is 1015.375."
    run_dir = agent_of(*script, usage=None).run_sync(TASK, runs_dir="runs").run_dir
    [claim] = agent_of(*script, usage=None).run_sync(resume=run_dir, at_turn=1).claims
    assert claim.source is not None
