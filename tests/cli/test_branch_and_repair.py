"""One analysis from the command line: run on May's file, branched, and repaired on June's with a renamed column."""

import json
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from roundpen import load_run
from roundpen.cli.app import app
from tests.support.agents import tree_of
from tests.support.model_server import ModelServer, call
from tests.support.runs import TASK, agent_of, shell

LOAD = "import csv, statistics\nrows = list(csv.DictReader(open('may.csv')))"
SAVE = "typical = statistics.{}(amounts)\nprint(typical, file=open('typical.txt', 'w'), flush=True)\ntypical"


def python(code):
    return call("python", code=code)


def roundpen(*arguments, cwd):
    """In this process, as a new one takes seconds to import the model's SDK."""
    with chdir(cwd):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def story(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "may.csv").write_text("region,amount\nNorth,10.5\nSouth,20.25\nWest,90.75\n")
    (folder / "june.csv").write_text("region,revenue\nNorth,31.5\nSouth,47.25\nWest,99.75\n")

    def command(*arguments, replies):
        server.script += replies
        done = roundpen(*arguments, "--json", cwd=folder)
        assert done.exit_code == 0, done.stderr
        return SimpleNamespace(**json.loads(done.stdout), last_request=str(server.requests[-1]))

    first = command(
        *("run", "What is a typical amount?", "-i", "may.csv", "-o", "may"),
        *("-m", "mock", "--base-url", server.url, "--profile-inputs", "none"),
        replies=[
            python(LOAD),
            python("amounts = [float(row['amount']) for row in rows]"),
            python(SAVE.format("mean")),
            "It is 40.5.",
        ],
    )
    before = tree_of(folder)
    branch = command(
        *("resume", "last", "--at", "2", "Try the median."),
        replies=[
            python(SAVE.format("median")),
            call("write_file", path="note.md", content="The median is 20.25."),
            "It is 20.25.",
        ],
    )
    repair = command(
        *("replay", "last", "-i", "june.csv", "-o", "june", "--repair", "--profile-inputs", "schema"),
        replies=[
            python(f"amounts = [float(row['revenue']) for row in rows]\n{SAVE.format('median')}"),
            python("print('The median is', typical, file=open('note.md', 'w'), flush=True)"),
            "It is 47.25.",
        ],
    )
    assert before.items() <= tree_of(folder).items()
    return SimpleNamespace(folder=folder, first=first, branch=branch, repair=repair)


def test_the_branch_pays_only_for_its_own_turns_and_is_listed_with_its_parent(story):
    branch = story.branch
    assert (branch.answer, branch.usage["calls"]) == ("It is 20.25.", 3)
    assert "statistics.mean" not in branch.last_request
    assert branch.files == [f"{branch.run_dir}/artifacts/{name}" for name in ("note.md", "typical.txt")]
    listed = CliRunner().invoke(app, ["runs", "--runs-dir", str(story.folder / "runs")])
    repair, second, first = listed.stdout.splitlines()
    assert second.endswith(f"(branch at turn 2 of {Path(first.split()[0]).name})")
    assert repair.endswith(f"(repair of {Path(second.split()[0]).name})")


def test_the_repair_mends_the_renamed_column(story):
    repair = story.repair
    assert (repair.answer, repair.usage["calls"], repair.first_failure["turn"]) == ("It is 47.25.", 3, 2)
    assert tree_of(story.folder / "june") == {"typical.txt": b"47.25\n", "note.md": b"The median is 47.25\n"}
    for told in (
        "typical amount?",
        "Try the median.",
        "New columns: 'revenue'",
        "statistics.median(amounts)",
    ):
        assert told in repair.last_request.replace("\\'", "'")
    assert "20.25" not in repair.last_request
    assert load_run(repair.run_dir).replay_sync().is_identical


def test_without_a_model_stale_results_fail_the_replay(story):
    (story.folder / "july.csv").write_text("region,amount\nNorth,1.5\n")
    done = roundpen("replay", story.branch.run_dir, "-i", "july.csv", cwd=story.folder)
    assert done.exit_code == 1
    assert done.stdout.startswith("may.csv has new contents, with the same columns and types.")
    assert "stale      note.md\ndifferent  typical.txt" in done.stdout
    assert "The recorded answer is stale" in done.stdout.splitlines()[-1]
    refused = CliRunner().invoke(app, ["replay", story.branch.run_dir, "-m", "mock"])
    assert "Add --repair" in str(refused.exception)


def test_a_run_that_a_program_started_is_repaired_with_its_recorded_instructions(server, tmp_path):
    agent = agent_of(shell("echo $((6 * 7)) > out"), "Done.", system_prompt="Be brief.")
    run_dir = agent.run_sync(TASK, runs_dir=tmp_path / "runs").run_dir
    server.script.append("Done again.")
    done = roundpen("replay", run_dir, "--repair", "-m", "mock", "--base-url", server.url, cwd=tmp_path)
    assert (done.exit_code, done.stdout) == (0, "Done again.\n"), done.stderr
    assert "identical  out" in done.stderr
    assert "Be brief." in str(server.requests[-1])


def test_the_script_of_the_repair_gives_the_same_outputs_without_roundpen(story, tmp_path):
    done = roundpen("export", story.repair.run_dir, "--format", "script", "-o", "typical.py", cwd=tmp_path)
    assert (done.exit_code, done.stdout) == (0, "typical.py\n"), done.stderr
    assert "follow new data" not in done.stderr
    assert "row['amount']" not in (tmp_path / "typical.py").read_text()
    command = [sys.executable, "-S", tmp_path / "typical.py", "-o", tmp_path / "again"]
    subprocess.run(command, cwd=story.folder, check=True)  # May's file is there too
    assert tree_of(tmp_path / "again") == tree_of(story.folder / "june")
