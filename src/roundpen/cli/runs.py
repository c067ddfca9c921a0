"""`roundpen runs` and `roundpen prune`."""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from typer import Option

import roundpen
from roundpen.cli import options
from roundpen.cli.execute import live_view
from roundpen.core.errors import SetupError
from roundpen.core.text import printable

TASK_WIDTH = 60


def runs(
    runs_dir: options.RunsDir = Path("runs"),
    as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """List the recorded runs, with the one that was last worked on first."""
    found = _listed(runs_dir)
    if as_json:
        print(json.dumps([_facts(run) for run in found]))
    elif not found:
        print(f"There is no run in {printable(str(runs_dir))} yet.", file=sys.stderr)
    else:
        print("\n".join(_line(run, runs_dir) for run in found))


def prune(
    keep: Annotated[int | None, Option(min=0, metavar="N", help="Keep the N latest runs.")] = None,
    older_than: Annotated[
        int | None, Option(min=0, max=36_500, metavar="DAYS", help="Keep the runs of the last DAYS days.")
    ] = None,
    runs_dir: options.RunsDir = Path("runs"),
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be deleted.")] = False,
) -> None:
    """Delete old runs, with the outputs in their folders. A run that either flag keeps, or that is running, stays."""
    if keep is None and older_than is None:
        raise SetupError("Say which runs to delete, with --keep N or --older-than DAYS.")
    cutoff = datetime.now(UTC) - timedelta(days=older_than or 0)
    for run in _listed(runs_dir)[keep or 0 :]:
        if run.updated_at <= cutoff and run.status != "running":
            line = _line(run, runs_dir)
            try:
                if not dry_run:
                    run.delete()
                print("Would delete" if dry_run else "Deleted", line)
            except SetupError as error:
                print(f"Kept {line}: {printable(str(error))}", file=sys.stderr)


def _listed(runs_dir: Path) -> "list[roundpen.Run]":
    with live_view():  # which shows the warning about a damaged run
        return roundpen.list_runs(runs_dir)


def _facts(run: "roundpen.Run") -> dict[str, object]:
    time = run.updated_at.isoformat(timespec="seconds")
    return {
        "run_dir": str(run.path),
        "time": time,
        "task": _task(run),
        "status": run.status,
        "cost": run.usage.cost,
        **({"parent": run.parent, "at_turn": run.at_turn} if run.parent else {}),
    }


def _task(run: "roundpen.Run") -> str | None:
    try:
        return run.task
    except SetupError:  # one damaged journal does not hide the other runs
        return None


def _line(run: "roundpen.Run", runs_dir: Path) -> str:
    task = " ".join((_task(run) or "").split())
    task = task if len(task) <= TASK_WIDTH else f"{task[: TASK_WIDTH - 3]}..."
    cost = "-" if run.usage.cost is None else f"${run.usage.cost:.4f}"
    time = f"{run.updated_at.astimezone():%Y-%m-%d %H:%M}"
    if run.parent:
        kind = "repair" if run.at_turn is None else f"branch at turn {run.at_turn}"
        task += f"  ({kind} of {' '.join(run.parent.split())})"
    return printable(f"{runs_dir / run.path.name}  {time}  {run.status:<15} {cost:>8}  {task}")
