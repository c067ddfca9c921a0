"""Tasks in Harbor's folder format, which Terminal-Bench 2 uses.

task.py      `HarborTask`: reads a task's folder, and refuses what Roundpen cannot run.
config.py    The contents of task.toml.
run.py       One attempt: starts the container, runs the solver, and then the verifier.
verifier.py  Runs the task's tests, and reads their reward.
files.py     Copies files into and out of the containers.
leaks.py     Warns of tasks that show the agent the answer.
"""
