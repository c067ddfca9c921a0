"""Running a job.

runner.py     `run_job`, which puts the others together.
planning.py   Checks the tasks, and describes the job for job.json.
selection.py  Draws a sample of tasks, and finds the trials that the user wants to run again.
scheduler.py  Runs the trials that the job lacks, several at a time, and retries errors.
limits.py     Stops a job at its cost limit, or when errors pile up.
attempt.py    One attempt at one trial, and the rule that decides who is to blame for a failure.
dask.py       Sends attempts to the workers of a Dask cluster.
"""
