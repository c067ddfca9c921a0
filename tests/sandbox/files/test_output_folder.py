"""No file of the user's is destroyed."""

import os
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from roundpen import Agent, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call
from roundpen.testing.conformance.support import make_tree, write_files
from tests.support.agents import tree_of


@pytest.fixture(scope="module")
async def shared_sandbox():
    async with LocalCodeExecToolProvider().open() as sandbox:
        yield sandbox


@pytest.fixture
async def sandbox(shared_sandbox):
    await shared_sandbox.run_command("find . -mindepth 1 -delete")
    shared_sandbox.files.originals.clear()
    return shared_sandbox


async def save(sandbox, files, folder):
    await write_files(sandbox, files)
    return await sandbox.save_output_files(list(files), folder)


def test_a_run_moves_a_different_file_aside_and_says_where(tmp_path):
    make_tree(tmp_path, {"notes.md": b"mine"})
    agent = Agent(ScriptedClient([call("write_file", path="notes.md", content="new"), "Done."]), "lead")
    events = []
    result = agent.run_sync("Do it.", output_dir=tmp_path, on_event=events.append)
    assert (result.status, result.files[0].name, result.files[0].read_text()) == (
        "finished",
        "notes.md",
        "new",
    )
    assert Path(result.moved_aside["notes.md"]).read_text() == "mine"
    assert any(result.moved_aside["notes.md"] in each.text for each in events if each.type == "notice")


async def test_an_identical_file_is_left_alone_even_if_it_is_an_input(sandbox, tmp_path):
    make_tree(tmp_path, {"same": b"1", "input": b"2"})
    before = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    await sandbox.upload_files(tmp_path / "input")
    await write_files(sandbox, {"same": b"1"})
    saved = await sandbox.save_output_files(".", tmp_path)
    assert {path: path.stat().st_ino for path in tmp_path.iterdir()} == before
    assert (set(saved.paths), saved.moved_aside, saved.renamed) == (set(map(str, before)), {}, {})


async def test_an_input_stays_when_its_changed_copy_has_the_same_size_and_time(sandbox, tmp_path):
    await sandbox.upload_files(make_tree(tmp_path, {"a.csv": b"1\n"}) / "a.csv")
    await sandbox.run_command("echo 2 >b; touch -r a.csv b; mv b a.csv")
    saved = await sandbox.save_output_files(".", tmp_path)
    assert tree_of(tmp_path) == {"a.csv": b"1\n", "a.output.csv": b"2\n"}
    assert (saved.paths, saved.renamed) == ([str(tmp_path / "a.output.csv")], {"a.csv": "a.output.csv"})


@pytest.mark.parametrize("name", ["p/.env", "p/private/key.txt", "p/.venv/bin/activate"])
async def test_a_file_that_was_withheld_stays_and_the_output_is_renamed(sandbox, tmp_path, name):
    make_tree(tmp_path, {"p/.roundpenignore": b"private/", "p/main.py": b"", name: b"secret"})
    await sandbox.upload_files(tmp_path / "p")
    saved = await save(sandbox, {name: b"new"}, tmp_path)
    assert ((tmp_path / name).read_bytes(), saved.moved_aside) == (b"secret", {})
    assert (tmp_path / saved.renamed[name]).read_bytes() == b"new"


async def test_an_ignored_output_folder_still_takes_outputs_under_their_names(sandbox, tmp_path):
    make_tree(tmp_path, {".roundpenignore": b"out/", "data": b"", "out/r.txt": b"old"})
    await sandbox.upload_files(tmp_path)
    saved = await save(sandbox, {"r.txt": b"new"}, tmp_path / "out")
    assert ((tmp_path / "out/r.txt").read_bytes(), list(saved.moved_aside)) == (b"new", ["r.txt"])


