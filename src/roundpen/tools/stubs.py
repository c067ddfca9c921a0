"""Describing tools as Python functions, for the kernel that calls them and for the model that writes its code."""

import json
import keyword
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import time, timedelta
from decimal import Decimal
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter

from roundpen.core.events import Stub
from roundpen.core.messages import Image
from roundpen.tools.base import Tool

#: The members of `tools` that are no tools.
RESERVED = ("map", "Error")
TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
MAX_NESTING = 4
MAX_TYPE = 600


def python_names(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """Give each name one that Python code can use. Returns the given names by the new ones, in their order."""
    names = list(names)
    renamed: dict[str, str] = {}
    for name in names:
        new = "".join(each if f"a{each}".isidentifier() else "_" for each in name)
        new = new if new.isidentifier() else f"_{new}"
        while keyword.iskeyword(new) or new in reserved or new in renamed or (new != name and new in names):
            new += "_"
        renamed[new] = name
    return renamed


def parameters_of(tool: Tool) -> dict[str, str]:
    """The names of a tool's parameters, by their names in Python."""
    return python_names(_member(_resolved(tool.spec.parameters, tool.spec.parameters), "properties", dict))


def stub_for(name: str, tool: Tool, *, is_fork: bool = False) -> Stub:
    root = tool.spec.parameters
    schema, parameters, notes = _resolved(root, root), [], []
    for python_name, given in parameters_of(tool).items():
        about = schema["properties"][given]
        about = about if isinstance(about, dict) else {}
        is_required = given in _member(schema, "required", list)
        parameters.append((python_name, type_of(about, root), None if is_required else _default(about)))
        notes += [f"{python_name}: {about['description']}"] if about.get("description") else []
    parameters.sort(key=lambda each: each[2] is not None)
    doc = "\n\n".join(filter(None, [tool.description, "\n".join(notes)]))
    return Stub(
        name=name, doc=doc, parameters=tuple(parameters), returns=returned_by(tool.returns), is_fork=is_fork
    )


def instructions_for(stubs: Sequence[Stub]) -> str:
    """The part of the system prompt. The tools' descriptions are not repeated."""
    lines = [
        "In Python, the object `tools` is already defined. Call these functions from code when you need many calls, "
        "or their results as data. They return the whole value, and a failure raises tools.Error.",
        *(f"tools.{_signature(stub)}" for stub in stubs),
        "tools.map(tools.NAME, [{arguments}, ...]) -> list  # in order, at once where possible; a failed call's "
        "item is a tools.Error",
    ]
    if any(stub.returns.startswith("Result(") and "variables" in _signature(stub) for stub in stubs):
        lines.append("A sub-agent's `variables`, such as {'rows': df}, are defined in its own Python kernel.")
    return "\n".join(lines)


def returned_by(returns: Any) -> str:
    """A type, a JSON schema or a description as a Python annotation, or "" if nothing is known."""
    if returns is None or isinstance(returns, str):
        return returns or ""
    if isinstance(returns, dict):
        return type_of(returns, returns)
    # A schema would have text for the keys and the values of dict[int, Decimal], and code gets them as they are.
    origin = get_origin(returns)
    if origin in (list, tuple, set, dict, Union, UnionType):
        parts = ["..." if each is ... else returned_by(each) or "Any" for each in get_args(returns)]
        return " | ".join(parts) if origin in (Union, UnionType) else f"{origin.__name__}[{', '.join(parts)}]"
    if returns in (Decimal, time, timedelta, Image):
        return "bytes" if returns is Image else str(returns.__name__)
    try:
        schema = TypeAdapter(returns).json_schema(mode="serialization", by_alias=False)
    except PydanticUserError:  # such as a DataFrame
        return str(getattr(returns, "__name__", returns))
    return type_of(schema, schema)


def type_of(schema: Any, root: Mapping[str, Any]) -> str:
    """A JSON schema as a Python annotation, with an object's fields spelt out as far as there is room."""
    text = ""
    with suppress(TypeError, AttributeError):  # a server may send anything as a schema
        for depth in range(MAX_NESTING + 1):
            if len(deeper := _type(schema, root, depth)) > MAX_TYPE:
                break
            text = deeper
    return "" if text == "Any" else text


def _type(schema: Any, root: Mapping[str, Any], depth: int) -> str:
    schema = _resolved(schema, root)
    kind = schema.get("type")
    if options := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return f"Literal[{', '.join(map(repr, options))}]"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each, root, depth - 1) for each in options) if depth >= 0 else "Any"
    if isinstance(kind, list):
        return " | ".join(_type({**schema, "type": each}, root, depth) for each in kind)
    if kind == "array":
        has_items = depth > 0 and schema.get("items")
        return f"list[{_type(schema['items'], root, depth - 1)}]" if has_items else "list"
    if kind == "object" and depth > 0 and (fields := schema.get("properties")):
        return (
            f"{{{', '.join(f'{name!r}: {_type(each, root, depth - 1)}' for name, each in fields.items())}}}"
        )
    if kind == "object" and depth > 0 and isinstance(values := schema.get("additionalProperties"), dict):
        return f"dict[str, {_type(values, root, depth - 1)}]"
    if kind == "object":
        return "dict" if "properties" in schema else str(schema.get("title", "dict"))
    by_format = {"binary": "bytes", "date": "date", "date-time": "datetime"}
    return by_format.get(schema.get("format", "")) or TYPES.get(str(kind), "Any")


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(schema, dict) and "$ref" in schema:
        definitions = _member(root, "$defs", dict) or _member(root, "definitions", dict)
        schema = definitions.get(str(schema["$ref"]).rpartition("/")[2])
    return schema if isinstance(schema, dict) else {}


def _member(schema: Mapping[str, Any], name: str, kind: type) -> Any:
    """A member of a schema, or an empty one if it is missing or of the wrong kind."""
    return schema[name] if isinstance(schema.get(name), kind) else kind()


def _default(about: Mapping[str, Any]) -> str:
    """As a literal, or as "..." where there is none."""
    with suppress(KeyError, ValueError, TypeError):
        return repr(json.loads(json.dumps(about["default"], allow_nan=False)))
    return "..."


def _signature(stub: Stub) -> str:
    parameters = (
        name + (f": {kind}" if kind else "") + (f" = {default}" if default else "")
        for name, kind, default in stub.parameters
    )
    return f"{stub.name}({', '.join(parameters)})" + (f" -> {stub.returns}" if stub.returns else "")
