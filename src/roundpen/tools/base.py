"""Tools: functions that a model can call."""

import inspect
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any, Generic, cast, get_args, get_origin, get_type_hints, overload

import anyio
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json
from typing_extensions import TypeVar

from roundpen.core.budget import Budget
from roundpen.core.client import ToolSpec
from roundpen.core.errors import SetupError, ToolError, describe
from roundpen.core.messages import Image
from roundpen.core.validation import check_fields
from roundpen.sandbox.sandbox import Sandbox
from roundpen.tools.schema import slim_schema

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
#: The types that only code can pass to a tool.
TABLE_TYPE = re.compile(r"\b(pandas|polars|pyarrow|numpy)\.")

Params = TypeVar("Params", default=Any, covariant=True)
Metadata = TypeVar("Metadata", default=Any, covariant=True)


def check_name(kind: str, name: str) -> None:
    """Hold the name of an agent or a tool to what every provider accepts."""
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} is not a valid {kind} name. Use at most 64 letters, digits, '_' and '-', "
            "starting with a letter or '_'."
        )
    if name == "token_usage":
        raise SetupError(f"The name 'token_usage' is reserved. Choose another {kind} name.")


@dataclass(frozen=True)
class ToolResult(Generic[Metadata]):
    """What a tool returns when plain text is not enough.

    Args:
        content: What the model is shown: text, an image, or a list of both.
        metadata: Any value for your program. It ends up in `RunResult.metadata`, under the tool's name.
        is_error: Tell the model that the call failed.
        value: What code in the sandbox gets if it made the call: JSON, bytes, an array or a table. Without a value
            it gets the text in `content`.
    """

    content: str | Image | Sequence[str | Image]
    metadata: Metadata | None = None
    _: KW_ONLY
    is_error: bool = False
    value: Any = field(default=..., compare=False, repr=False)

    @property
    def text(self) -> str:
        """The text in `content`."""
        return "\n".join(str(part) for part in self._parts if not isinstance(part, Image))

    @property
    def images(self) -> tuple[Image, ...]:
        """The images in `content`."""
        return tuple(part for part in self._parts if isinstance(part, Image))

    @property
    def _parts(self) -> Sequence[str | Image]:
        return self.content if isinstance(self.content, list | tuple) else [self.content]  # type: ignore[list-item]


@dataclass(frozen=True, kw_only=True)
class ResultWithFiles(ToolResult[Metadata]):
    """A result for a model that comes with `files`. They are written to the sandbox, and put on record."""

    files: Mapping[str, bytes] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """What a tool may know about its caller. Give the tool's function a parameter of this type to get it.

    Attributes:
        sandbox: The calling agent's sandbox, if it has one.
        agent_path: The agent's place in the tree of agents, such as "lead/plotter-1".
        budget: The agent's budget, or else that of the nearest agent above it.
        from_code: Whether code in the sandbox made the call, and so gets the result's `value` and not its text.
    """

    sandbox: Sandbox | None
    agent_path: str
    budget: Budget | None
    from_code: bool = False


class NoParameters(BaseModel):
    model_config = ConfigDict(defer_build=True)


@dataclass(frozen=True)
class Tool(Generic[Params, Metadata]):
    """A function that a model can call. `@tool` is the short way to make one.

    `Tool[Params, Metadata]` names the type of its parameters and that of its results' metadata.

    Args:
        name: At most 64 letters, digits, "_" and "-".
        description: What the model is told that the tool is for.
        parameters: A pydantic model, a JSON schema, or None.
        executor: A sync or async function. It gets an instance of the pydantic model, or for a JSON schema an
            unchecked dict, and may have a `ToolContext` parameter too. It returns text, an `Image`, a `ToolResult`
            or anything that JSON can hold.
        parallel: Let neighbouring calls in one turn run at once. This holds for calls from code too.
        returns: The type or the JSON schema of its value, for the signature that code is shown. `@tool` takes it
            from the function.

    Raises:
        SetupError: An argument is wrong.
    """

    name: str
    description: str
    parameters: type[Params] | dict[str, Any] | None
    executor: Callable[..., Any]
    _: KW_ONLY
    parallel: bool = False
    returns: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_name("tool", self.name)
        check_fields(self, Tool, skip=["parameters", "executor", "returns"])
        if not callable(self.executor):
            raise SetupError(f"The executor of {self.name!r} must be a function. It is {self.executor!r}.")
        is_model = isinstance(self.parameters, type) and issubclass(self.parameters, BaseModel)
        if not (is_model or isinstance(self.parameters, dict | None)):
            raise SetupError(
                f"The parameters of {self.name!r} must be a pydantic model, a JSON schema or None."
            )

    @cached_property
    def spec(self) -> ToolSpec:
        """The tool as a model sees it."""
        schema: Any = self.parameters
        if not isinstance(schema, dict):
            schema = slim_schema(schema or NoParameters)
        return ToolSpec(name=self.name, description=self.description, parameters=schema)

    @cached_property
    def _executor_parameters(self) -> tuple[list[str], list[str]]:
        """The names of those that take the context, and of the others."""
        injected = _context_parameters(self.executor)
        return injected, [
            name for name in inspect.signature(self.executor).parameters if name not in injected
        ]

    def for_code(self) -> "Tool":
        # The tool as a cell calls it.
        return self

    def validate(self, arguments: dict[str, Any]) -> Params:
        """Turn a model's arguments into what the executor gets.

        Args:
            arguments: The arguments of a call.

        Returns:
            An instance of `parameters`, or the dict itself if `parameters` is a JSON schema.

        Raises:
            pydantic.ValidationError: The arguments do not fit.
        """
        model: Any = NoParameters if self.parameters is None else self.parameters
        return cast(Params, arguments if isinstance(model, dict) else model.model_validate(arguments))

    async def execute(
        self, parameters: Any, context: ToolContext, *, in_thread: bool = True
    ) -> ToolResult[Metadata]:
        """Call the executor. Its exceptions are not caught.

        Args:
            parameters: The result of `validate`.
            context: The value for the executor's `ToolContext` parameter, if it has one.
            in_thread: Whether a sync executor runs in a thread.

        Returns:
            The executor's value, as a `ToolResult`.
        """
        wants_context, rest = self._executor_parameters
        injected = dict.fromkeys(wants_context, context)
        if injected and rest:
            call = partial(self.executor, **{rest[0]: parameters}, **injected)
        else:
            call = partial(self.executor, *([parameters] if rest else []), **injected)
        value = await call_either(call, in_thread=in_thread)
        return _as_result(value, needs_text=not (context and context.from_code))


