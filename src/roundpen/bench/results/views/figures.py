"""The figures and notes that the terminal and the page both show."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.labels import group_tasks, keys_in
from roundpen.bench.results.stats import Summary
from roundpen.bench.results.trial import FORFEIT, Trial
from roundpen.report.pages import counted, format_cost, format_duration

GRADINGS = {
    "host": "on the host",
    "separate": "in a separate sandbox",
    "judge": "by a model as judge",
    "strict": "strictly, with the agent's processes ended",
    "shared": "beside the agent's processes, which is weaker: they can forge a reward",
    FORFEIT: "as giving up, since the agent left nothing that could be graded",
}
#: The causes whose own names do not read well. Any other is shown as its name, with spaces.
CAUSES = {
    "max_turns": "out of turns",
    "budget_exceeded": "out of budget",
    "broke_sandbox": "broke its sandbox",
    "broke_grading": "broke the grading",
    "setup": "set-up error",
    "infrastructure": "infrastructure error",
}
#: A key of the metadata with more values than this is not shown unasked.
MOST_GROUPS = 100


@dataclass(frozen=True)
class Breakdown:
    """A table with a column for each agent. `rows` has the cells by the row's heading."""

    title: str
    rows: dict[str, list[str]]


def figures_of(summary: Summary) -> dict[str, str]:
    """Format an agent's statistics for a table, by their headings."""
    usage, interval = summary.usage, summary.interval
    pass_at = summary.pass_at if len(summary.pass_at) > 1 else {}
    rewards = summary.rewards if summary.rewards.keys() != {"reward"} else {}
    return {
        "Score": _format_score(summary.mean_reward) + " (partial)" * bool(summary.missing and summary.tasks),
        "95% interval": f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "-",
        **({"Before reruns": _format_score(summary.mean_before_reruns)} if summary.rerun else {}),
        **{f"Mean of {name}": _format_score(mean) for name, mean in rewards.items()},
        "Passed": "-" if summary.unscored else f"{summary.passed}/{summary.trials - summary.left_out}",
        "Errors": f"{summary.errors}/{summary.trials}",
        **{f"pass@{k}": _format_score(chance) for k, chance in pass_at.items()},
        "Tokens": f"{usage.total_tokens:,}",
        "Cost": format_cost(usage.cost) if usage.calls else "-",
        **({"Judge's cost": format_cost(summary.grading_usage.cost)} if summary.grading_usage.calls else {}),
        "Time": format_duration(summary.seconds),
    }


def headings_of(figures: Mapping[str, Mapping[str, str]]) -> list[str]:
    """Merge the headings of several agents' figures, keeping the order of each."""
    merged: list[str] = []
    for own in figures.values():
        place = 0
        for heading in own:
            if heading not in merged:
                merged.insert(place, heading)
            place = merged.index(heading) + 1
    return merged


def causes_of(job: JobResults) -> Breakdown:
    counts = [job.summary(agent).causes for agent in job.agents]
    rows = {name_cause(cause): [str(each.get(cause, 0)) for each in counts] for cause in job.summary().causes}
    return Breakdown("Why trials did not pass", rows)


def name_cause(cause: str) -> str:
    return CAUSES.get(cause, cause.replace("_", " "))


def grouping_keys(job: JobResults, most_groups: int = MOST_GROUPS) -> list[str]:
    """Return the keys that the user chose, or else those that split the tasks into a few groups."""
    labels = job.plan.labels
    most = min(most_groups, len(labels) - 1)
    return list(job.plan.group_by) or [
        key for key in keys_in(labels.values()) if 2 <= len(group_tasks(labels, key)) <= most
    ]


def scores_by(job: JobResults, key: str) -> Breakdown:
    def cell(summary: Summary) -> str:
        return f"{_format_score(summary.mean_reward)} ({counted(summary.tasks, 'task')})"

    groups = [job.summary_by(key, agent) for agent in job.agents]
    return Breakdown(
        f"Score by {key}", {value: [cell(each[value]) for each in groups] for value in groups[0]}
    )


def alerts_on(job: JobResults) -> Iterator[str]:
    """Yield what keeps the scores from being those of all the tasks."""
    yield from job.stopped
    if job.missing:
        planned = counted(job.missing + len(job.trials), "trial")
        yield f"The scores are partial: {job.missing:,} of {planned} have yet to run."
    if sample := job.plan.sample:
        yield f"The tasks are a sample: {len(job.plan.tasks):,} of {sample['of']:,}, with the seed {sample['seed']}."


def notes_on(job: JobResults, agent: str) -> Iterator[str]:
    """Yield what a reader needs to know in order to judge an agent's score."""
    summary = job.summary(agent)
    trials = [trial for trial in job.trials if trial.agent == agent]
    if summary.unscored:
        yield (
            f"There is no score, since the tests wrote several rewards ({', '.join(summary.rewards)}). "
            "Choose one with --reward-key. No trial runs again for that."
        )
    key = job.plan.reward_key
    if key and (lacking := sum(key not in trial.rewards for trial in trials if trial.rewards)):
        yield f"{lacking} have no reward named {key!r}, and count as 0."
    if summary.left_out:
        counts = Counter(trial.phase for trial in trials if trial.error and trial.score is None)
        phases = ", ".join(f"{count} in {phase}" for phase, count in counts.items())
        yield (
            f"{summary.left_out} of {summary.trials} trials ended in an error ({phases}) and are not in the score. "
            f"With each as 0 it is {_format_score(summary.mean_with_errors)}."
        )
    if ungraded := sum(trial.status == "error" and trial.score is not None for trial in trials):
        yield f"{ungraded} could not be graded. Leaving that out could raise the score, so it still counts."
    if summary.rerun:
        yield f"{summary.rerun} got another try by a rerun. The score has the latest result of each."
    if near := sum(_holds_expected(trial) for trial in trials):
        yield f"{near} failed though the answer holds the expected text. Ask for that alone, or set a scorer."
    if summary.retried:
        yield f"{summary.retried} got a grade only after a retry."
    if cut := {ending: count for ending, count in summary.endings.items() if ending != "finished"}:
        endings = ", ".join(f"{count} {ending.replace('_', ' ')}" for ending, count in cut.items())
        yield f"Graded though the agent did not finish: {endings}."
    for grading, count in summary.grading.items():
        yield f"{count} graded {GRADINGS.get(grading, grading)}."


def _holds_expected(trial: Trial) -> bool:
    if not (trial.status == "failed" and trial.expected and trial.answer):
        return False
    whole = rf"(?<![\w.,-]){re.escape(trial.expected)}(?![.,]?\w)"
    return re.search(whole, trial.answer, re.IGNORECASE) is not None


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"
