"""Large inputs are copied while the model thinks. Here "large" is made small, and the copy is held back at will."""

import errno
import gzip
import hashlib
import os
import shutil
import zipfile

import anyio
import pandas as pd
import pytest

from roundpen import Budget, LocalCodeExecToolProvider, RoundpenWarning, SandboxError, SetupError
from roundpen.events import ModelStarted
from roundpen.runs.bundle import RunBundle
from roundpen.sandbox.files import background
from roundpen.session.inputs import profiling
from roundpen.testing import call
from tests.support.runs import agent_of, python, results_of, shell
from tests.support.waiting import until

DATA = bytes(range(256)) * 2000
DIGEST = hashlib.sha256(DATA).hexdigest()
CHECK = shell("sha256sum big.bin")


@pytest.fixture
def release(monkeypatch):
    """Files of 1,000 bytes are large, and their copy does not begin until this is called."""
    released, copy = [], background.copy

    async def held_copy(*arguments, **options):
        await until(lambda: released)
        return await copy(*arguments, **options)

    monkeypatch.setattr(background, "MIN_TOTAL", 1000)
    monkeypatch.setattr(background, "MIN_SIZE", 1000)
    monkeypatch.setattr(background, "copy", held_copy)
    return lambda: released.append(True)


@pytest.fixture
def big(tmp_path):
    (path := tmp_path / "big.bin").write_bytes(DATA)
    return path


def when_the_model_is_called(act):
    return lambda event: act() if isinstance(event, ModelStarted) else None


def inputs_of(run_dir):
    return {file.path: file.sha256 for file in RunBundle.open(run_dir).manifest.inputs}


async def test_the_model_is_called_first_and_code_and_the_record_get_the_whole_file(tmp_path, big, release):
    (small := tmp_path / "small.txt").write_text("x")
    agent = agent_of(shell("sha256sum big.bin; echo > new.txt"), python("1"), "Done.")
    async with agent.session(
        input_files=[big, small],
        variables={"n": 1},
        runs_dir=tmp_path,
        on_event=when_the_model_is_called(release),
    ) as session:
        result = await session.run("Go.")
    assert DIGEST in results_of(result)[0]
    assert inputs_of(result.run_dir) == {"big.bin": DIGEST, "small.txt": hashlib.sha256(b"x").hexdigest()}
    (output,) = RunBundle.open(result.run_dir).manifest.outputs
    assert (output.path, output.written_by.turn) == ("new.txt", 1)
    checkpoints = [path.read_text() for path in result.run_dir.glob("checkpoints/*/checkpoint.json")]
    assert ["new.txt" in text and "big.bin" not in text for text in checkpoints] == [True]


async def test_a_file_that_is_given_alone_and_in_its_folder_arrives_in_both_places(tmp_path, big, release):
    (folder := tmp_path / "data").mkdir()
    inputs = [folder, big.rename(folder / big.name)]
    release()
    async with agent_of().session(input_files=inputs, output_dir=tmp_path / "out") as session:
        result = await session.sandbox.run_command("sha256sum big.bin data/big.bin")
    assert result.stdout.count(DIGEST) == 2


async def test_the_users_own_calls_wait_without_using_up_their_timeout(tmp_path, big, release):
    async def release_later():
        await anyio.sleep(1.2)
        release()

    async with (
        agent_of("Done.").session(input_files=big, output_dir=tmp_path / "out") as session,
        anyio.create_task_group() as group,
    ):
        group.start_soon(release_later)
        assert DIGEST in (await session.sandbox.run_command("sha256sum big.bin", timeout=1)).stdout


async def test_the_wait_uses_up_no_budget_of_seconds(tmp_path, big, release):
    release()
    async with agent_of(budget=Budget(seconds=60)).session(input_files=big, runs_dir=tmp_path) as session:
        assert inputs_of(session.run_dir) == {"big.bin": DIGEST}


async def test_a_source_that_is_deleted_or_replaced_arrives_as_it_was(tmp_path, big, release):
    async with agent_of(CHECK, "Done.").session(input_files=big, runs_dir=tmp_path) as session:
        big.unlink()
        big.write_bytes(b"other")
        release()
        result = await session.run("Go.")
    assert DIGEST in results_of(result)[0]
    assert inputs_of(result.run_dir) == {"big.bin": DIGEST}


async def test_a_source_that_grows_arrives_as_it_was_with_a_warning(tmp_path, big, release):
    async with agent_of(CHECK, "Done.").session(input_files=big, runs_dir=tmp_path) as session:
        with big.open("ab") as file:
            file.write(b"more")
        release()
        with pytest.warns(RoundpenWarning, match="big.bin grew while it was copied"):
            assert DIGEST in results_of(await session.run("Go."))[0]