def failure_of(tool: str, error: BaseException) -> ToolResult:
    """What the model is told of a tool that raised."""
    text = str(error) if isinstance(error, ToolError) else f"{tool} failed. {describe(error)}"
    return ToolResult(text, is_error=True)


def check_unique(tools: Sequence[Tool]) -> None:
    if repeated := [name for name, count in Counter(each.name for each in tools).items() if count > 1]:
        raise SetupError(
            f"Two tools are named {repeated[0]!r}. Rename one: a model could not tell them apart."
        )


class ToolProvider(ABC):
    """Reusable settings that open tools for each session. Subclass it for tools that hold a connection."""

    @abstractmethod
    def open_tools(self, context: ToolContext) -> AbstractAsyncContextManager[Sequence[Tool]]:
        """Open the tools for one session, after its sandbox has started.

        Args:
            context: The session's sandbox, agent and budget.

        Returns:
            An async context manager that yields the tools, and releases what they hold at its end.
        """

    def instructions(self) -> str:
        """Say what the model needs to know about these tools.

        Returns:
            Text for the system prompt, or "".
        """
        return ""


@overload
def tool(function: Callable[..., Any], /) -> Tool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, parallel: bool = False
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    parallel: bool = False,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a typed function, sync or async. Use it as `@tool` or `@tool(...)`.

    Args:
        function: The function. Its annotated parameters are the tool's.
        name: The tool's name. The default is the function's.
        description: What the model is told that it is for. The default is the function's docstring.
        parallel: Let neighbouring calls in one turn run at once.

    Returns:
        The tool, or a decorator that makes it.

    Raises:
        SetupError: The name is not valid, or the function has a parameter that cannot be passed by name.

    Example:
        ```python
        from roundpen import tool


        @tool
        def price(product: str) -> float:
            "The price of a product, in euros."
            return {"saddle": 450.0}[product]
        ```
    """

    def decorate(function: Callable[..., Any]) -> Tool:
        model = _parameters_of(function)
        wants_context = _context_parameters(function)

        def call(parameters: BaseModel, context: ToolContext) -> Any:
            values = {info.alias or key: getattr(parameters, key) for key, info in model.model_fields.items()}
            return function(**values, **dict.fromkeys(wants_context, context))

        async def call_async(parameters: BaseModel, context: ToolContext) -> Any:
            return await call(parameters, context)

        executor = call_async if inspect.iscoroutinefunction(function) else call
        about = description or inspect.getdoc(function) or ""
        returns = get_type_hints(function).get("return")
        returns = None if (get_origin(returns) or returns) is ToolResult else returns
        return Tool(name or function.__name__, about, model, executor, parallel=parallel, returns=returns)

    return decorate(function) if function else decorate


async def call_either(function: Callable[[], Any], *, in_thread: bool = True) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if in_thread and not inspect.iscoroutinefunction(function):
        value = await anyio.to_thread.run_sync(function, abandon_on_cancel=True)
    else:
        value = function()
    return await value if inspect.isawaitable(value) else value


def _as_result(value: Any, *, needs_text: bool) -> ToolResult:
    if isinstance(value, ToolResult):
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, str) or any(isinstance(part, Image) for part in parts):
        return ToolResult(value, value=value)
    if not needs_text:  # that of a large table is slow to make
        return ToolResult("", value=value)
    return ToolResult("Done." if value is None else to_json(value, fallback=str).decode(), value=value)


def _context_parameters(function: Callable[..., Any]) -> list[str]:
    def is_context(annotation: Any) -> bool:
        if isinstance(annotation, str):
            return re.search(r"\bToolContext\b", annotation) is not None
        return ToolContext in (annotation, *get_args(annotation))

    return [p.name for p in inspect.signature(function).parameters.values() if is_context(p.annotation)]


def _parameters_of(function: Callable[..., Any]) -> type[BaseModel]:
    hints = get_type_hints(function, include_extras=True)
    injected = _context_parameters(function)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise SetupError(
                f"A model passes arguments by name, so {function.__name__} cannot have '{parameter}'."
            )
        if name in injected:
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        if hasattr(BaseModel, name) or name.startswith("_"):  # not a name that a field may have
            fields[f"field_{name}"] = (hints.get(name, Any), Field(default, alias=name))
        else:
            fields[name] = (hints.get(name, Any), default)
    takes_tables = any(TABLE_TYPE.search(repr(hint)) for hint, _ in fields.values())
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=takes_tables)
    return create_model(function.__name__, __config__=config, **fields)
