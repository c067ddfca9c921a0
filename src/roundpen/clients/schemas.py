"""Rewriting a tool's schema into the part of JSON Schema that every provider takes.

Only what the model is shown changes. A call is still checked against the tool's own schema.
"""

import json
from collections.abc import Iterator
from typing import Any

from roundpen.core.client import ToolSpec
from roundpen.core.text import clip

Schema = dict[str, Any]

_NOT_AT_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}


def portable(tool: ToolSpec) -> ToolSpec:
    """The tool with a plain object at the root of its schema, `items` for each array and no empty `required`.

    The fields of the root's alternatives become its own, and the rule that had to go joins the description.
    """
    root = tool.parameters
    schema = {key: value for key, value in root.items() if key not in _NOT_AT_ROOT}
    schema |= {"type": "object", "properties": root.get("properties") or {}}
    description = tool.description
    if rules := {key: root[key] for key in _NOT_AT_ROOT if key in root}:
        schema |= _fields(root)
        if rules.keys() != {"$ref"}:
            rule = clip(json.dumps(rules, ensure_ascii=False), 1000)
            description = f"{description}\nThe arguments must also fit this JSON schema: {rule}".lstrip()
    schema = _repaired(schema)
    return tool if schema == root else ToolSpec(name=tool.name, description=description, parameters=schema)


def _fields(root: Schema) -> Schema:
    """The properties of all the root's parts. A property that the parts disagree on may take any of its forms."""
    forms: dict[str, list[Any]] = {}
    required: dict[str, None] = {}
    for part, always_applies in _parts(root, root, always_applies=True, followed=set()):
        for name, form in (part.get("properties") or {}).items():
            is_settled = part is not root and name in (root.get("properties") or ())
            if not is_settled and form not in forms.setdefault(name, []):
                forms[name].append(form)
        if always_applies:
            required |= dict.fromkeys(part.get("required") or ())
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    return {"properties": properties} | ({"required": list(required)} if required else {})


def _parts(
    schema: Any, root: Schema, *, always_applies: bool, followed: set[str]
) -> Iterator[tuple[Schema, bool]]:
    """A schema and those that it is combined from, each with whether every call has to fit it."""
    if not isinstance(schema, dict):
        return
    yield schema, always_applies
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _parts(target, root, always_applies=always_applies, followed=followed)
    for keyword in ("allOf", "anyOf", "oneOf"):
        for part in schema.get(keyword) or ():
            applies = always_applies and keyword == "allOf"
            yield from _parts(part, root, always_applies=applies, followed=followed)


def _repaired(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_repaired(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    repaired = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            repaired[key] = _repaired(value)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            repaired[key] = {name: _repaired(each) for name, each in value.items()}
    if schema.get("required") == []:  # Groq refuses it where there are no properties
        del repaired["required"]
    kinds = schema.get("type")
    if kinds == "array" or (isinstance(kinds, list) and "array" in kinds):
        repaired.setdefault("items", {})
    return repaired
