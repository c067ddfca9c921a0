"""Timing things against each other. Speed is only ever a ratio within one run, from interleaved samples."""

import inspect
import statistics
import time
from dataclasses import dataclass


async def medians(*subjects, samples, warm_up=2):
    """The median seconds of each subject, sync or async. One that returns a float has timed itself."""
    times = [[] for _ in subjects]
    for _ in range(warm_up + samples):
        for subject, taken in zip(subjects, times, strict=True):
            started = time.perf_counter()
            value = subject()
            value = await value if inspect.isawaitable(value) else value
            taken.append(value if isinstance(value, float) else time.perf_counter() - started)
    return [statistics.median(taken[warm_up:]) for taken in times]


@dataclass(frozen=True)
class Figure:
    """Our value beside another. `at_most` and `at_least` are targets for ours divided by the other."""

    name: str
    ours: float
    other_name: str
    other: float
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "s"

    @property
    def is_met(self):
        ratio = self.ours / self.other
        return (self.at_most is None or ratio <= self.at_most) and (
            self.at_least is None or ratio >= self.at_least
        )

    def __str__(self):
        targets = [f"{sign} {x:.3g}x" for sign, x in (("≤", self.at_most), ("≥", self.at_least)) if x]
        verdict = f"{', '.join(targets)}: {'met' if self.is_met else 'MISSED'}" if targets else ""
        other = f"{self.other_name}: {self._show(self.other)}"
        return (
            f"| {self.name} | {self._show(self.ours)} | {other} | {self.ours / self.other:.3g}x | {verdict} |"
        )

    def _show(self, value):
        if self.unit == "s" and value < 1:
            return f"{value * 1000:.3g} ms"
        return f"{value:.3g} {self.unit}"
