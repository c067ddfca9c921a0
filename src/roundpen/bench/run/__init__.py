"""Running a job.

runner.py   `run_job`: finds the trials that a job lacks, runs several at a time, and retries errors.
attempt.py  One attempt at one trial, on the machine that runs it.
dask.py     Sends attempts to the workers of a Dask cluster.
"""
