"""A job in a terminal: a bar while it runs, and a table at its end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from statistics import fmean

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from roundpen.bench.results.comparison import Comparison
from roundpen.bench.results.job import Job
from roundpen.bench.results.stats import Interval, Summary
from roundpen.bench.results.trial import Trial
from roundpen.core.text import printable
from roundpen.report.pages import counted, format_cost, format_duration

STYLES = {"passed": "green", "failed": "red", "error": "yellow"}
GRADINGS = {
    "host": "on the host",
    "separate": "in a separate container",
    "strict": "strictly, with the agent's processes ended",
    "shared": "beside the agent's processes, which is weaker: they can forge a reward",
}
LISTED = 10


class JobProgress:
    """To pass as `on_trial`, inside `with progress.bar:`. Off a terminal there is a line for each trial."""

    def __init__(self, console: Console, total: int) -> None:
        self._console, self._total = console, total
        self._statuses: Counter[str] = Counter()
        #: For each agent, the sum and the count of each task's rewards.
        self._rewards: dict[str, dict[str, tuple[float, int]]] = {}
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._row = self.bar.add_task("", total=total)

    def __call__(self, trial: Trial) -> None:
        self._statuses[trial.status] += 1
        if trial.reward is not None:
            total, count = self._rewards.setdefault(trial.agent, {}).get(trial.task, (0, 0))
            self._rewards[trial.agent][trial.task] = total + trial.reward, count + 1
        scores = [
            f"{agent} {fmean(total / count for total, count in tasks.values()):.3f}"
            for agent, tasks in self._rewards.items()
        ]
        if errors := self._statuses["error"]:
            scores.append(counted(errors, "error"))
        score = printable(", ".join(scores))
        self.bar.update(self._row, advance=1, description=score)
        if not self._console.is_terminal or trial.status == "error":
            place = f"{self._statuses.total()}/{self._total} "
            line = Text.assemble(place, (f"{trial.status:6}", STYLES[trial.status]), " ", _describe(trial))
            self._console.print(line, Text(f"[{score}]", "dim"), soft_wrap=True)


def render_summary(job: Job) -> Iterator[RenderableType]:
    yield _table({agent: job.summary(agent) for agent in job.agents})
    for agent in job.agents:
        yield from (_line(f"{agent}: {note}") for note in notes_on(job, agent))
    errors = [trial for trial in job.trials if trial.status == "error"]
    yield from (_line(text, "yellow") for text in _describe_errors(errors))
    yield from (_line(warning, "yellow") for warning in job.warnings[:LISTED])
    if ungraded := job.missing + len(errors):
        yield _line(
            f"No grade for {counted(ungraded, 'trial')}. The same command again keeps all the others."
        )


def notes_on(job: Job, agent: str) -> Iterator[str]:
    """What a reader needs to know to believe the score."""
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


def describe_comparison(comparison: Comparison) -> Iterator[RenderableType]:
    c = comparison
    yield _line(f"First, {c.first}: {c.first_mean:.3f}\nSecond, {c.second}: {c.second_mean:.3f}")
    interval = f", 95% interval {c.interval[0]:+.3f} to {c.interval[1]:+.3f}" if c.interval else ""
    yield _line(f"Difference over {counted(c.tasks, 'paired task')}: {c.difference:+.3f}{interval}", "bold")
    if not c.interval or c.interval[0] <= 0 <= c.interval[1]:
        yield _line("These tasks do not tell the two apart.")
    for title, moved, style in (("Better", c.better, "green"), ("Worse", c.worse, "red")):
        yield _line(f"{title} in the second: {len(moved)}", style)
        yield from (_line(f"  {task}: {old:.3g} to {new:.3g}") for task, (old, new) in moved.items())
    for reason, count in Counter(c.left_out.values()).items():
        tasks = [task for task, why in c.left_out.items() if why == reason]
        yield _line(
            f"Left out, {reason}: {count} ({', '.join(tasks[:LISTED])}{', ...' * (count > LISTED)})", "yellow"
        )


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


def format_interval(interval: Interval | None) -> str:
    return f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "-"


def figures_of(summary: Summary) -> dict[str, str]:
    usage = summary.usage
    return {
        "Score": format_score(summary.mean_reward),
        "95% interval": format_interval(summary.interval),
        "Passed": f"{summary.passed}/{summary.passed + summary.failed}",
        "Errors": f"{summary.errors}/{summary.trials}",
        **{
            f"pass@{k}": format_score(chance)
            for k, chance in summary.pass_at.items()
            if len(summary.pass_at) > 1
        },
        "Tokens": f"{usage.total_tokens:,}",
        "Cost": format_cost(usage.cost) if usage.calls else "-",
        "Time": format_duration(summary.seconds),
    }


def _table(summaries: Mapping[str, Summary]) -> Table:
    """An agent is a column, so that no figure is cut short in a narrow terminal."""
    figures = [figures_of(summary) for summary in summaries.values()]
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False)
    for agent in summaries:
        table.add_column(_line(agent), justify="right", overflow="fold")
    for name in max(figures, key=len):
        table.add_row(name, *(each.get(name, "-") for each in figures), style="bold" * (name == "Score"))
    return table


def _describe_errors(errors: Iterable[Trial]) -> Iterator[str]:
    """A server that is down gives the same error in every trial."""
    alike: dict[tuple[str, str | None], list[Trial]] = {}
    for trial in errors:
        alike.setdefault((trial.agent, trial.error), []).append(trial)
    for first, *others in islice(alike.values(), LISTED):
        yield _describe(first) + (f" The same in {len(others)} more." if others else "")


def _holds_expected(trial: Trial) -> bool:
    if not (trial.status == "failed" and trial.expected and trial.answer):
        return False
    whole = rf"(?<![\w.,-]){re.escape(trial.expected)}(?![.,]?\w)"
    return re.search(whole, trial.answer, re.IGNORECASE) is not None


def _describe(trial: Trial) -> str:
    cause = f": in {trial.phase}, {trial.error.splitlines()[0]}" if trial.error else ""
    return printable(f"{trial.task} ({trial.agent}, epoch {trial.epoch}){cause}")


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
