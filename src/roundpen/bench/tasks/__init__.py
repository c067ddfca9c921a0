"""The task formats.

    load.py           `load_tasks`: recognises the format of a path, and selects among its tasks.
    questions.py      `Question`: a prompt whose answer is graded.
    question_sets.py  Makes questions of a file's rows. rows.py reads them, and layouts.py says what they mean.
    dabench.py        Reads a DABench folder.
    harbor/           Task folders in Harbor's format, which are graded by their own tests in Docker.
    suites/           The tasks that ship with Roundpen.

To read questions from another kind of file, add a reader to rows.py. For tasks that are set up or graded in another
way, subclass `Task` in a new module, and make `_load` in load.py recognise their path.
"""
