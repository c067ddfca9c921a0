"""The finish tool of an agent with an `output_type`, and the value that it is given."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import to_json

from roundpen.core.errors import ToolError
from roundpen.core.text import clip
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.finish import DEFAULT_FINISH, Paths
from roundpen.session.result import Ending
from roundpen.tools.base import Tool

MAX_ANSWER = 16_000


class _Parameters(BaseModel):
    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _with_output(cls, given: Any) -> Any:
        # Models often put the output's own fields at the top.
        if isinstance(given, dict) and given.get("variable") is None and "output" not in given:
            fields = {name: value for name, value in given.items() if name not in ("paths", "variable")}
            if "output" not in cls.model_fields or not fields:
                raise ValueError(f"give {' or '.join(name for name in cls.model_fields if name != 'paths')}")
            return {"output": fields, "paths": given.get("paths")}
        return given


def finish_tool_for(output_type: Any) -> Tool:
    """The model gives the output as JSON, or names a variable, so that it need not retype what code has computed."""
    fields: dict[str, Any] = {}
    with suppress(PydanticUserError):  # a type that JSON cannot hold, such as a DataFrame
        create_model("Output", output=(output_type, ...)).model_json_schema()
        fields["output"] = (output_type, None)
    about = "In place of output, the" if fields else "The"
    about += (
        f" name of a Python variable that holds the result ({getattr(output_type, '__name__', output_type)})"
    )
    fields["variable"] = (str | None, Field(default=None, description=about))
    fields["paths"] = (Paths, Field(default_factory=list, description="Files or folders to hand over"))
    parameters = create_model("Finish", __base__=_Parameters, **fields)
    return Tool("finish", "End the task with your result.", parameters, DEFAULT_FINISH.executor)


async def with_output(ending: Ending, output_type: Any, sandbox: Sandbox | None) -> Ending:
    """Add the validated output to an ending. A variable that does not fit is a `ToolError`."""
    if (name := ending.finish_params.variable) is None:
        return typed(ending, ending.finish_params.output)
    if sandbox is None:
        raise ToolError("Not finished. You have no Python variables, so give the output itself.")
    try:
        value = await sandbox.kernel.get(name)
        output = _holder(output_type)(output=value).output
    except (KeyError, TypeError) as error:
        raise ToolError(f"Not finished. {error.args[0]}") from None
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, [name, *each['loc'][1:]]))}: {each['msg']}" for each in error.errors()
        ]
        raise ToolError(f"Not finished. The variable does not fit. {'; '.join(problems[:10])}.") from None
    if hasattr(value, "columns") and output is not value:  # as a list, a table is the names of its columns
        raise ToolError(f"Not finished. {name} is a table. Convert it to the type of the result first.")
    return typed(ending, output)


def typed(ending: Ending, output: Any) -> Ending:
    is_text = isinstance(output, str) or hasattr(output, "shape")
    answer = clip(str(output), MAX_ANSWER) if is_text else to_json(output, fallback=str).decode()
    return replace(ending, answer=answer, output=output)


def _holder(output_type: Any) -> Any:
    return create_model(
        "Output", __config__=ConfigDict(arbitrary_types_allowed=True), output=(output_type, ...)
    )
