"""Shows a job in a terminal: a progress bar while it runs, and a summary at its end."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from statistics import fmean

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.figures import (
    Breakdown,
    alerts_on,
    causes_of,
    figures_of,
    grouping_keys,
    headings_of,
    name_cause,
    notes_on,
    scores_by,
)
from roundpen.core.text import printable
from roundpen.report.pages import counted

STYLES = {"passed": "green", "failed": "red", "error": "yellow", "unscored": "yellow"}
LISTED = 10
#: How many keys of the metadata are shown unasked. The report has the others.
MOST_KEYS = 3


class JobProgress:
    """Shows progress. Pass it as `on_trial`, inside `with progress.bar:`. With no terminal it prints lines."""

    def __init__(self, console: Console, total: int) -> None:
        self._console, self._total = console, total
        self._errors_shown: set[str] = set()
        self._statuses: Counter[str] = Counter()
        #: For each agent, the sum and the count of each task's rewards.
        self._rewards: dict[str, dict[str, tuple[float, int]]] = {}
        scores = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), scores)
        self.bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._row = self.bar.add_task("", total=total)

    def __call__(self, trial: Trial) -> None:
        self._statuses[trial.status] += 1
        if trial.score is not None:
            total, count = self._rewards.setdefault(trial.agent, {}).get(trial.task, (0, 0))
            self._rewards[trial.agent][trial.task] = total + trial.score, count + 1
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
            text = _describe(trial, in_full=trial.headline not in self._errors_shown)
            if trial.error:
                self._errors_shown.add(trial.headline)
            line = Text.assemble(place, (f"{trial.status:6}", STYLES[trial.status]), " ", text)
            self._console.print(line, Text(score and f"[{score}]", "dim"), soft_wrap=True)


def render_summary(job: JobResults) -> Iterator[RenderableType]:
    """Yield the tables of scores and causes, followed by the notes, the errors and the warnings."""
    figures = {agent: figures_of(job.summary(agent)) for agent in job.agents}
    rows = {name: [each.get(name, "-") for each in figures.values()] for name in headings_of(figures)}
    keys = job.plan.group_by or grouping_keys(job, LISTED)[:MOST_KEYS]
    tables = [Breakdown("", rows), *(scores_by(job, key) for key in keys), causes_of(job)]
    yield from (_table(table, job.agents) for table in tables if table.rows)
    for agent in job.agents:
        yield from (_line(f"{agent}: {note}") for note in notes_on(job, agent))
    errors = [trial for trial in job.trials if trial.status == "error"]
    not_said = [trial for trial in errors if not any(trial.headline in reason for reason in job.stopped)]
    for text in (*_describe_errors(not_said), *job.warnings[:LISTED], *alerts_on(job)):
        yield _line(text, "yellow")
    if ungraded := job.missing + len(errors):
        yield _line(
            f"No grade for {counted(ungraded, 'trial')}. The same command again keeps all the others."
        )


def _table(breakdown: Breakdown, agents: Sequence[str]) -> Table:
    """Make a table with a column for each agent, so that no figure is cut short in a narrow terminal."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(_line(breakdown.title), overflow="fold")
    for agent in agents:
        table.add_column(_line(agent), justify="right", overflow="fold")
    for name, cells in breakdown.rows.items():
        table.add_row(_line(name), *cells, style="bold" * (name == "Score"))
    return table


def _describe_errors(errors: Iterable[Trial]) -> Iterator[str]:
    """Describe each distinct error once, since a server that is down gives the same one in every trial."""
    alike: dict[tuple[str, str | None], list[Trial]] = {}
    for trial in errors:
        alike.setdefault((trial.agent, trial.error), []).append(trial)
    for first, *others in islice(alike.values(), LISTED):
        yield _describe(first) + (f" The same in {len(others)} more." if others else "")


def _describe(trial: Trial, *, in_full: bool = True) -> str:
    cause = f": {name_cause(trial.cause)}" if trial.cause else ""
    if trial.error and in_full:
        cause = f": in {trial.phase}, {trial.headline}"
    return printable(f"{trial.task} ({trial.agent}, epoch {trial.epoch}){cause}")


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
