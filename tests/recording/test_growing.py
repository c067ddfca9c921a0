"""The record only grows: nothing that a later command does alters or removes what an earlier task recorded."""

import hashlib
import os
import random
from pathlib import Path

import pytest

from roundpen import LocalCodeExecToolProvider, ModelError, SetupError, load_run
from roundpen.cli.report import write_report
from roundpen.recording import checkpointer
from roundpen.report.saving import destination
from roundpen.runs import artifacts
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.support.agents import tree_of
from tests.support.runs import TASK, agent_of, cut_journal, events_of, python, results_of, shell

DOWN = ModelError("The server is down.")
KEY = "placeholder"
LOGS = ("events.jsonl", "audit.jsonl", "trace.jsonl")
CHANCE = python("import os; open('r.txt', 'w').write(os.urandom(8).hex())")
FINISH = call("finish", answer="Done.")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_API_KEY", KEY)


class Unopenable(LocalCodeExecToolProvider):
    def open(self):
        raise AssertionError("A sandbox was opened.")


def stored(run_dir, task=None):
    """The contents of a task's outputs, or of every output on record, found through the manifest."""
    bundle = RunBundle.open(run_dir)
    manifest = bundle.manifest
    if task:
        found = map(bundle.artifact, manifest.outputs_of(task))
        return {name: path.read_bytes() for name, path in found}
    files = (*manifest.outputs, *manifest.earlier_outputs)
    return {(file.run, file.path, bundle.artifact(file).path.read_bytes()) for file in files}


