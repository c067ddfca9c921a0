import csv
import json
import shutil

import anyio
import pytest

from roundpen import Agent, Budget, LocalCodeExecToolProvider, ModelError, SetupError, Usage
from roundpen.bench import CommandAgent, Question, compare, load_job, run_job
from roundpen.runs.bundle import RunBundle
from roundpen.testing import ScriptedClient, call
from tests.support.model_server import ModelServer

SUMS = [Question(name, f"Say {name}.", "yes") for name in "abc"]


def talker(*script, name="talker", slug="m", **options):
    usage = Usage(input_tokens=10, calls=1, cost=0.01)
    return Agent(ScriptedClient(script, model_slug=slug, usage=usage), name, **{"tools": [], **options})


def by_task(**lines):
    return lambda request: lines.get(request.messages[1].content[4], "yes")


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


async def test_a_wrong_answer_a_spent_agent_and_a_failure_of_infrastructure_are_told_apart(tmp_path):
    async def dawdle():
        await anyio.sleep(60)

    def reply(request):
        return {"a": "yes", "b": "no", "c": ModelError("503"), "e": call("nothing")}.get(
            request.messages[1].content[4]
        ) or dawdle()

    tasks = [Question(name, f"Say {name}.", "yes") for name in "abcde"]
    job = await run_job(tasks, talker(*[reply] * 9), tmp_path, retries=1, timeout=2)
    assert [(each.status, each.ending, each.phase, len(each.retried)) for each in job.trials] == [
        ("passed", "finished", None, 0),
        ("failed", "finished", None, 0),
        ("error", None, "agent", 1),
        ("failed", "timeout", None, 0),
        ("failed", "error", None, 0),
    ]
    assert (job.summary().mean_reward, job.summary().mean_with_errors) == (0.25, 0.2)


async def test_a_retry_that_works_counts_once_and_what_came_before_is_still_paid_for(tmp_path):
    second_turns = iter([ModelError("503"), "yes"])
    [trial] = (await run_job(SUMS[0], talker(call("nothing"), lambda _: next(second_turns)), tmp_path)).trials
    assert (trial.status, trial.retried) == ("passed", ("agent: ModelError: 503",))
    assert load_job(tmp_path).summary().usage.calls == 3


async def test_an_agent_out_of_budget_is_graded_on_its_files_by_a_python_scorer(tmp_path, questions):
    (tmp_path / "checks.py").write_text(
        "def share(answer, expected, outputs):\n    return len((outputs / 'out').read_text()) / int(expected)\n"
        "def broken(answer, expected, outputs):\n    return float('nan')\n"
    )
    path = questions(
        *({"prompt": "Write.", "answer": 4, "scorer": f"checks.py:{name}"} for name in ("share", "broken"))
    )
    agent = talker(*[call("shell", command="printf abc >out")] * 3, budget=Budget(tokens=20), tools=None)
    first, second = (await run_job(path, agent, tmp_path / "job", retries=0)).trials
    assert (first.ending, first.status, first.reward) == ("budget_exceeded", "failed", 0.75)
    assert (second.status, second.phase) == ("error", "verify")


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


async def test_an_input_file_may_move_but_not_change(tmp_path):
    for folder, text in (("first", "1"), ("moved", "1"), ("changed", "2")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "n.txt").write_text(text)

    async def run(folder):
        return await run_job(
            Question("q", "?", "1", files=[tmp_path / folder / "n.txt"]), "nop", tmp_path / "job"
        )

    assert (await run("first")).trials == (await run("moved")).trials
    with pytest.raises(SetupError, match="the task q has changed"):
        await run("changed")


async def test_a_job_can_gain_tasks_agents_and_epochs(tmp_path):
    await run_job(SUMS[:1], talker("yes"), tmp_path)
    job = await run_job(SUMS, [agent := talker("yes"), talker("no", name="other")], tmp_path, epochs=2)
    assert (len(job.trials), len(agent.client.requests)) == (12, 5)


async def test_no_more_trials_run_at_once_than_asked(tmp_path):
    running, counts, full = set(), [], anyio.Event()

    async def reply(request):
        running.add(id(request))
        counts.append(len(running))
        if len(running) == 2:
            full.set()
        await full.wait()
        await anyio.sleep(0.05)
        running.remove(id(request))
        return "yes"

    await run_job(SUMS, talker(reply), tmp_path, epochs=2, concurrency=2)
    assert max(counts) == 2


async def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    async def reply(request):
        with pytest.raises(SetupError, match="Another process is running"):
            await run_job(SUMS[0], agent, tmp_path / "job")
        return "yes"

    agent = talker(reply)
    assert (await run_job(SUMS[0], agent, tmp_path / "job")).summary().passed == 1
    with pytest.raises(SetupError, match="holds other files"):
        await run_job(SUMS, "nop", tmp_path)


async def test_names_and_answers_stay_text_in_paths_the_spreadsheet_and_the_page(tmp_path):
    names = ["../../up", "=cmd()", "<script>", "A", "a"]
    tasks = [Question(name, "?", "yes") for name in names]
    job = await run_job(tasks, talker("@x[1];=2+2\x1b[0m"), tmp_path / "job")
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
    assert len({trial.path.lower() for trial in job.trials}) == 5
    with (job.path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["task"], row["answer"], row["cost"]) == ("'=cmd()", "'@x[1];'=2+2\\x1b[0m", "0.01")
    assert json.loads((job.path / "results.jsonl").read_text().splitlines()[1])["task"] == "=cmd()"
    page = job.write_report().read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, "Score against cost" in page) == (False, True, True)


async def test_a_commands_key_reaches_it_and_no_record(tmp_path, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-0123456789")
    job = await run_job(SUMS[0], CommandAgent("echo ${#THEIR_KEY} $THEIR_KEY", env=["THEIR_KEY"]), tmp_path)
    assert job.trials[0].answer == "13 $THEIR_KEY"
    assert not any(b"sk-0123" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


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


async def test_no_answer_is_wrong_even_where_the_scorer_could_not_read_it(tmp_path):
    question = Question("q", "?", "4", scorer=lambda answer, expected: float(answer) == float(expected))
    job = await run_job(question, talker(call("nothing"), max_turns=1), tmp_path)
    assert (job.trials[0].status, job.trials[0].ending) == ("failed", "max_turns")


@pytest.mark.parametrize("damage", [{"agents": {}}, {"tasks": {}}, {"epochs": -1}])
async def test_a_plan_with_no_trials_is_called_damaged(tmp_path, damage):
    job = await run_job(SUMS[0], talker("yes"), tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(job.plan.model_dump() | damage))
    with pytest.raises(SetupError, match="is damaged"):
        load_job(tmp_path)


async def test_a_comparison_pairs_only_what_both_jobs_graded_alike(tmp_path):
    def tasks(last):
        return [Question(name, f"Say {name}.", "yes") for name in "abcde"] + [Question("f", last, "yes")]

    first = await run_job(tasks("Say f."), talker(by_task(a="no", b="no")), tmp_path / "1")
    await run_job(tasks("Say f!"), talker(by_task(c="no", e=ModelError("503"))), tmp_path / "2", retries=0)
    found = compare(first, tmp_path / "2")
    assert (found.tasks, found.first_mean, found.second_mean, found.difference) == (4, 0.5, 0.75, 0.25)
    assert (found.better, found.worse) == ({"a": (0, 1), "b": (0, 1)}, {"c": (1, 0)})
    assert found.left_out == {"e": "not graded in both", "f": "changed between the jobs"}
    assert found.interval[0] < 0 < found.interval[1]
