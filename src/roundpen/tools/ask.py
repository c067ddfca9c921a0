"""Letting the model put a question to the user."""

from collections.abc import Awaitable, Callable
from functools import partial

from pydantic import Field

from roundpen.core.errors import SetupError
from roundpen.core.record import Record
from roundpen.tools.base import Tool, call_either

Ask = Callable[[str], str | Awaitable[str | None] | None]


class Question(Record):
    question: str = Field(min_length=1)


def ask_user(ask: Ask, /) -> Tool:
    """Make the tool `ask_user`, with which the model can put a question to the user.

    Args:
        ask: A sync or async function, such as `input`, that gets each question and returns the answer or None.

    Returns:
        The tool.

    Raises:
        SetupError: `ask` is not a function.
    """
    if not callable(ask):
        raise SetupError(
            "ask_user needs a function that gets the user's answer. Pass one, such as ask=input."
        )

    async def execute(parameters: Question) -> str:
        answer = await call_either(partial(ask, parameters.question))
        text = "" if answer is None else str(answer).strip()
        return text or "The user gave no answer. Go on with your best judgement, and say what you assumed."

    about = "Ask the user a question and wait for the answer. Ask only what you cannot find out yourself."
    return Tool("ask_user", about, Question, execute)
