from roundpen import ModelError
from roundpen.bench import Question, compare, run_job
from tests.bench.talkers import by_task, talker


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
