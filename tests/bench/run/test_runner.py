import shutil

import anyio
import pytest

from roundpen import LocalCodeExecToolProvider, ModelError, SetupError
from roundpen.bench import CommandAgent, Question, load_job, run_job
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.bench.talkers import SUMS, by_task, talker
from tests.support.waiting import until


async def test_each_trial_has_a_fresh_sandbox_with_its_inputs_and_is_a_run_bundle(tmp_path):
    (tmp_path / "n.txt").write_text("41")
    question = Question("q", "Add one.", "42", files=[tmp_path / "n.txt"], scorer="numeric")
    add = call("shell", command="echo $(($(cat n.txt) + 1)) >n.txt; cat n.txt")
    agent = talker(add, lambda request: request.messages[-1].content, tools=[LocalCodeExecToolProvider()])
    command = CommandAgent('test "$(cat)" = "$ROUNDPEN_TASK" && echo 42 | tee n.txt')
    job = await run_job(question, [agent, command, "oracle", "nop"], tmp_path / "job", epochs=2)
    assert [job.summary(name).mean_reward for name in job.agents] == [1, 1, 1, 0]
    bundles = [RunBundle.open(job.path / trial.path) for trial in job.trials[:4]]
    assert [[file.read_text() for file in each.artifacts.values()] for each in bundles] == [["42\n"]] * 2 + [
        []
    ] * 2
    assert {[*each.events()][-1].type for each in bundles} == {"run_finished"}


async def test_a_wrong_answer_a_stuck_agent_and_a_failure_of_infrastructure_are_told_apart(tmp_path):
    reply = by_task(b="no", c=ModelError("503"), d=call("nothing"))
    tasks = [Question(name, f"Say {name}.", "yes") for name in "abcd"]
    job = await run_job(tasks, talker(*[reply] * 9), tmp_path, retries=1)
    assert [(each.status, each.ending, each.phase, len(each.retried)) for each in job.trials] == [
        ("passed", "finished", None, 0),
        ("failed", "finished", None, 0),
        ("error", None, "agent", 1),
        ("failed", "error", None, 0),
    ]
    assert (job.summary().mean_reward, job.summary().mean_with_errors) == (1 / 3, 1 / 4)


async def test_an_agent_out_of_time_is_graded_and_not_retried(tmp_path):
    [trial] = (await run_job(SUMS[0], talker(lambda _: anyio.sleep_forever()), tmp_path, timeout=0.1)).trials
    assert (trial.status, trial.ending, trial.retried) == ("failed", "timeout", ())


async def test_a_retry_that_works_counts_once_and_what_came_before_is_still_paid_for(tmp_path):
    second_turns = iter([ModelError("503"), "yes"])
    [trial] = (await run_job(SUMS[0], talker(call("nothing"), lambda _: next(second_turns)), tmp_path)).trials
    assert (trial.status, trial.retried) == ("passed", ("agent: ModelError: 503",))
    assert load_job(tmp_path).summary().usage.calls == 3


async def test_running_again_does_only_what_is_missing_damaged_or_errored(tmp_path):
    tasks = [Question(name, f"Say {name}.", "yes") for name in "abcdef"]
    job = await run_job(tasks, talker(by_task(b="no", c=ModelError("503"))), tmp_path, retries=0)
    folders = {trial.task: tmp_path / trial.path for trial in job.trials}
    (folders["d"] / "trial.json").write_text('{"task": "d"')
    (folders["e"] / "manifest.json").write_text("")
    shutil.rmtree(folders["f"])
    job = await run_job(tasks, again := talker("yes"), tmp_path, concurrency=1)
    assert [request.messages[1].content[4] for request in again.client.requests] == ["c", "d", "e", "f"]
    assert [trial.reward for trial in job.trials] == [1, 0, 1, 1, 1, 1]
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"agents": talker("yes", slug="other")}, 'model.name was "m", and is "other"'),
        ({"agents": talker("yes", system_prompt="Hm.")}, "system_prompt was null"),
        ({"agents": "nop"}, "it has the agent talker"),
        ({"tasks": [Question("a", "Say a.", "no"), *SUMS[1:]]}, "the task a has changed"),
        ({"tasks": SUMS[1:]}, "its task a is left out"),
        ({"timeout": 5}, "timeout was null"),
    ],
)
async def test_a_changed_job_is_refused_and_left_as_it_was(tmp_path, change, cause):
    same = {"tasks": SUMS, "agents": talker("yes"), "job_dir": tmp_path}
    job = await run_job(**same)
    with pytest.raises(SetupError, match=cause):
        await run_job(**same | change)
    assert (load_job(tmp_path).plan, load_job(tmp_path).trials) == (job.plan, job.trials)


async def test_a_job_can_gain_tasks_agents_and_epochs(tmp_path):
    await run_job(SUMS[:1], talker("yes"), tmp_path)
    job = await run_job(SUMS, [agent := talker("yes"), talker("no", name="other")], tmp_path, epochs=2)
    assert (len(job.trials), len(agent.client.requests)) == (12, 5)


async def test_as_many_trials_run_at_once_as_asked_and_no_more(tmp_path):
    """The first trial waits for all the others, so they have to share the one place that is left."""
    attempts_in_progress, ended = [], []

    async def reply(request):
        attempts_in_progress.append(len(list((tmp_path / ".partial").iterdir())))
        if len(attempts_in_progress) == 1:
            await until(lambda: len(ended) == 5)
        return "yes"

    job = await run_job(
        SUMS, talker(reply), tmp_path, epochs=2, concurrency=2, retries=0, on_trial=ended.append
    )
    assert (job.summary().passed, max(attempts_in_progress)) == (6, 2)


async def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    async def reply(request):
        with pytest.raises(SetupError, match="Another process is running"):
            await run_job(SUMS[0], agent, tmp_path / "job")
        return "yes"

    agent = talker(reply)
    assert (await run_job(SUMS[0], agent, tmp_path / "job")).summary().passed == 1
    with pytest.raises(SetupError, match="holds other files"):
        await run_job(SUMS, "nop", tmp_path)
