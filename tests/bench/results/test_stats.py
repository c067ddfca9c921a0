import random
from statistics import fmean

import pytest

from roundpen import Usage
from roundpen.bench import Trial
from roundpen.bench.results.stats import difference_interval, mean_interval, summarise


def trials(**rewards):
    def trial(task, epoch, reward):
        status = "error" if reward is None else "passed" if reward >= 1 else "failed"
        facts = {"phase": "agent"} if reward is None else {"reward": reward}
        usage = Usage(input_tokens=10, calls=1, cost=0.5)
        return Trial(task=task, agent="a", epoch=epoch, status=status, usage=usage, **facts)

    return [trial(task, *each) for task, values in rewards.items() for each in enumerate(values, 1)]


def test_each_task_weighs_the_same_and_errors_are_counted_apart():
    summary = summarise(trials(a=[1, 1, 1], b=[0, None, None], c=[None] * 3))
    assert (summary.trials, summary.passed, summary.failed, summary.errors, summary.tasks) == (9, 3, 1, 5, 2)
    assert (summary.mean_reward, summary.mean_with_errors) == (0.5, pytest.approx(1 / 3))
    assert (summary.errors_by_phase, summary.usage.input_tokens, summary.usage.cost) == (
        {"agent": 5},
        90,
        4.5,
    )


def test_with_nothing_graded_there_is_no_score():
    summary = summarise(trials(a=[None]))
    assert (summary.mean_reward, summary.interval, summary.pass_at) == (None, None, {})


def test_pass_at_k_is_the_chance_of_one_pass_in_k_tries():
    assert summarise(trials(a=[1, 0, 0, 0], b=[0] * 4)).pass_at == {1: 0.125, 2: 0.25, 4: 0.5}


@pytest.mark.parametrize(("passed", "tasks", "expected"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_single_passes_and_failures_get_wilsons_interval(passed, tasks, expected):
    assert mean_interval([[1]] * passed + [[0]] * (tasks - passed)) == pytest.approx(expected, abs=1e-4)


def test_repeats_that_only_agree_with_each_other_do_not_narrow_the_interval():
    assert mean_interval([[1] * 50, [0] * 50] * 5) == pytest.approx(mean_interval([[1], [0]] * 5))


@pytest.mark.parametrize(("values", "margin"), [([2, 4], 12.706), ([2, 3, 4, 5, 6], 2.776 * 0.5**0.5)])
def test_rewards_outside_0_to_1_get_students_interval(values, margin):
    expected = (fmean(values) - margin, fmean(values) + margin)
    assert mean_interval([[value] for value in values]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("tasks", "epochs", "shape"), [(10, 1, (1, 1)), (10, 5, (0.3, 0.9)), (31, 4, (6, 2))]
)
def test_intervals_hold_the_truth_about_95_times_in_100(tasks, epochs, shape):
    rng, truth, hits, paired_hits = random.Random(1), shape[0] / sum(shape), 0, 0
    for _ in range(400):
        chances = [rng.betavariate(*shape) for _ in range(tasks)]
        first, second = ([[rng.random() < p * k for _ in range(epochs)] for p in chances] for k in (1, 0.7))
        low, high = mean_interval(first)
        hits += low <= truth <= high
        low, high = difference_interval(list(zip(map(fmean, first), map(fmean, second), strict=True)))
        paired_hits += low <= -0.3 * truth <= high
    assert 0.92 <= hits / 400 < 0.995
    assert paired_hits / 400 >= 0.92


def test_pairing_finds_a_difference_that_two_intervals_would_hide():
    pairs = [(1, 1)] * 20 + [(0, 0)] * 20 + [(0, 1)] * 8
    first, second = (mean_interval([[pair[side]] for pair in pairs]) for side in (0, 1))
    assert first[1] > second[0]
    assert difference_interval(pairs)[0] > 0
