"""Several rewards, scores by metadata and failures by cause, in each view."""

import csv
import json
import re

import pytest
from rich.console import Console

from roundpen import SetupError
from roundpen.bench import Question, load_job, run_job
from roundpen.bench.base import Grade
from roundpen.bench.results.views.console import render_summary
from roundpen.bench.results.views.tables import as_json
from roundpen.testing import call
from tests.bench.talkers import SUMS, by_task, talker


class Rewarded(Question):
    async def regrade(self, answer, context):
        return Grade(None, "shared", json.loads(answer))


def printed(job):
    console = Console(width=120)
    with console.capture() as capture:
        console.print(*render_summary(job), sep="\n")
    return capture.get()


def rows_of(job):
    with (job.path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


async def test_rewards_are_never_blended_and_one_can_be_chosen_afterwards(tmp_path):
    tasks = [Rewarded(each.id, each.prompt, "-") for each in SUMS]
    agent = talker(
        by_task(a='{"correct": 0, "seconds": 42}', b='{"correct": 1, "seconds": 3}', c='{"correct": 1}')
    )
    job = await run_job(tasks, agent, tmp_path)
    assert (job.summary().mean_reward, job.summary().rewards) == (None, {"correct": 2 / 3, "seconds": 15})
    assert re.search(r"Mean of seconds +15\.000.*--reward-key", printed(job), re.DOTALL)
    assert [row["rewards.seconds"] for row in rows_of(job)] == ["42.0", "3.0", ""]
    job = await run_job(tasks, agent, tmp_path, reward_key="correct")
    assert [trial.status for trial in load_job(tmp_path).trials] == ["failed", "passed", "passed"]
    assert (job.summary().mean_reward, len(agent.client.requests)) == (2 / 3, 3)


@pytest.mark.parametrize(
    ("stored", "status", "mean"),
    [
        ({"reward": 21, "rewards": {"correct": 0, "seconds": 42}}, "unscored", None),
        ({"status": "error", "reward": None, "phase": "verify", "error": "No reward."}, "error", 0.5),
        ({"status": "error", "reward": None, "phase": "agent", "error": "503"}, "error", 1),
    ],
)
async def test_the_trials_of_an_older_release_are_scored_by_todays_rules(tmp_path, stored, status, mean):
    job = await run_job(SUMS[:2], talker("yes"), tmp_path)
    file = tmp_path / job.trials[0].path / "trial.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | stored))
    job = load_job(tmp_path)
    assert (job.trials[0].status, job.summary().mean_reward) == (status, mean)


async def test_each_view_has_scores_by_metadata_and_failures_by_cause(tmp_path):
    levels = {"a": 10, "b": 10, "c": "[/b]<i>", "d": 2, "e": None}
    tasks = [
        Question(name, f"Say {name}.", 7, scorer="numeric", metadata={"Level": level, "=notes": name})
        for name, level in levels.items()
    ]
    agent = talker(by_task(a="7", b="8", c="many", d=call("nothing"), e="7"), max_turns=1)
    job = await run_job(tasks, agent, tmp_path)
    by_level = {value: each.mean_reward for value, each in job.summary_by("level").items()}
    assert list(by_level.items()) == [("2", 0), ("10", 0.5), ("[/b]<i>", 0), ("(none)", 1)]
    assert job.summary().causes == {"wrong_value": 1, "wrong_form": 1, "max_turns": 1}
    for view in (printed(job), job.write_report().read_text()):
        assert all(
            text in view for text in ("Score by Level", "0.500 (2 tasks)", "out of turns", "wrong form")
        )
        assert "Score by =notes" not in view
    assert as_json(job)["agents"]["talker"]["by_metadata"]["Level"]["10"]["mean_reward"] == 0.5
    row = rows_of(job)[1]
    assert (row["cause"], row["metadata.Level"], row["metadata.=notes"]) == ("wrong_value", "10", "b")
    with pytest.raises(SetupError, match="They have Level, =notes"):
        await run_job(tasks, agent, tmp_path, group_by="levle")


async def test_a_redacted_job_stores_only_the_metadata_that_is_asked_for(tmp_path):
    question = Question("q", "?", "yes", metadata={"customer": "private-word", "level": "easy"})
    job = await run_job(question, talker("yes", redaction="strict"), tmp_path, group_by="level")
    assert list(job.summary_by("level")) == ["easy"]
    assert not any(b"private-word" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
