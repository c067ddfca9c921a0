import errno

import pytest

from roundpen import LocalCodeExecToolProvider, ModelError, SetupError
from roundpen.bench import Question, run_job
from roundpen.guest import archive
from roundpen.testing import call
from tests.bench.talkers import SUMS, talker
from tests.support.model_server import ModelServer


@pytest.mark.parametrize(("answer", "status"), [("yes", "passed"), ("no", "failed")])
async def test_an_answer_with_an_incomplete_output_is_graded_and_not_retried(tmp_path, answer, status):
    open_zip = call("python", code="import zipfile; z = zipfile.ZipFile('a.zip', 'w'); z.writestr('x', 'y')")
    agent = talker(open_zip, answer, answer, tools=[LocalCodeExecToolProvider()])
    [trial] = (await run_job(SUMS[0], agent, tmp_path)).trials
    assert (trial.status, trial.ending, trial.answer, trial.retried) == (status, "error", answer, ())


async def test_an_output_that_the_host_has_no_room_for_is_an_error(tmp_path, monkeypatch):
    def fail(fd, data):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(archive, "write_all", fail)
    agent = talker(call("shell", command="echo 1 >out"), "yes", tools=[LocalCodeExecToolProvider()])
    [trial] = (await run_job(SUMS[0], agent, tmp_path, retries=0)).trials
    assert (trial.status, trial.error) == ("error", "The outputs were not saved: No space left on device.")


async def test_a_model_that_a_variable_names_may_not_change_either(tmp_path, monkeypatch):
    with ModelServer([], default="yes") as server:
        config = {"model": {"name": "${CHOSEN}", "base_url": server.url}, "sandbox": False}
        monkeypatch.setenv("CHOSEN", "small")
        for _ in range(2):
            assert (await run_job(SUMS, config, tmp_path)).summary().passed == 3
        monkeypatch.setenv("CHOSEN", "large")
        with pytest.raises(SetupError, match='was "small", and is "large"'):
            await run_job(SUMS, config, tmp_path, epochs=2)


async def test_a_redacted_agents_trial_does_not_hold_the_expected_answer(tmp_path):
    job = await run_job(
        SUMS[0], [talker("nah"), talker("nah", name="shy", redaction="metadata_only")], tmp_path
    )
    assert [trial.expected for trial in job.trials] == ["yes", None]


async def test_a_redacted_agents_answers_are_graded_and_not_stored(tmp_path):
    job = await run_job(
        Question("q", "?", "private-word"), talker("private-word", redaction="strict"), tmp_path
    )
    assert job.trials[0].status == "passed"
    assert not any(b"private-word" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("redaction", ["metadata_only", "strict"])
async def test_a_redacted_agents_prompt_and_errors_are_in_no_file_of_the_job(tmp_path, redaction):
    def agent(prompt):
        return talker(ModelError("Refused: private-word"), system_prompt=prompt, redaction=redaction)

    job = await run_job(SUMS[0], agent("private-word 1"), tmp_path, retries=1)
    job.write_report()
    assert (job.trials[0].phase, len(job.trials[0].retried)) == ("agent", 1)
    assert not any(b"private-word" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(SetupError, match="system_prompt was"):
        await run_job(SUMS[0], agent("private-word 2"), tmp_path)


async def test_a_key_in_an_answer_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789")
    job = await run_job(SUMS[0], talker("It is sk-0123456789"), tmp_path)
    assert job.trials[0].answer == "It is [key]"
