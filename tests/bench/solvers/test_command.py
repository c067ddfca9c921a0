from roundpen.bench import CommandAgent, run_job
from tests.bench.talkers import SUMS


async def test_a_commands_key_reaches_it_and_no_record(tmp_path, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-0123456789")
    job = await run_job(SUMS[0], CommandAgent("echo ${#THEIR_KEY} $THEIR_KEY", env=["THEIR_KEY"]), tmp_path)
    assert job.trials[0].answer == "13 $THEIR_KEY"
    assert not any(b"sk-0123" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
