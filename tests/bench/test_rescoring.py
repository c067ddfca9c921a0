import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from roundpen import SetupError
from roundpen.bench import CommandAgent, Judge, Question, load_job, load_tasks, rescore, run_job
from roundpen.testing import ScriptedClient
from tests.bench.talkers import SUMS, talker
from tests.support.model_server import ModelServer

SAMPLES = Path(__file__).parents[1] / "version_1/samples"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_whole_answer_is_graded_again_and_the_old_job_is_untouched(tmp_path):
    answer = f"{'x' * 5000} needle {'x' * 5000}"
    old = await run_job(Question("q", "?", "hay"), talker(answer), tmp_path / "old")
    before, question = contents(old.path), Question("q", "?", "needle", scorer="regex")
    [trial] = (await rescore(old, question, tmp_path / "new")).trials
    assert (trial.status, trial.expected, trial.usage) == ("passed", "needle", old.trials[0].usage)
    assert contents(old.path) == before
    assert (await run_job(question, talker(), tmp_path / "new")).trials == [trial]


async def test_the_score_before_a_rerun_is_by_the_new_labels_too(tmp_path):
    await run_job(Question("q", "?", "Rome"), talker("Paris"), tmp_path / "old")
    old = await run_job(Question("q", "?", "Rome"), talker("Rome"), tmp_path / "old", rerun="q")
    new = await rescore(old, Question("q", "?", "Paris"), tmp_path / "new")
    assert (new.summary().mean_reward, new.summary().mean_before_reruns) == (0, 1)
    assert f"{new.trials[0].replaced[0].path}/report.html" in new.write_report().read_text()


async def test_a_trial_that_cannot_be_graded_says_why_and_counts_as_0(tmp_path):
    agents = [talker(*["yes"] * 3), talker(*["yes"] * 3, name="private", redaction="strict")]
    old = await run_job(SUMS, agents, tmp_path / "old")
    tasks = [SUMS[0], replace(SUMS[1], prompt="Say no.")]
    new = await rescore(old, tasks, tmp_path / "new")
    assert [trial.error for trial in new.trials if trial.agent == "talker"] == [
        None,
        "The prompt has changed since it was answered.",
        "Its task is not among those given.",
    ]
    assert "redacted" in new.trials[1].error
    assert [new.summary(agent).mean_reward for agent in new.agents] == [pytest.approx(1 / 3), None]


async def test_outputs_are_graded_unless_they_or_the_inputs_have_changed(tmp_path):
    def reads(answer, expected, outputs):
        return (outputs / "out").read_text() == expected

    async def errors(name, question):
        return [
            trial.error or trial.reward for trial in (await rescore(old, question, tmp_path / name)).trials
        ]

    (tmp_path / "data/sub").mkdir(parents=True)
    (tmp_path / "data/sub/n").write_text("7")
    question = Question("q", "?", "7", files=[tmp_path / "data"])
    old = await run_job(
        question, [CommandAgent("cp data/sub/n out"), talker("7", tools=None)], tmp_path / "old"
    )
    assert await errors("same", question) == [0, 1]
    assert (await errors("outputs", replace(question, scorer=reads)))[0] == 1
    (old.path / old.trials[0].path / "artifacts/out").unlink()
    assert "out is missing" in (await errors("lost", replace(question, scorer=reads)))[0]
    (tmp_path / "data/sub/n").write_text("8")
    assert "input files have changed" in (await errors("changed", question))[1]


async def test_the_same_call_again_asks_the_judge_only_for_what_is_missing(tmp_path):
    old = await run_job(SUMS[:2], talker("no", "no"), tmp_path / "old")
    replies = iter(["GRADE: C", "?", "?", "?", "GRADE: C"])
    judge = Judge(ScriptedClient([lambda request: next(replies)]))
    tasks = [replace(task, scorer=judge) for task in SUMS]
    scores = [
        (await rescore(old, tasks, tmp_path / "new", concurrency=1)).summary().mean_reward for _ in range(2)
    ]
    assert scores == [0.5, 1]


async def test_the_new_job_may_not_be_the_old_one_or_another(tmp_path):
    old, other = [await run_job(SUMS[0], talker("yes"), tmp_path / name) for name in ("old", "other")]
    for folder in (old.path, old.path / "trials/new", other.path):
        with pytest.raises(SetupError, match="Choose a new folder"):
            await rescore(old, SUMS, folder)
    with pytest.raises(SetupError, match="none of these tasks"):
        await rescore(old, SUMS[1], tmp_path / "new")


async def test_the_first_releases_jobs_are_graded_again(tmp_path, harbor_task):
    [question] = load_tasks(SAMPLES / "questions.csv")
    new = await rescore(SAMPLES / "job", replace(question, answer="11"), tmp_path / "new")
    assert [trial.cause for trial in new.trials] == ["max_turns", *["wrong_value"] * 3]
    new = await rescore(SAMPLES / "job", harbor_task("total", image=lambda: "any"), tmp_path / "harbor")
    assert all("Harbor" in trial.error and trial.score == 0 for trial in new.trials)


def test_the_command_grades_with_a_judge_and_prints_json(roundpen, tmp_path):
    shutil.copytree(SAMPLES / "job", tmp_path / "old")
    (tmp_path / "old/trials/command/total/1/events.jsonl").write_text("")
    with ModelServer(default="It agrees.\nGRADE: C") as server:
        judge = ["--scorer", "judge", "--judge-model", "j", "--base-url", server.url]
        done = roundpen("rescore", "old", SAMPLES / "questions.csv", "-o", "new", "--json", *judge)
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"], result["errors"], result["mean_reward"]) == (1, 2, 1, 0.5)
    assert "does not hold the end of the run" in " ".join(done.stderr.split())
    assert sum(trial.grading_usage.calls for trial in load_job(tmp_path / "new").trials) == 2
