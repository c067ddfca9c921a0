"""What a job stores, and what is computed from that. Nothing here runs a task.

trial.py       `Trial`: the stored result of one trial.
folder.py      Reads and writes a job's folder.
job.py         `Job` and `load_job`, the public way to read one.
labels.py      The metadata by which scores are grouped.
stats.py       `Summary`: scores and their intervals.
comparison.py  `compare`: two agents on the same tasks.
views/         The results in a terminal, as a page and as tables.
"""
