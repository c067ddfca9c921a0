"""`version_1` is a bundle as the first release wrote it. It is never regenerated: it must always open."""

import json
import shutil
from pathlib import Path

import pytest

from roundpen import LocalCodeExecToolProvider, SetupError, load_run
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import read_transcript
from tests.support.agents import tree_of
from tests.support.runs import agent_of, events_of, python, results_of

STORED = Path(__file__).parent / "version_1"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def edit_manifest(folder, **fields):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_stored_bundle_opens():
    bundle = RunBundle.open(STORED)
    assert (bundle.manifest.format_version, bundle.manifest.status, bundle.is_own) == (1, "finished", False)
    assert bundle.artifacts["total.txt"].read_text() == "6 4"
    assert [len(agent.turns) for agent in read_transcript(bundle.events()).walk()] == [7, 4]
    assert RunBundle.open(STORED / "manifest.json") == bundle


async def test_the_stored_bundle_replays_and_resumes(copy, tmp_path):
    (numbers := tmp_path / "numbers.txt").write_text("1\n2\n3\n")
    result = await load_run(copy).replay(sandbox=LocalCodeExecToolProvider(), input_files=numbers)
    assert result.is_identical
    assert tree_of(copy) == tree_of(STORED)
    agent = agent_of(*[None] * 7, python("open('total.txt').read()"), "Done.")
    async with agent.session(resume=copy, input_files=numbers) as session:
        assert results_of(await session.run("Read it."))[-1] == "'6 4'"
    assert events_of(copy, "call_redone") == []


def test_a_torn_last_line_and_what_later_versions_add_are_passed_over(copy):
    before = list(RunBundle.open(copy).events())
    edit_manifest(copy, added_later=1)
    with (copy / "events.jsonl").open("ab") as journal:
        journal.write(
            b'{"type":"added_later"}\n{"type":"notice","agent":"lead","text":"x","more":1}\n{"type":"\xc3'
        )
    *events, last = RunBundle.open(copy).events()
    assert (events, last.text) == (before, "x")


@pytest.mark.parametrize("line", ["{broken", "[]", '{"type":"notice"}'])
def test_damage_before_the_end_is_named(line, copy):
    journal = copy / "events.jsonl"
    journal.write_text(f"{line}\n{journal.read_text()}")
    with pytest.raises(SetupError, match=r"Line 1 of .* is damaged"):
        list(RunBundle.open(copy).events())


def test_a_newer_format_is_refused_by_name(copy):
    (copy / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(SetupError, match="has format version 2, and this Roundpen reads up to version 1"):
        RunBundle.open(copy)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": "1"}', '{"format_version": 1}'])
def test_a_damaged_manifest_is_named(text, copy):
    (copy / "manifest.json").write_text(text)
    with pytest.raises(SetupError, match=r"manifest\.json is damaged"):
        RunBundle.open(copy)


def test_the_folder_of_all_runs_gets_a_hint(copy):
    with pytest.raises(SetupError, match=f"is not a run.*such as {copy}"):
        RunBundle.open(copy.parent)


def test_no_link_or_name_leads_out_of_a_bundle(copy, tmp_path):
    (tmp_path / "secret").write_text("mine")
    (copy / "artifacts/link").symlink_to(tmp_path / "secret")
    (copy / "artifacts/folder").symlink_to(tmp_path)
    bundle = RunBundle.open(copy)
    assert bundle.artifacts.keys() == RunBundle.open(STORED).artifacts.keys()
    names = "../secret", str(tmp_path / "secret"), "artifacts/folder/secret", "a\0b"
    assert [bundle.file(name) for name in names] == [None] * 4