@pytest.mark.parametrize(
    ("content", "reply"),
    [(DATA[::-1], CHECK), (DATA[:9], "Done."), (b"-" + DATA, call("finish", answer="Done."))],
    ids=["edited", "cut", "longer"],
)
async def test_a_source_that_is_rewritten_ends_the_run_whatever_the_model_does(
    tmp_path, big, release, content, reply
):
    os.utime(big, (1, 1))
    async with agent_of(reply).session(input_files=big, runs_dir=tmp_path) as session:
        big.write_bytes(content)
        release()
        for result in (await session.run("Go."), await session.run("Again.")):
            assert (result.status, result.answer) == ("error", None)
            assert f"{big} changed before it had been copied" in result.error
        with pytest.raises(SandboxError, match="changed before"):
            await session.sandbox.read_file_bytes("big.bin")
    assert inputs_of(session.run_dir) == {"big.bin": None}


async def test_a_copy_that_fails_ends_the_run(tmp_path, big, release, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "")

    async with agent_of(CHECK).session(input_files=big, runs_dir=tmp_path) as session:
        monkeypatch.setattr(background.OpenInput, "read", fail)
        release()
        result = await session.run("Go.")
    assert result.status == "error"
    assert f"Cannot copy the input {big}: Input/output error." in result.error


async def test_a_run_that_is_cancelled_during_the_copy_resumes_on_the_same_file_only(tmp_path, big, release):
    async def cancel_after_the_reply():
        await until(lambda: session.usage.calls)
        shutil.copytree(session.run_dir, tmp_path / "killed")
        session.cancel()

    async with (
        agent_of(CHECK).session(input_files=big, runs_dir=tmp_path) as session,
        anyio.create_task_group() as group,
    ):
        group.start_soon(cancel_after_the_reply)
        result = await session.run("Go.")
    assert (result.status, result.files, result.omitted) == ("cancelled", [], {})

    with pytest.raises(SetupError, match="Say where it is"):  # a copy of a bundle could be anyone's
        await agent_of().session(resume=tmp_path / "killed").__aenter__()
    async with agent_of("Done.").session(resume=tmp_path / "killed", input_files=big) as session:
        assert DIGEST in results_of(await session.run())[0]
    assert inputs_of(session.run_dir) == {"big.bin": DIGEST}

    async with agent_of(CHECK, "Done.").session(resume=result.run_dir, at_turn=0) as branch:
        assert DIGEST in results_of(await branch.run())[0]

    big.write_bytes(DATA[::-1])
    with pytest.raises(SetupError, match="has changed since the run"):
        await agent_of().session(resume=result.run_dir).__aenter__()


async def test_a_preloaded_input_sees_the_other_inputs(tmp_path, big, release):
    (module := tmp_path / "mine.py").write_text("size = len(open('big.bin', 'rb').read())")
    agent = agent_of(sandbox=LocalCodeExecToolProvider(preload=["mine"]))
    async with agent.session(input_files=[big, module], output_dir=tmp_path / "out") as session:
        assert (await session.sandbox.run_python("import mine; mine.size")).value == str(len(DATA))


async def prompt_for(folder):
    async with agent_of().session(input_files=folder, output_dir=folder.parent / "out") as session:
        return session.messages[0].content


async def test_the_profile_from_the_host_is_that_of_the_copy(tmp_path, request, monkeypatch):
    monkeypatch.setattr(profiling, "PROCESSOR_SECONDS", 60)
    monkeypatch.setattr(profiling, "TIMEOUT", 100)
    (folder := tmp_path / "data").mkdir()
    text = "town;n\n" + "".join(f"Bonn;{n}\n" for n in range(40_000)) + "Köln;5\n" * 50 + "Total;1\n"
    (folder / "a.csv").write_text(text, encoding="cp1252")
    (folder / "b.tsv.gz").write_bytes(gzip.compress(text.replace(";", "\t").encode()))
    (folder / "c.log").write_text("one\ntwo\n" * 1000)
    pd.DataFrame({"id": range(100_000)}).to_parquet(folder / "d.parquet")
    with zipfile.ZipFile(folder / "e.zip", "w") as archive:
        archive.writestr("e.csv", "x,y\n" + "1,2\n" * 500)
    expected = await prompt_for(folder)
    request.getfixturevalue("release")
    assert await prompt_for(folder) == expected
    assert (expected.count("  Load: "), "cp1252" in expected, "    two\n" in expected) == (4, True, True)


async def test_a_profile_that_needs_the_file_itself_waits_for_it(tmp_path, release):
    (path := tmp_path / "t.csv").write_text("x,y\n" + "1,2\n" * 500)  # too short to be sampled
    release()
    assert "): 500 rows, 2 columns" in await prompt_for(path)
