"""smolagents' `CodeAgent`, with its own prompts. It reads the task, and prints its answer."""

import os
import sys
from contextlib import redirect_stdout

from smolagents import CodeAgent, OpenAIModel

turns = int(sys.argv[1])
model = OpenAIModel(os.environ["ROUNDPEN_MODEL"], client_kwargs={"timeout": None})
# After its last step it calls the model once more, for an answer.
agent = CodeAgent([], model, additional_authorized_imports=["*"], max_steps=turns - 1, verbosity_level=-1)
task = sys.stdin.read()
if files := sorted(os.listdir()):
    task += f"\n\nThe input files are in the current directory: {', '.join(map(repr, files))}"
with redirect_stdout(sys.stderr):
    answer = agent.run(task)
print(answer)
