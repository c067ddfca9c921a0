"""The task formats.

    load.py           `load_tasks`: recognises the format of a path, and selects among its tasks.
    questions.py      `Question`: a prompt whose answer is graded on the host.
    question_sets.py  Reads questions from JSON Lines, CSV and DABench files, with the help of rows.py.
    harbor/           Task folders in Harbor's format, which are graded by their own tests in Docker.
    suites/           The tasks that ship with Roundpen.

To read questions from another kind of file, add a reader to question_sets.py. For tasks that are set up or graded
in another way, subclass `Task` in a new module. In both cases, make `_load` in load.py recognise the path.
"""
