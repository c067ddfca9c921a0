"""The flags of `roundpen bench` that say how a job is run and shown."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

Names = list[str] | None


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    """Each field is a flag, and has the name of the argument of `run_job` that it sets."""

    sample: Annotated[int | None, Option(min=1, metavar="N", help="Only N tasks, drawn at random.")] = None
    seed: Annotated[int, Option(metavar="N", help="The seed of that draw.")] = 0
    epochs: Annotated[int, Option(min=1, metavar="N", help="Trials of each task for each agent.")] = 1
    rerun: Annotated[
        Names, Option(metavar="[KEY=]PATTERN", help="Run these stored trials again, and show both scores.")
    ] = None
    concurrency: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Trials at once. The default is 4, or a cluster's threads."),
    ] = None
    retries: Annotated[
        int, Option(min=0, metavar="N", help="Attempts more after a failure of infrastructure.")
    ] = 2
    max_cost: Annotated[
        float | None, Option(metavar="USD", help="Start no trial once the whole job has cost this much.")
    ] = None
    max_error_rate: Annotated[
        float | None,
        Option(
            min=0, max=1, metavar="SHARE", help="Stop once more than this share of all trials are errors."
        ),
    ] = None
    timeout: Annotated[
        float | None, Option(metavar="S", help="The agent's time, in place of the task's.")
    ] = None
    timeout_factor: Annotated[
        float, Option(metavar="X", help="Multiply the time for agents, builds and tests.")
    ] = 1
    strict: Annotated[bool, Option("--strict", help="End the agent's processes before the tests run.")] = (
        False
    )
    allow_env: Annotated[Names, Option(metavar="NAME", help="A host variable that tasks may read.")] = None
    allow_compose: Annotated[
        Names, Option(metavar="KEY|FOLDER", help="What Compose files may use, such as privileged.")
    ] = None
    reward_key: Annotated[
        str | None, Option(metavar="NAME", help="Which of several rewards is the score.")
    ] = None
    group_by: Annotated[Names, Option(metavar="KEY", help="Show the scores by this metadata.")] = None
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask cluster.")
    ] = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def count_trials(self, tasks: int, agents: int) -> int:
        return min(tasks, self.sample or tasks) * agents * self.epochs


DEFAULT_JOB = JobFlags()
