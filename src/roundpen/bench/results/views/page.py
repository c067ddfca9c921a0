"""A job as one HTML page, which links to a page for each trial."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from roundpen.bench.results.folder import JobResults
from roundpen.bench.results.stats import Summary
from roundpen.bench.results.trial import Trial
from roundpen.bench.results.views.figures import (
    alerts_on,
    causes_of,
    figures_of,
    grouping_keys,
    headings_of,
    name_cause,
    notes_on,
    scores_by,
)
from roundpen.core.errors import SetupError
from roundpen.report.html import render_report
from roundpen.report.pages import format_cost, format_duration, render_page
from roundpen.report.saving import PAGE, save_page
from roundpen.runs.bundle import MANIFEST, RunBundle

LEFT, RIGHT, TOP, BOTTOM = 60, 860, 20, 250
TICKS = 4

logger = logging.getLogger("roundpen")


@dataclass(frozen=True)
class Point:
    agent: str
    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class Chart:
    """The chart of score against `measure`, in SVG coordinates. A tick is a coordinate and its label."""

    measure: str
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render_job(job: JobResults, *, job_folder: str = ".") -> str:
    """Render the job's page, and write each trial's page if it has none.

    `job_folder` is the job's folder, relative to the folder in which the page will be saved.
    """
    summaries = {agent: job.summary(agent) for agent in job.agents}
    grid = {task: {agent: list[Trial]() for agent in job.agents} for task in job.plan.tasks}
    for trial in job.trials:
        grid[trial.task][trial.agent].append(trial)
    figures = {agent: figures_of(summary) for agent, summary in summaries.items()}
    links = {
        path: quote(f"{job_folder}/{path}/{PAGE}")
        for trial in job.trials
        for path in (trial.path, *trial.attempts, *(f"{trial.path}/{step}" for step in trial.steps))
        if _ensure_page(job.path, path)
    }
    failures: dict[str, list[Trial]] = {name_cause(cause): [] for cause in job.summary().causes}
    for trial in job.trials:
        if trial.status == "failed" and trial.cause:
            failures[name_cause(trial.cause)].append(trial)
    return render_page(
        "job.html",
        job=job,
        total=job.summary(),
        figures=figures,
        columns=headings_of(figures),
        alerts=list(alerts_on(job)),
        breakdowns=[*(scores_by(job, key) for key in grouping_keys(job)), causes_of(job)],
        notes={agent: list(notes_on(job, agent)) for agent in job.agents},
        chart=_chart({agent: summary for agent, summary in summaries.items() if summary.tasks}),
        grid=grid,
        failures=failures,
        links=links,
    )


def _ensure_page(job: Path, path: str) -> bool:
    folder = job.resolve() / path
    if (
        folder.resolve() != folder
        or not folder.is_relative_to(job.resolve())
        or not (folder / MANIFEST).exists()
    ):
        return False
    try:
        if not (folder / PAGE).exists():
            save_page(render_report(RunBundle.open(folder)), folder, None)
    except (SetupError, OSError) as error:
        logger.warning("%s has no report. %s", path, error)
        return False
    return True


def _chart(summaries: Mapping[str, Summary]) -> Chart | None:
    """Plot score against cost if every price is known, or else against tokens, or else against time."""
    if not summaries:
        return None
    label: Callable[[float], str]
    with_model = [summary.usage for summary in summaries.values() if summary.usage.calls]
    if with_model and all(usage.cost is not None for usage in with_model):
        measure, label = "cost", format_cost
        totals = [each.usage.cost or 0 for each in summaries.values()]
    elif with_model:
        measure, label = "tokens", "{:,.0f}".format
        totals = [each.usage.total_tokens for each in summaries.values()]
    else:
        measure, label = "time", format_duration
        totals = [each.seconds for each in summaries.values()]
    spent = [total / summary.trials for total, summary in zip(totals, summaries.values(), strict=True)]
    scores = [
        (each.mean_reward or 0, *(each.interval or [each.mean_reward or 0] * 2))
        for each in summaries.values()
    ]
    widest = _round_up(max(spent) * 1.05)
    lowest, highest = min(0, *map(min, scores)), max(1, *map(max, scores))

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / widest, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - lowest) / (highest - lowest), 1)

    rows = zip(summaries, spent, scores, strict=True)
    steps = [step / TICKS for step in range(TICKS + 1)]
    return Chart(
        measure,
        [Point(agent, x(value), *map(y, score)) for agent, value, score in rows],
        [(x(step * widest), label(step * widest)) for step in steps],
        [(y(value), f"{value:.3g}") for step in steps for value in [lowest + step * (highest - lowest)]],
    )


def _round_up(value: float) -> float:
    """Round up to a number whose quarters are round too, since they label the ticks."""
    unit = 10.0 ** math.floor(math.log10(value or 1))
    return next(factor * unit for factor in (1, 2, 4, 6, 8, 10) if factor * unit >= value)
