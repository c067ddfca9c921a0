"""Questions that ask for "yes", and scripted agents that answer them."""

from roundpen import Agent, Usage
from roundpen.bench import Question
from roundpen.testing import ScriptedClient

SUMS = [Question(name, f"Say {name}.", "yes") for name in "abc"]


def talker(*script, name="talker", slug="m", **options):
    usage = Usage(input_tokens=10, calls=1, cost=0.01)
    return Agent(ScriptedClient(script, model_slug=slug, usage=usage), name, **{"tools": [], **options})


def by_task(**lines):
    return lambda request: lines.get(request.messages[1].content[4], "yes")
