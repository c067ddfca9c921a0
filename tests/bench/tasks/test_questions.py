import pytest

from roundpen import Budget, SetupError
from roundpen.bench import CommandAgent, Question, run_job
from roundpen.testing import call
from tests.bench.talkers import talker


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


async def test_no_answer_is_wrong_even_where_the_scorer_could_not_read_it(tmp_path):
    question = Question("q", "?", "4", scorer=lambda answer, expected: float(answer) == float(expected))
    job = await run_job(question, talker(call("nothing"), max_turns=1), tmp_path)
    assert (job.trials[0].status, job.trials[0].ending) == ("failed", "max_turns")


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


async def test_a_stored_trial_can_be_graded_again_with_no_solver(tmp_path):
    def agrees(answer, expected, outputs):
        return answer == expected == (outputs / "out").read_text()

    command = CommandAgent("printf 42 | tee out")
    [trial] = (await run_job(Question("q", "?", "41", scorer=agrees), command, tmp_path)).trials
    grade = await Question("q", "?", "42", scorer=agrees).grade(trial.answer, tmp_path / trial.path)
    assert (trial.reward, grade.reward) == (0, 1)