def some_change(chance):
    """Few names and contents, so that they meet again: as a file, as a folder, and with a key in them."""
    name = chance.choice(["a", "a", "a/b", "a/b/c", "d.txt", f"{KEY}.txt"])
    text = chance.choice(["1", "1", "2", KEY, "$(od -An -N8 -tx8 /dev/urandom)"])
    write = f"rm -rf {name.partition('/')[0]}; mkdir -p $(dirname {name}); echo {text} > {name}"
    return shell(chance.choice([write, write, write, f"rm -rf {name}"]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROUNDPEN_TEST_SEEDS", "6"))))
async def test_no_sequence_of_commands_changes_what_is_on_record(seed):
    chance = random.Random(seed)
    script, delivered = [], []
    run_dir, logs, outputs, is_finished = None, dict.fromkeys(LOGS, b""), set(), True

    async def work(task, *lines):
        options = {"resume": run_dir} if run_dir else {"runs_dir": "runs"}
        options |= {"output_dir": chance.choice([None, f"out-{step}"]), "checkpoints": chance.random() < 0.7}
        async with agent_of(*script, *lines).session(**options) as session:
            result = await session.run(task)
        script.extend(line for line in lines if line is not DOWN)
        folder = Path(options["output_dir"] or result.run_dir / "artifacts").absolute()
        return result, {str(path.relative_to(folder)): path.read_bytes() for path in result.files}

    for step in range(8):
        command = chance.choice(["work"] * 4 + ["again", "replay", "report"]) if run_dir else "work"
        before = tree_of(run_dir) if run_dir else {}
        if command == "work":
            changes = [some_change(chance) for _ in range(chance.randint(1, 3))]
            lines = chance.choice([[changes, "Done."], [[*changes, FINISH]], [changes, DOWN]])
            result, files = await work(f"Task {step}." if is_finished else None, *lines)
            run_dir, is_finished = result.run_dir, result.status == "finished"
            delivered += [files] if is_finished else []
        elif command == "again" and is_finished:
            assert (await work(None))[1] == delivered[-1]
        elif command == "replay":
            await load_run(run_dir).replay(sandbox=LocalCodeExecToolProvider(), output_dir="out")
        else:
            write_report(run_dir).unlink()

        now = tree_of(run_dir)
        assert command == "work" or now == before
        assert all(now[name].startswith(logs[name]) for name in LOGS)
        assert stored(run_dir) >= outputs
        assert [stored(run_dir, task + 1) for task in range(len(delivered))] == delivered
        logs, outputs = now, stored(run_dir)


@pytest.mark.parametrize("checkpoints", [True, False])
@pytest.mark.parametrize(
    "script",
    [
        [call("write_file", path="form.html", content=f'<input {KEY}="Name">'), "Done."],
        [shell(f"echo 1 > {KEY}.txt"), "Done."],
        [shell("head -c 5000 /dev/urandom > too-big-for-a-checkpoint"), "Done."],
        [[CHANCE, FINISH]],
    ],
    ids=["key in a file", "key in a name", "large file", "code beside finish"],
)
def test_a_finished_run_gives_its_outputs_again_with_no_sandbox(script, checkpoints, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpointer, "MAX_FILE_BYTES", 1000)
    first = agent_of(*script).run_sync(TASK, runs_dir="runs", output_dir="first", checkpoints=checkpoints)
    before = tree_of(first.run_dir)
    again = agent_of(sandbox=Unopenable()).run_sync(resume=first.run_dir, output_dir="again")
    assert (again.status, again.answer, again.usage, len(again.files)) == (
        "finished",
        "Done.",
        first.usage,
        1,
    )
    assert tree_of(tmp_path / "again") == tree_of(tmp_path / "first") == tree_of(first.run_dir / "artifacts")
    assert tree_of(first.run_dir) == before


def test_an_output_that_the_user_has_edited_survives_a_resume():
    run_dir = agent_of(shell("echo 1 > r"), "Done.").run_sync(TASK, runs_dir="runs", output_dir="out").run_dir
    Path("out/r").write_text("mine")
    result = agent_of().run_sync(resume=run_dir, output_dir="out")
    assert [Path(each).read_text() for each in ("out/r", *result.moved_aside.values())] == ["1\n", "mine"]


def test_a_damaged_artifact_is_not_given_as_the_result():
    run_dir = agent_of(shell("echo 1 > r"), "Done.").run_sync(TASK, runs_dir="runs").run_dir
    (run_dir / "artifacts/r").write_text("2\n")
    result = agent_of().run_sync(resume=run_dir)
    assert (result.status, result.files, list(result.omitted)) == ("error", [], ["r"])


async def test_the_sandbox_of_a_finished_run_opens_when_the_program_uses_it():
    async with agent_of(shell("echo 1 > r"), "Done.").session(runs_dir="runs") as first:
        await first.run(TASK)
    async with agent_of().session(resume=first.run_dir) as session:
        assert (await session.sandbox.run_command("cat r")).stdout == "1\n"
        assert (await session.run()).answer == "Done."


def test_the_record_keeps_the_outputs_of_each_task():
    commands = "echo 1 > a; echo 1 > b", "rm a; mkdir a; echo 1 > a/b", "rm -r a; echo 2 > a"
    script = [line for command in commands for line in (shell(command), "Done.")]
    run_dir = agent_of(*script).run_sync(TASK, runs_dir="runs").run_dir
    for task in ("Again.", "Once more."):
        assert agent_of(*script).run_sync(task, resume=run_dir).status == "finished"
    tasks = [{"a": b"1\n", "b": b"1\n"}, {"a/b": b"1\n"}, {"a": b"2\n"}]
    assert [stored(run_dir, task) for task in (1, 2, 3)] == tasks
    assert tree_of(run_dir / "artifacts") == {"a": b"2\n", "b": b"1\n"}
    page = write_report(run_dir).read_text()
    assert all(f"earlier/{name}" in page for name in tree_of(run_dir / "earlier"))


def test_a_process_that_dies_while_it_replaces_an_output_loses_neither_version():
    script = shell("echo 1 > r"), "Done.", shell("echo 2 > r"), "Done."
    run_dir = agent_of(*script).run_sync(TASK, runs_dir="runs").run_dir
    manifest = (run_dir / "manifest.json").read_bytes()
    agent_of(*script).run_sync("Again.", resume=run_dir)
    (run_dir / "manifest.json").write_bytes(manifest)
    cut_journal(run_dir, "turn_finished", 4)
    (run_dir / artifacts.INCOMING).mkdir()
    assert stored(run_dir, 1) == {"r": b"1\n"}
    agent_of(*script).run_sync(resume=run_dir)
    assert [stored(run_dir, task) for task in (1, 2)] == [{"r": b"1\n"}, {"r": b"2\n"}]


@pytest.mark.parametrize("checkpoints", [True, False])
@pytest.mark.parametrize("work", [CHANCE, shell(f"echo {KEY} > r.txt")], ids=["chance", "key"])
def test_a_further_task_sees_the_files_that_were_delivered(work, checkpoints):
    script = [work, FINISH], shell("wc -c < r.txt; md5sum < r.txt"), "Done."
    run_dir = agent_of(*script).run_sync(TASK, runs_dir="runs", checkpoints=checkpoints).run_dir
    delivered = (run_dir / "artifacts/r.txt").read_bytes()
    result = agent_of(*script).run_sync("Look.", resume=run_dir)
    assert results_of(result)[-1].split()[:2] == [str(len(delivered)), hashlib.md5(delivered).hexdigest()]


def test_a_call_that_lost_a_key_is_never_run_again():
    script = shell(f"echo {KEY} > with"), python("key = 'a'; open({'a': 'without'}[key], 'w').close()")
    run_dir = agent_of(*script, DOWN).run_sync(TASK, runs_dir="runs", checkpoints=False).run_dir
    result = agent_of(*script, shell("ls"), "Done.").run_sync(resume=run_dir)
    assert results_of(result)[-1] == "without"
    assert any("was not run again" in each.text for each in events_of(run_dir, "notice"))
    assert any("was not run again" in each.content for each in result.history[-1] if each.role == "user")
    assert (1, "with", f"{KEY}\n".encode()) in stored(run_dir)


def test_a_call_that_lost_a_key_before_it_ran_is_asked_for_again():
    write = shell(f"echo {KEY} > r")
    run_dir = agent_of([write, FINISH]).run_sync(TASK, runs_dir="runs", checkpoints=False).run_dir
    cut_journal(run_dir, "model_replied")
    result = agent_of(DOWN, write, "Written again.").run_sync(resume=run_dir)
    assert (result.answer, result.files[0].read_text()) == ("Written again.", f"{KEY}\n")


@pytest.mark.parametrize("part", ["artifacts", "artifacts/sub", "checkpoints", "earlier", "."])
def test_no_command_takes_a_record_as_its_output(part):
    run_dir = agent_of(shell("echo 1 > r"), "Done.").run_sync(TASK, runs_dir="runs").run_dir
    os.symlink(run_dir, "link")
    for options in ({"resume": run_dir}, {"runs_dir": "runs"}, {}):
        with pytest.raises(SetupError, match="part of the record"):
            agent_of().session(output_dir=Path("link", part), **options)
    with pytest.raises(SetupError, match="part of the record"):
        destination(run_dir / part / "manifest.json", "report.html")
    assert agent_of().run_sync(resume=run_dir, output_dir=run_dir / "mine").files == [run_dir / "mine/r"]
