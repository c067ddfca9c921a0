"""A figure that a model stated, and where it came from."""

from collections.abc import Iterable
from typing import Literal

from roundpen.core.messages import Text
from roundpen.core.record import Record

SourceKind = Literal["output", "task", "input"]


class Source(Record):
    """Where a figure came from. That does not show that the figure is right.

    Attributes:
        kind: "output" for the result of a call or of your own cell, "task" for what you told the agent, and "input"
            for the profile of an input file or a variable.
        line: The line that shows the figure, or a part of it if it is long.
        line_number: The line's place in what the model was shown, from 1. None if it was cut from a long result.
        agent: The agent that was shown it, such as "lead/plotter-1".
        task: The number of that agent's task, from 1, if the line is from a call.
        turn: The turn of that task.
        tool: The name of the call's tool.
        call_id: The call's id.
    """

    kind: SourceKind
    line: Text
    line_number: int | None
    agent: str
    task: int | None = None
    turn: int | None = None
    tool: Text | None = None
    call_id: str | None = None

    def __str__(self) -> str:
        if self.turn is None:
            return {"output": "your cell", "task": "the task", "input": "an input's profile"}[self.kind]
        sub_agent, task = self.agent.partition("/")[2], f"task {self.task}" * (self.task != 1)
        return ", ".join(filter(None, [sub_agent, task, f"turn {self.turn}", self.tool]))


class Claim(Record):
    """One figure in an answer, or in a text that the model typed into an output file.

    Attributes:
        text: The figure as it was written, such as "$1.2 million".
        source: Where the run shows a number that rounds to it. None if nothing does but the model's own words.
        is_weak: Whether it has a source but fewer than three significant digits. Such a match is often chance.
        file: The name of the output that holds it. None for the answer.
    """

    text: Text
    source: Source | None
    is_weak: bool = False
    file: Text | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.file})" if self.file else self.text


def unverified(claims: Iterable[Claim]) -> list[Claim]:
    """The claims that have no source, each once."""
    return list(dict.fromkeys(claim for claim in claims if claim.source is None))
