"""Tasks in Harbor's folder format, which Terminal-Bench 2 uses.

task.py         `HarborTask`: reads a task's folder, and refuses what Roundpen cannot run.
config.py       The contents of task.toml.
steps.py        A task as a list of steps, most often one, and how their rewards are combined.
run.py          One attempt: starts the environment, and for each step runs the solver and then the verifier.
environment.py  Gets the images of an environment, and starts it.
compose.py      What Harbor adds to a task's Compose file.
prompt.py       Tells the agent of the task's skills and MCP servers.
verifier.py     Runs the task's tests, and reads their reward.
files.py        Copies files into and out of the containers.
leaks.py        Warns of tasks that show the agent the answer.
"""
