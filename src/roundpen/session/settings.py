"""What a session is told before it starts: its agent's settings, and its own options.

`from roundpen import Agent` loads this file and little else. So it names classes as `roundpen.Tool`, which is
imported at its first use, and which `typing.get_type_hints` can still resolve.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field

import roundpen
from roundpen.core.errors import SetupError
from roundpen.core.modes import ProfileMode, Redaction
from roundpen.core.validation import Count, StrPath, check_fields

MAX_DEPTH, MAX_CHILDREN = 5, 16
Share = Annotated[float, Field(gt=0, le=1), "a share of the window: above 0, and at most 1"]
OnEvent = Callable[["roundpen.Event"], object]


@dataclass(frozen=True, eq=False)
class AgentSettings:
    """The fields of `Agent`, which describes them."""

    client: "roundpen.LLMClient"
    name: str
    _: KW_ONLY
    tools: Sequence["roundpen.Tool | roundpen.ToolProvider"] | None = None
    system_prompt: str | None = None
    max_turns: Count = 30
    finish_tool: "roundpen.Tool | Sequence[roundpen.Tool] | None" = None
    output_type: Any = None
    budget: "roundpen.Budget | None" = None
    approve: Callable[["roundpen.ToolCall"], bool | str | Awaitable[bool | str]] | None = None
    context_summarization_cutoff: Share = 0.7
    run_sync_in_thread: bool = True
    text_only_tool_responses: bool = True
    redaction: Redaction | None = None
    profile_inputs: ProfileMode = "values"
    call_from_code: Annotated[bool | list[str] | tuple[str, ...], "True, or a list of tools' names"] = False
    check_claims: Literal["mark", "ask"] = "mark"
    check_answer: Callable[[Any], str | Awaitable[str | None] | None] | None = None

    def __post_init__(self) -> None:
        from roundpen.backends.default import usual_sandbox
        from roundpen.tools.base import check_name

        check_name("agent", self.name)
        object.__setattr__(self, "redaction", self.redaction or None)
        check_fields(self, AgentSettings, skip=["client", "tools", "finish_tool", "output_type"])
        if self.output_type is not None and self.finish_tool:
            raise SetupError("Give output_type or finish_tool, not both.")
        if self.output_type is not None and not (
            isinstance(self.output_type, type) or get_origin(self.output_type)
        ):
            raise SetupError(
                f"output_type must be a type, such as a pydantic model. It is {self.output_type!r}."
            )
        if not callable(getattr(self.client, "generate", None)):
            raise SetupError(
                f"{self.client!r} is not a model client. Pass one, such as ChatCompletionsClient(...)."
            )
        if not hasattr(self.client, "model_slug"):
            raise SetupError(f"{type(self.client).__name__} needs a model_slug: the name of its model.")
        if not isinstance(self.tools, Iterable | None):
            raise SetupError("tools must be a list, even of one: tools=[...].")
        tools = (usual_sandbox(),) if self.tools is None else tuple(self.tools)
        object.__setattr__(self, "tools", tools)
        if isinstance(self.call_from_code, list):
            object.__setattr__(self, "call_from_code", tuple(self.call_from_code))
        if isinstance(self.finish_tool, list):
            object.__setattr__(self, "finish_tool", tuple(self.finish_tool))
        if not all(isinstance(each, roundpen.Tool) for each in self.finish_tools):
            raise SetupError(f"finish_tool must be a Tool, or a list of them. It is {self.finish_tool!r}.")
        _check_tools([*tools, *self.finish_tools])

    @property
    def sandbox(self) -> "roundpen.CodeExecToolProvider | None":
        """The sandbox provider among its tools, if there is one."""
        return next(
            (each for each in self.tools or () if isinstance(each, roundpen.CodeExecToolProvider)), None
        )

    @property
    def has_typed_result(self) -> bool:
        return bool(self.finish_tool) or self.output_type is not None

    @cached_property
    def finish_tools(self) -> tuple["roundpen.Tool", ...]:
        from roundpen.session.finish import DEFAULT_FINISH
        from roundpen.session.typed_output import finish_tool_for

        if self.output_type is not None:
            return (finish_tool_for(self.output_type),)
        given = self.finish_tool or DEFAULT_FINISH
        return tuple(given) if isinstance(given, Sequence) else (given,)


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """The arguments of `Agent.session`, which describes them."""

    input_files: StrPath | Iterable[StrPath] | None = None
    variables: Mapping[str, Any] | None = field(default=None, repr=False)
    output_dir: StrPath | None = None
    runs_dir: StrPath | None = None
    resume: StrPath | None = None
    at_turn: Annotated[int | None, Field(ge=0, strict=True), "a whole number, 0 or more"] = None
    redaction: Redaction | None = None
    trace_redaction: Redaction = "metadata_only"
    checkpoints: bool = True
    on_event: OnEvent | None = None
    max_depth: Annotated[float, Field(ge=0), "a number, 0 or more"] = MAX_DEPTH
    max_children: Annotated[float, Field(ge=1, allow_inf_nan=False), "a number, 1 or more"] = MAX_CHILDREN

    def __post_init__(self) -> None:
        object.__setattr__(self, "redaction", self.redaction or None)
        check_fields(self, SessionOptions)


def _check_tools(tools: Sequence[object]) -> None:
    from roundpen.tools.base import Tool, ToolProvider, check_unique
    from roundpen.tools.code import CODE_TOOLS

    for each in tools:
        if not isinstance(each, Tool | ToolProvider):
            is_agent = isinstance(each, AgentSettings)
            advice = "Pass agent.to_tool()." if is_agent else "Decorate a function with @tool."
            raise SetupError(f"{getattr(each, 'name', each)!r} is not a tool. {advice}")
    sandboxes = sum(isinstance(each, roundpen.CodeExecToolProvider) for each in tools)
    if sandboxes > 1:
        raise SetupError(
            f"An agent has one sandbox, and this has {sandboxes}. Give the others to sub-agents."
        )
    check_unique([*(each for each in tools if isinstance(each, Tool)), *CODE_TOOLS * sandboxes])
