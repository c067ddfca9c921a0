"""Tasks with several steps."""

import itertools

import pytest

from roundpen import Agent
from roundpen.bench import CommandAgent, load_tasks, run_job
from roundpen.bench.digests import FileDigests
from roundpen.bench.tasks.harbor.steps import combine
from roundpen.testing import ScriptedClient, call
from tests.support.docker import non_root_image

docker = pytest.mark.docker


def step_files(name, *, test="true", solve=None):
    verdict = f"#!/bin/bash\nif {test}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"
    files = {
        "instruction.md": name,
        "tests/test.sh": verdict,
        "solution/solve.sh": solve and f"#!/bin/sh\n{solve}",
    }
    return {f"steps/{name}/{path}": text for path, text in files.items() if text}


def test_each_key_has_its_own_mean_over_all_the_steps():
    graded = [{"reward": 1, "style": 0.5}, {"reward": 1}]
    assert combine(graded, 4, "mean") == {"reward": 0.5, "style": 0.125}
    assert combine(graded, 2, "final") == {"reward": 1}
    assert combine(graded, 3, "final") == {"reward": 0, "style": 0}


@pytest.mark.parametrize("strategy", ["mean", "final"])
def test_ending_a_run_early_never_raises_its_reward(strategy):
    for rewards in itertools.product([0, 0.5, 1], repeat=3):
        whole = [{"reward": reward} for reward in rewards]
        assert all(
            combine(whole[:n], 3, strategy)["reward"] <= combine(whole, 3, strategy)["reward"] for n in (1, 2)
        )


async def test_steps_are_part_of_a_digest_only_where_a_task_has_them(harbor_task):
    async def digests(toml):
        for test in ("true", "false"):
            [task] = load_tasks(
                harbor_task(toml=toml, image=lambda: "Unused", files=step_files("a", test=test))
            )
            yield await task.digest(FileDigests())

    assert len({each async for each in digests('steps = [{name = "a"}]')}) == 2
    assert len({each async for each in digests("")}) == 1


@docker
async def test_steps_share_a_container_and_not_a_conversation_a_shell_or_tests(harbor_task, tmp_path):
    task = harbor_task(
        image=non_root_image,
        toml="""artifacts = ["/app/seen"]
            verifier = {env = {A = "task", B = "task"}}
            [[steps]]
            name = "one"
            [[steps]]
            name = "two"
            agent = {user = "root"}
            verifier = {env = {B = "step"}, environment_mode = "separate"}
            healthcheck = {command = "test -e ready"}""",
        files={
            **step_files("one", test="[ -e first ] && [ -e /tests/shared ]", solve="touch first"),
            **step_files("two", test='[ "$A $B $(cat seen)" = "task step root" ]', solve="whoami >seen"),
            "steps/two/workdir/setup.sh": "[ -e first ] && touch ready",
            "tests/shared": "",
        },
    )
    look = (
        "echo $(whoami) $LEAK $(ls /tests 2>/dev/null) $(ls /logs/verifier) >seen; touch first; export LEAK=1"
    )
    client = ScriptedClient([call("shell", command=look), "Done."])
    job = await run_job(task, ["oracle", "nop", Agent(client, "model")], tmp_path / "job", retries=0)
    trials = {trial.agent: trial for trial in job.trials}
    assert {name: (trial.error, trial.reward) for name, trial in trials.items()} == (
        {"oracle": (None, 1), "nop": (None, 0), "model": (None, 1)}
    )
    assert "The setup.sh of two exited with 1" in trials["nop"].reason
    assert [[each.content for each in request.messages[1:2]] for request in client.requests[::2]] == [
        ["one"],
        ["two"],
    ]
    assert (job.path / trials["model"].path / "steps/one/collected/app/seen").read_text() == "app\n"


@docker
async def test_a_step_that_is_never_graded_counts_as_failed(harbor_task, tmp_path):
    task = harbor_task(
        toml='steps = [{name = "one"}, {name = "two", min_reward = 1}, {name = "three"}, {name = "four"}]',
        files=step_files("one") | step_files("two", test="false") | step_files("three") | step_files("four"),
    )
    wreck = CommandAgent('[ "$ROUNDPEN_TASK" = one ] || { rm -rf /logs; touch /logs; }', name="wreck")
    job = await run_job(task, ["nop", wreck], tmp_path / "job")
    assert [(trial.reward, trial.cause, len(trial.steps), trial.retried) for trial in job.trials] == [
        (0.25, "failed_tests", 2, ()),
        (0.25, "broke_grading", 2, ()),
    ]
    assert job.trials[0].reason.endswith("counted as failed: three, four.")


@docker
async def test_wrecking_a_step_does_not_escape_its_penalty(harbor_task, tmp_path):
    penalty = {"steps/two/tests/test.sh": "#!/bin/sh\necho -1 >/logs/verifier/reward.txt"}
    task = harbor_task(
        toml='steps = [{name = "one"}, {name = "two"}]', files=step_files("one") | step_files("two") | penalty
    )
    wreck = CommandAgent('[ "$ROUNDPEN_TASK" = one ] || { rm -rf /logs; touch /logs; }')
    [trial] = (await run_job(task, wreck, tmp_path / "job")).trials
    assert (trial.reward, trial.cause) == (0, "broke_grading")
