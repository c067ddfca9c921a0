"""The flags that set up a model. Every command that takes a model has all of them."""

import math
import os
import re
import shlex
import sys
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from roundpen.clients.registry import EXAMPLE_MODEL, EXAMPLE_MODELS


def _finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise BadParameter(f"{number} is not a number such as 0 or 0.7.")
    return number


def _effort(word: str | None) -> str | None:
    """Each model has its own levels, so any word is passed on for the server to judge."""
    if word is not None and not re.fullmatch(r"[A-Za-z][\w-]*", word.strip()):
        raise BadParameter(f"{word!r} is not a word such as low, medium or high.")
    return word and word.strip().lower()


def _names(names: list[str] | None) -> list[str] | None:
    if not all(name.strip() and "," not in name for name in names or ()):
        raise BadParameter("Give one model's name, and repeat the flag for each further model.")
    return names


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Each field is a flag, and has the name of the key that it sets in a config's `model` table."""

    base_url: Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server.")] = None
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the key for --base-url.")
    ] = None
    tool_calling: Annotated[
        Literal["native", "text"] | None,
        Option(help="With text, fenced code blocks are the calls: for small models."),
    ] = None
    context_window: Annotated[
        int | None, Option(min=1, metavar="N", help="The model's window, in tokens.")
    ] = None
    reasoning_effort: Annotated[
        str | None,
        Option(metavar="LEVEL", callback=_effort, help="How much the model thinks, such as low or high."),
    ] = None
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", callback=_finite, help="The sampling temperature.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="The longest reply, in tokens, thinking included.")
    ] = None
    fallbacks: Annotated[
        list[str] | None,
        Option(
            "--fallback-model",
            metavar="NAME",
            callback=_names,
            help="A model to ask when the one before it fails or refuses. Repeat for more.",
        ),
    ] = None

    def given(self) -> dict[str, Any]:
        """The flags that the user gave, as a config's `model` table."""
        fallbacks = [{"name": name.strip()} for name in self.fallbacks or ()]
        table = asdict(self) | {"fallbacks": fallbacks or None}
        return {key: value for key, value in table.items() if value is not None}


def how_to_name_a_model(command: str, settings: dict[str, Any]) -> str:
    """Advice for a command that got no model. With one provider's key set, it is that command with a model."""
    if settings.get("base_url") or settings.get("provider") or os.environ.get("OPENAI_BASE_URL"):
        return "Use the name that your server has for the model."
    keys = [key for key in EXAMPLE_MODELS if os.environ.get(key, "").strip()]
    if len(keys) != 1:
        examples = " or ".join(EXAMPLE_MODELS[key] for key in keys) or EXAMPLE_MODEL
        return f"A model's name looks like {examples}."
    model = EXAMPLE_MODELS[keys[0]]
    line = shlex.join(["roundpen", command, "--model", model, *sys.argv[2:]])
    if model.startswith("anthropic/") and not find_spec("litellm"):
        line = f"pip install 'roundpen[litellm]' && {line}"
    return f"{keys[0]} is set, so try: {line}"


#: The default of a command's parameter `model_flags`.
NO_FLAGS = ModelFlags()
