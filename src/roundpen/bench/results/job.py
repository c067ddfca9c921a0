"""The public way to read a job."""

import os
from dataclasses import dataclass
from pathlib import Path

from roundpen.bench.results.folder import PLAN, JobResults, read_plan
from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath, check_arguments
from roundpen.report.saving import PAGE, destination, save_page


@dataclass(frozen=True)
class Job(JobResults):
    """The results in a job's folder, whether or not all its trials have run.

    `run_job` and `load_job` return one. Load the job again to see trials that have ended since.

    Attributes:
        path: The job's folder, as an absolute path.
    """

    def write_report(self, output: StrPath | None = None) -> Path:
        """Write the job as an HTML page, and a page for each trial that has none.

        The page has the scores, score against cost, a grid of tasks and agents that links to each trial, and
        the wrong answers. It can be written while the job runs.

        Args:
            output: The file, or a folder for it. The default is `report.html` in the job's folder.

        Returns:
            The page's path.

        Raises:
            SetupError: The page cannot be written there.
        """
        from roundpen.bench.results.views.page import render_job

        chosen = destination(Path(output), PAGE) if output else None
        if chosen and chosen.resolve() == self.path.resolve() / PLAN:
            raise SetupError(f"{chosen} is part of the record. Give --output another name.")
        job_folder = os.path.relpath(self.path, chosen.parent if chosen else self.path)
        return save_page(render_job(self, job_folder=job_folder), self.path, chosen)


def load_job(path: StrPath) -> Job:
    """Open a stored job, which may be finished, stopped or still running.

    Args:
        path: The job's folder, or the job.json in it.

    Returns:
        The job.

    Raises:
        SetupError: The folder is not a job, or its job.json is damaged or from a newer Roundpen.

    Example:
        ```python
        from roundpen.bench import load_job

        for trial in load_job("jobs/sums").trials:
            print(trial.task, trial.agent, trial.status)
        ```
    """
    check_arguments(load_job, {"path": path})
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    folder = folder.parent if folder.name == PLAN else folder
    return Job(folder, read_plan(folder))
