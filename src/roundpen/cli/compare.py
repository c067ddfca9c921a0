"""`roundpen compare`."""

from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from roundpen.cli import options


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
    from roundpen.bench.results.views.console import describe_comparison

    comparison = bench.compare(first, second or first, first_agent=first_agent, second_agent=second_agent)
    if as_json:
        print(comparison.model_dump_json())
    else:
        Console(highlight=False, soft_wrap=True).print(*describe_comparison(comparison), sep="\n")
