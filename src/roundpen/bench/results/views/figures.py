"""The figures and notes that the terminal and the page both show."""

import re
from collections.abc import Iterator

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.stats import Summary
from roundpen.bench.results.trial import Trial
from roundpen.report.pages import format_cost, format_duration

GRADINGS = {
    "host": "on the host",
    "separate": "in a separate container",
    "strict": "strictly, with the agent's processes ended",
    "shared": "beside the agent's processes, which is weaker: they can forge a reward",
}


def figures_of(summary: Summary) -> dict[str, str]:
    """Format an agent's statistics for a table, by their headings."""
    usage, interval = summary.usage, summary.interval
    pass_at = summary.pass_at if len(summary.pass_at) > 1 else {}
    return {
        "Score": _format_score(summary.mean_reward),
        "95% interval": f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "-",
        "Passed": f"{summary.passed}/{summary.passed + summary.failed}",
        "Errors": f"{summary.errors}/{summary.trials}",
        **{f"pass@{k}": _format_score(chance) for k, chance in pass_at.items()},
        "Tokens": f"{usage.total_tokens:,}",
        "Cost": format_cost(usage.cost) if usage.calls else "-",
        "Time": format_duration(summary.seconds),
    }


def notes_on(job: JobResults, agent: str) -> Iterator[str]:
    """Yield what a reader needs to know in order to judge an agent's score."""
    summary = job.summary(agent)
    if summary.errors:
        phases = ", ".join(f"{count} in {phase}" for phase, count in summary.errors_by_phase.items())
        yield (
            f"{summary.errors} of {summary.trials} trials ended in an error ({phases}) and are not in the score. "
            f"With each as 0 it is {summary.mean_with_errors:.3f}."
        )
    if near := sum(_holds_expected(trial) for trial in job.trials if trial.agent == agent):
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