async def test_a_folder_in_the_way_stays_and_a_file_in_the_way_of_a_folder_moves(sandbox, tmp_path):
    make_tree(tmp_path, {"report/mine": b"1", "figs": b"2", "data": b"3"})
    await sandbox.upload_files(tmp_path / "data", dest_dir="in")
    saved = await save(sandbox, {"report": b"4", "figs/a": b"5", "data/b": b"6"}, tmp_path)
    aside = os.path.relpath(saved.moved_aside["figs"], tmp_path)
    mine = {"report/mine": b"1", aside: b"2", "data": b"3"}
    assert tree_of(tmp_path) == mine | {"report.output": b"4", "figs/a": b"5", "data.output/b": b"6"}


async def test_two_outputs_whose_names_lead_to_one_file_both_arrive(sandbox, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").symlink_to("a")
    saved = await save(sandbox, {"a/x": b"1", "b/x": b"2", "a/X": b"3"}, tmp_path)
    assert [Path(path).read_bytes() for path in saved.paths] == [b"1", b"2", b"3"]


async def test_an_earlier_databases_journal_goes_aside_with_it(sandbox, tmp_path):
    with closing(sqlite3.connect(tmp_path / "s.db")) as mine:
        mine.executescript("pragma journal_mode=wal; create table old (n)")
        make_tree(tmp_path / "out", tree_of(tmp_path))
    await sandbox.run_python("import sqlite3; sqlite3.connect('s.db').executescript('create table new (n)')")
    saved = await sandbox.save_output_files("s.db", tmp_path / "out")
    for path, table in ((saved.paths[0], "new"), (saved.moved_aside["s.db"], "old")):
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("select name from sqlite_master").fetchall() == [(table,)]


async def test_transfers_at_once_into_one_folder_keep_every_version(sandbox, tmp_path):
    await write_files(sandbox, {f"/tmp/{number}/r.txt": b"%d" % number for number in range(8)})
    async with anyio.create_task_group() as group:
        for number in range(8):
            group.start_soon(sandbox.save_output_files, f"/tmp/{number}/r.txt", tmp_path)
    assert sorted(tree_of(tmp_path).values()) == [b"%d" % number for number in range(8)]


def some_files(rng, owner):
    """Few names, so that files, folders and names that differ by case often meet."""
    files = {}
    for _ in range(6):
        name = "/".join(rng.choices(["a", "A", "a.output", "p", ".env", ".git"], k=rng.randint(1, 3)))
        if not any(f"{name}/".startswith(f"{each}/") or each.startswith(f"{name}/") for each in files):
            files[name] = rng.choice([b"same", f"{owner} {name}".encode()])
    return files


@pytest.mark.parametrize("seed", range(60))
async def test_every_earlier_file_survives_and_every_output_arrives(sandbox, tmp_path, seed):
    rng = random.Random(seed)
    make_tree(tmp_path, some_files(rng, "user"))
    if not os.path.lexists(link := tmp_path / rng.choice("aAp")):
        link.symlink_to(rng.choice([each for each in "aAp" if each != link.name]))
    inputs = {}
    if (tmp_path / "p").exists() and not (tmp_path / "p").is_symlink():
        uploaded = await sandbox.upload_files(tmp_path / "p")
        inputs = {file.source: Path(file.source).read_bytes() for file in uploaded.files}
    for turn in range(2):
        before, outputs = tree_of(tmp_path), some_files(rng, f"agent {turn}")
        before = {name: data for name, data in before.items() if not (tmp_path / name).is_symlink()}
        await sandbox.run_command("find . -mindepth 1 -delete")
        saved = await save(sandbox, outputs, tmp_path)
        assert {
            name: Path(saved.moved_aside.get(name, tmp_path / name)).read_bytes() for name in before
        } == before
        assert {path: Path(path).read_bytes() for path in inputs} == inputs
        assert ([Path(path).read_bytes() for path in saved.paths], saved.omitted) == ([*outputs.values()], {})
        for name, data in outputs.items():
            assert (tmp_path / saved.renamed.get(name, name)).read_bytes() == data
