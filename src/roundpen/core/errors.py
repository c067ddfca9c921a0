"""Everything that Roundpen raises, apart from Python's own file errors.

RoundpenError
├── SetupError                  something has to be changed before a run can start
│   └── InputNotFoundError      an input names nothing (a FileNotFoundError too)
├── SandboxError
│   ├── SandboxStartError       it did not start (a SetupError too)
│   ├── SandboxLostError        it died, or stopped making sense
│   └── TransferLimitError      too many files or bytes for one transfer
├── ModelError                  the call failed, and retries did not or could not help
│   ├── ContextOverflowError    the request does not fit the model's window
│   └── ModelStuckError         the model keeps making the same call
├── ExtractionError             a reply does not hold what was looked for (in clients/extractors.py)
└── ToolError                   raised by a tool, to tell the model what went wrong
"""

from typing import Literal

ModelFault = Literal["service", "settings", "request", "reply", "refusal"]


class RoundpenError(Exception):
    """The base of all of Roundpen's errors."""


class SetupError(RoundpenError, ValueError):
    """A setting, an input or the machine has to be changed before a run can start."""


class InputNotFoundError(SetupError, FileNotFoundError):
    """An input does not exist, or a glob matches nothing."""


class SandboxError(RoundpenError):
    """The sandbox itself failed, as opposed to the code that ran in it."""


class SandboxStartError(SandboxError, SetupError):
    """The sandbox did not start."""


class SandboxLostError(SandboxError):
    """The sandbox died or broke the protocol. Its files and variables are gone."""


class TransferLimitError(SandboxError):
    """A transfer holds more files or bytes than the limit allows."""


class ModelError(RoundpenError):
    """A model call failed.

    Args:
        *args: The message.
        fault: Where the fault lies. "service" is an outage or a rate limit, "settings" a wrong key or model name or
            a lack of credit, and "request" something in what was sent. "reply" means that the model's replies could
            not be used, and "refusal" that the model or its provider declined the content.
    """

    fault: ModelFault = "service"

    def __init__(self, *args: object, fault: ModelFault = "service") -> None:
        super().__init__(*args)
        self.fault = fault


class ContextOverflowError(ModelError):
    """The request does not fit the model's window.

    Args:
        message: What the server said.
        context_window: The size of the window in tokens, if the server gave it.
        prompt_tokens: The size of the request in tokens, if the server gave it.
    """

    def __init__(
        self, message: str, *, context_window: int | None = None, prompt_tokens: int | None = None
    ) -> None:
        super().__init__(message, fault="request")
        self.context_window = context_window
        self.prompt_tokens = prompt_tokens


class ModelStuckError(ModelError):
    """The model made the same call, with the same result, too many times in a row."""


class ToolError(RoundpenError):
    """Raise this in a tool to send the model exactly this message."""


class RoundpenWarning(UserWarning):
    """Something works, but probably not the way that was meant."""


def missing_extra(feature: str, extra: str) -> SetupError:
    return SetupError(f"{feature} needs the '{extra}' extra. Install it: pip install 'roundpen[{extra}]'")


def describe(error: BaseException) -> str:
    """An error as one piece of text, with its type. A group is what it holds."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
