"""`roundpen compare`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from roundpen.cli import options
from roundpen.core.text import printable

if TYPE_CHECKING:
    from roundpen.bench import Comparison

LISTED = 10


def compare(
    first: Annotated[Path, Argument(metavar="FIRST_JOB")],
    second: Annotated[Path | None, Argument(metavar="[SECOND_JOB]")] = None,
    first_agent: Annotated[
        str | None, Option(metavar="NAME", help="Which, if the first job has several.")
    ] = None,
    second_agent: Annotated[
        str | None, Option(metavar="NAME", help="Which, if the second has several.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare two jobs task by task: the second's score less the first's, and the tasks that flipped.

    To compare the two agents of one job, name it alone.
    """
    from roundpen import bench

    comparison = bench.compare(first, second or first, first_agent=first_agent, second_agent=second_agent)
    if as_json:
        print(comparison.model_dump_json())
    else:
        lines = (Text(printable(text), style) for text, style in _describe(comparison))
        Console(highlight=False, soft_wrap=True).print(*lines, sep="\n")


def _describe(c: "Comparison") -> Iterator[tuple[str, str]]:
    """Yield each line to print, with its style."""
    from roundpen.report.pages import counted

    yield f"First, {c.first}: {c.first_mean:.3f}\nSecond, {c.second}: {c.second_mean:.3f}", ""
    interval = f", 95% interval {c.interval[0]:+.3f} to {c.interval[1]:+.3f}" if c.interval else ""
    yield f"Difference over {counted(c.tasks, 'paired task')}: {c.difference:+.3f}{interval}", "bold"
    if not c.interval or c.interval[0] <= 0 <= c.interval[1]:
        yield "These tasks do not tell the two apart.", ""
    yield from ((warning, "yellow") for warning in c.warnings)
    for title, moved, style in (("Better", c.better, "green"), ("Worse", c.worse, "red")):
        yield f"{title} in the second: {len(moved)}", style
        yield from ((f"  {task}: {old:.3g} to {new:.3g}", "") for task, (old, new) in moved.items())
    for reason, count in Counter(c.left_out.values()).items():
        tasks = [task for task, why in c.left_out.items() if why == reason]
        yield (
            f"Left out, {reason}: {count} ({', '.join(tasks[:LISTED])}{', ...' * (count > LISTED)})",
            "yellow",
        )
