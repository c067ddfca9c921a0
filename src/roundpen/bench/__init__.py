"""Run agents over many tasks, each trial in a fresh sandbox, and score them.

A task is one problem and the way to grade it. A solver is whatever works on tasks: an agent, a shell command or
the task's own reference solution. A trial is one solver's try at one task, and a job is a folder of trials.

Each part imports only from those below it:

    rescoring.py  Grades a stored job again.
    run/          Runs a job's trials, on this machine or on a Dask cluster.
    tasks/        The task formats. A new format goes here.
    solvers/      The kinds of solver. A new kind goes here.
    scoring/      Decides whether an answer is right. A new scorer goes here.
    results/      The job's folder, its statistics, and the ways to show them.
    base.py       `Task`, `Solver` and `TrialContext`, through which tasks and solvers work together.
    digests.py    Hashes that show whether a task or a solver has changed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
