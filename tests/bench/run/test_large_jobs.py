"""Limits, samples, reruns and shared failures. No test here needs a sandbox."""

import json
from dataclasses import replace

import anyio
import pytest

from roundpen import Agent, ModelError, SetupError, Usage
from roundpen.bench import Question, compare, load_job, run_job
from roundpen.bench.base import Grade
from roundpen.bench.results.views.figures import alerts_on, figures_of
from roundpen.bench.run import scheduler
from roundpen.bench.run.selection import sample_tasks
from roundpen.runs.bundle import RunBundle
from roundpen.testing import ScriptedClient, call
from tests.bench.talkers import SUMS, by_task, talker
from tests.support.model_server import Fail, ModelServer

MANY = [Question(name, f"Say {name}.", "yes") for name in "abcdefghijkl"]


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_PAUSE", 0)


async def test_a_refused_key_stops_that_agent_alone_until_it_is_mended(tmp_path):
    with ModelServer(default=Fail(401, "Wrong key.")) as server:
        agents = [Agent(server.client(), "keyless", tools=[]), talker("yes")]
        job = await run_job(MANY[:6], agents, tmp_path, concurrency=1)
        assert (len(server.requests), job.missing, job.summary("talker").passed) == (3, 3, 6)
        [reason] = load_job(tmp_path).stopped
        assert "keyless stopped" in reason
        assert "Wrong key." in reason
        server.default = "yes"
        job = await run_job(MANY[:6], agents, tmp_path)
    assert (job.summary().passed, job.stopped) == (12, [])


async def test_tasks_that_always_fail_alike_do_not_hold_the_others_up_for_ever(tmp_path):
    agent = talker(by_task(**dict.fromkeys("abc", ModelError("400", fault="request"))))
    jobs = [(await run_job(MANY[:5], agent, tmp_path, concurrency=1)).summary() for _ in range(2)]
    assert [(each.errors, each.passed) for each in jobs] == [(3, 0), (3, 2)]


async def test_a_server_that_stays_down_stops_its_agent_too(tmp_path):
    job = await run_job(MANY, talker(ModelError("503")), tmp_path, concurrency=1, retries=0)
    assert (job.summary().errors, job.missing) == (10, 2)


@pytest.mark.parametrize(("first", "missing"), [("seven", 2), ("7", 0)])
async def test_a_scorer_that_has_never_worked_stops_the_job(tmp_path, first, missing):
    tasks = [replace(each, scorer=lambda answer, _: float(answer)) for each in MANY]
    agent = talker(by_task(a=first, **dict.fromkeys("bcdefghijkl", "seven")))
    assert (await run_job(tasks, agent, tmp_path, concurrency=1)).missing == missing


async def test_the_cost_limit_counts_retries_judges_and_earlier_calls(tmp_path):
    class Judged(Question):
        async def regrade(self, answer, context):
            return Grade(1, "judge", usage=Usage(calls=1, cost=0.03))

    tasks, replies = [Judged(each.id, each.prompt, "yes") for each in MANY], iter([ModelError("503")])
    agent = talker(call("nothing"), lambda _: next(replies, "yes"))
    for limit, trials in ((0.06, 1), (0.06, 1), (0.12, 3)):  # 0.05 for each trial, and 0.01 for the retry
        job = await run_job(tasks, agent, tmp_path, concurrency=1, max_cost=limit)
        assert len(job.trials) == trials
    assert figures_of(job.summary())["Score"] == "1.000 (partial)"
    assert list(alerts_on(job)) == [
        "The job stopped at its cost limit of $0.1200.",
        "The scores are partial: 9 of 12 trials have yet to run.",
    ]


async def test_a_cost_limit_stops_a_job_whose_cost_is_unknown(tmp_path):
    agent = Agent(ScriptedClient(["yes"]), "unpriced", tools=[])
    job = await run_job(SUMS, agent, tmp_path, concurrency=1, max_cost=5)
    assert (job.missing, "cost is unknown" in job.stopped[0]) == (2, True)


async def test_too_many_errors_stop_a_job(tmp_path):
    agent = talker(by_task(**dict.fromkeys("bdfh", ModelError("503"))))
    job = await run_job(MANY[:8], agent, tmp_path, concurrency=1, retries=0, max_error_rate=0.25)
    assert (job.summary().errors, job.missing, "limit of 25%" in job.stopped[0]) == (3, 2, True)


async def test_a_sample_depends_on_its_seed_alone_and_can_grow(tmp_path):
    def drawn(tasks, seed):
        return frozenset(task.id for task in sample_tasks(tasks, 4, seed))

    assert drawn(MANY, 1) == drawn(MANY[::-1], 1)
    assert set().union(*(drawn(MANY, seed) for seed in range(20))) == {task.id for task in MANY}
    await run_job(MANY, talker("yes"), tmp_path, sample=2, seed=1)
    job = await run_job(MANY, agent := talker("yes"), tmp_path, sample=4, seed=1)
    assert ({trial.task for trial in job.trials}, len(agent.client.requests)) == (drawn(MANY, 1), 2)
    assert list(alerts_on(job)) == ["The tasks are a sample: 4 of 12, with the seed 1."]


async def test_a_rerun_keeps_and_shows_what_it_replaced(tmp_path):
    await run_job(SUMS[:2], talker(by_task(b="no")), tmp_path)
    with pytest.raises(SetupError, match="No stored trial matches 'z'"):
        await run_job(SUMS[:2], talker("yes"), tmp_path, rerun="z")
    job = await run_job(SUMS[:2], talker(ModelError("503")), tmp_path, rerun="status=failed", retries=0)
    assert job.summary().mean_reward == 0.5  # an error does not take the failure out of the score
    job = await run_job(SUMS[:2], talker("yes"), tmp_path)
    summary, [first] = job.summary(), job.trials[1].replaced
    assert (summary.mean_reward, summary.mean_before_reruns, summary.rerun) == (1, 0.5, 1)
    assert (summary.usage.calls, figures_of(summary)["Before reruns"]) == (3, "0.500")
    assert list(RunBundle.open(tmp_path / first.path).events())[-1].answer == first.answer == "no"
    assert f"{first.path}/report.html" in job.write_report().read_text()
    assert "another try" in compare(job, job).warnings[0]


async def test_the_bundle_of_a_retried_attempt_is_kept(tmp_path):
    replies = iter([ModelError("first"), ModelError("second")])
    [trial] = (await run_job(SUMS[0], talker(lambda _: next(replies, "yes")), tmp_path)).trials
    errors = [json.loads((tmp_path / path / "trial.json").read_text())["error"] for path in trial.attempts]
    assert errors == ["ModelError: first", "ModelError: second"]
    assert RunBundle.open(tmp_path / trial.attempts[0]).manifest.status == "error"


async def test_the_timeout_factor_scales_the_agents_time_and_may_not_change(tmp_path):
    job = SUMS[0], talker(lambda _: anyio.sleep_forever()), tmp_path
    [trial] = (await run_job(*job, timeout=1000, timeout_factor=0.0001)).trials
    assert trial.cause == "timeout"
    with pytest.raises(SetupError, match="timeout_factor was"):
        await run_job(*job, timeout=1000)
