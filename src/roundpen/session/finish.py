"""The tool that ends a run, and the checks on the files that it names."""

import json
import posixpath
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from roundpen.core.errors import ToolError
from roundpen.core.record import Record
from roundpen.sandbox.sandbox import Sandbox, as_texts
from roundpen.session.result import Ending
from roundpen.tools.base import Tool
from roundpen.tools.hints import similar_files


def as_list(value: Any) -> Any:
    """Models write a list of paths as null, as one path, or as the list's JSON."""
    if not isinstance(value, str):
        return [] if value is None else value
    if value.startswith(('["', "[]")):
        return json.loads(value)
    return [value] if value else []


Paths = Annotated[list[str], BeforeValidator(as_list)]


class FinishParams(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    answer: str
    paths: Paths = Field(default_factory=list, description="Files or folders to hand over")


async def _acknowledge() -> str:
    return "Finished."


DEFAULT_FINISH = Tool("finish", "End the task with your answer.", FinishParams, _acknowledge)


async def ending_for(parameters: Any, sandbox: Sandbox | None) -> Ending:
    """The ending that a finish tool's arguments stand for. A path that is wrong is a `ToolError`."""
    is_model = isinstance(parameters, BaseModel)
    fields = dict(parameters)
    answer = fields.get("answer")
    if not isinstance(answer, str):
        answer = parameters.model_dump_json() if is_model else json.dumps(parameters, ensure_ascii=False)
    paths = tuple(as_texts(fields.get("paths") or ()))
    if sandbox is None:
        return Ending("finished", answer, parameters)
    if problems := [problem for path in paths if (problem := await _problem_with(path, sandbox))]:
        raise ToolError(f"Not finished. {' '.join(problems[:10])} Fix that, and finish again.")
    return Ending("finished", answer, parameters, paths)


async def _problem_with(path: str, sandbox: Sandbox) -> str | None:
    absolute = posixpath.normpath(posixpath.join(sandbox.workspace, path))
    if not PurePosixPath(absolute).is_relative_to(sandbox.workspace):
        return f"{path!r} is outside {sandbox.workspace}, so copy it there."
    try:
        root, entries = (await sandbox.files.scan([path]))[0]
    except FileNotFoundError:
        return f"{path!r} does not exist. {await similar_files(path, sandbox)}".strip()
    if root == absolute and entries[0].kind == "omitted":
        return f"{path!r} cannot be handed over ({entries[0].detail}). Save it as an ordinary file."
    return None
