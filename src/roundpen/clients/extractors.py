"""Turning what a model said into data. Each extractor takes a reply, its message, or text."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from pydantic import BaseModel, TypeAdapter, ValidationError

from roundpen.clients.text_calls import fenced_blocks, recover_calls
from roundpen.clients.thinking import split_thinking
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.errors import RoundpenError, SetupError
from roundpen.core.messages import AssistantMessage, ToolCall

Source = Reply | AssistantMessage | str
Model = TypeVar("Model", bound=BaseModel)

_JSON_START = re.compile(r'\{\s*["}]|\[\s*(?:[-\d"\[\]{]|true|false|null)')
_THINKING = re.compile(r"^[ \t]*<(think|thinking)>(.*?)(?:</\1>|\Z)\s*", re.DOTALL | re.MULTILINE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_FIELD_TYPES = ("str", "int", "float", "bool", "json")


class ExtractionError(RoundpenError, ValueError):
    """A reply does not hold what was asked for. The message says what did not match."""


class Thinking(NamedTuple):
    """A reply split into the model's thinking and its answer, as `extract_thinking` returns it.

    Attributes:
        thinking: The thinking, or None if the reply has none.
        answer: The rest of the text, which may be empty.
    """

    thinking: str | None
    answer: str


def extract_thinking(source: Source) -> Thinking:
    """Split a reply into the model's thinking and its answer.

    Thinking is taken from the message's `reasoning`, and from `<think>` or `<thinking>` tags that start a line.

    Args:
        source: A reply, its message, or text.

    Returns:
        The pair `(thinking, answer)`.
    """
    message = _message(source)
    leading, rest = split_thinking(message.content.removeprefix("\ufeff"))
    thoughts = [message.reasoning, leading, *(found[2].strip() for found in _THINKING.finditer(rest))]
    return Thinking("\n\n".join(filter(None, thoughts)) or None, _THINKING.sub("", rest).strip())


def extract_text(source: Source) -> str:
    """Extract the answer from a reply, without the model's thinking.

    Args:
        source: A reply, its message, or text.

    Returns:
        The answer, with no white space around it.

    Raises:
        ExtractionError: The reply has no text apart from thinking.
    """
    if answer := extract_thinking(source).answer:
        return answer
    raise ExtractionError("The reply holds no text.")


@overload
def extract_json(source: Source, schema: type[Model]) -> Model: ...
@overload
def extract_json(source: Source, schema: Mapping[str, Any] | None = None) -> Any: ...
def extract_json(source: Source, schema: type[BaseModel] | Mapping[str, Any] | None = None) -> Any:
    """Extract a JSON value from a reply, and check it against a schema.

    If the whole answer is JSON, that is the value. Otherwise it is the first fenced block that fits the schema,
    or else the longest object or array in the prose. The model's thinking is not searched.

    Args:
        source: A reply, its message, or text.
        schema: A pydantic model or a JSON schema that the value must fit. The default accepts any JSON.

    Returns:
        An instance of `schema` if that is a pydantic model, and otherwise the parsed value.

    Raises:
        ExtractionError: The reply holds no valid JSON that fits. The message says what did not match.
        SetupError: The JSON schema is not valid.

    Example:
        ```python
        from pydantic import BaseModel

        from roundpen import extract_json


        class Verdict(BaseModel):
            score: int


        print(extract_json('I would say {"score": 4}.', Verdict).score)  # 4
        ```
    """
    problems = []
    for candidate in _json_candidates(extract_text(source)):
        try:
            return _validated(candidate, schema)
        except ExtractionError as problem:
            problems.append(problem)
    raise problems[0] if problems else ExtractionError("The reply holds no JSON.")


def extract_tool_calls(source: Source, tools: Sequence[ToolSpec] = ()) -> tuple[ToolCall, ...]:
    """Extract the tool calls from a reply.

    Args:
        source: A reply, its message, or text.
        tools: The tools that the model was offered. With these, calls that it wrote as text are found too, and
            each call's name is checked.

    Returns:
        The calls in order, with their arguments parsed. A reply with no calls gives an empty tuple.

    Raises:
        ExtractionError: A call's arguments are not a JSON object, or it names a tool that is not in `tools`.
    """
    calls = recover_calls(_message(source), tools).tool_calls
    names = [tool.name for tool in tools]
    for call in calls:
        if call.malformed is not None:
            raise ExtractionError(
                f"The arguments of {call.name} are not a JSON object: {call.malformed[:200]!r}"
            )
        if names and call.name not in names:
            raise ExtractionError(f"There is no tool {call.name!r}. The tools are: {', '.join(names)}.")
    return calls


def extract_fields(
    source: Source,
    patterns: Mapping[str, str | re.Pattern[str]],
    *,
    types: Mapping[str, type | str] | None = None,
) -> dict[str, Any]:
    """Extract named values from a reply with regular expressions. The model's thinking is not searched.

    Args:
        source: A reply, its message, or text.
        patterns: A pattern for each field. The value comes from its first match: the group that has the field's
            name, or else the first group, or else the whole match. A string is compiled with `re.MULTILINE`.
        types: The type of any field: `str` (the default), `int`, `float`, `bool` or "json". A number may have
            commas between its thousands.

    Returns:
        The value of each field, by its name.

    Raises:
        ExtractionError: A pattern does not match, or a value is not of its type. The message names each such field.
        SetupError: `types` has an unknown type, or a field that has no pattern.
    """
    kinds = dict.fromkeys(patterns, "str") | {
        k: getattr(t, "__name__", str(t)) for k, t in (types or {}).items()
    }
    for name, kind in kinds.items():
        if name not in patterns or kind not in _FIELD_TYPES:
            raise SetupError(
                f"The field {name!r} needs a pattern, and one of the types {', '.join(_FIELD_TYPES)}."
            )
    text, fields, problems = extract_thinking(source).answer.replace("\r\n", "\n"), {}, []
    for name, pattern in patterns.items():
        compiled = re.compile(pattern, re.MULTILINE) if isinstance(pattern, str) else pattern
        found = compiled.search(text)
        value = found and found[name if name in compiled.groupindex else min(compiled.groups, 1)]
        if value is None:
            problems.append(f"{name}: nothing matches {compiled.pattern}")
            continue
        try:
            fields[name] = _converted(value.strip(), kinds[name])
        except (ValueError, RecursionError):
            problems.append(f"{name}: {value[:100]!r} is not a valid {kinds[name]}")
    if problems:
        raise ExtractionError(f"The reply does not have the expected fields. {'; '.join(problems)}")
    return fields


def _message(source: Source) -> AssistantMessage:
    if isinstance(source, str):
        return AssistantMessage(content=source)
    return source.message if isinstance(source, Reply) else source


def _converted(text: str, kind: str) -> Any:
    if kind == "json":
        return _loads(text)
    if kind == "bool":
        return TypeAdapter(bool).validate_python(text)
    if kind == "str":
        return text
    text = text.replace("\u2212", "-")
    text = text.replace(",", "") if _THOUSANDS.fullmatch(text) else text
    return int(text) if kind == "int" else _finite(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _loads(text: str) -> Any:
    return json.loads(text, strict=False, parse_constant=_finite, parse_float=_finite)


def _json_candidates(text: str) -> list[str]:
    try:
        _loads(text)
    except (ValueError, RecursionError):
        fenced = [block.body for block in fenced_blocks(text) if block.label in ("json", "")]
        return fenced + sorted(_bracketed(text), key=len)[-1:]
    return [text]


def _bracketed(text: str) -> Iterator[str]:
    """The outermost values only: a part of a broken value would pass for a whole answer."""
    tokens = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
    position = 0
    while start := _JSON_START.search(text, position):
        depth, position = 0, len(text)
        for token in tokens.finditer(text, start.start()):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth == 0:
                position = token.end()
                break
        yield text[start.start() : position]


def _validated(text: str, schema: type[BaseModel] | Mapping[str, Any] | None) -> Any:
    try:
        value = _loads(text)
    except (ValueError, RecursionError) as error:
        raise ExtractionError(f"The JSON in the reply is not valid: {error}") from None
    if schema is None:
        return value
    if isinstance(schema, Mapping):
        faults = _schema_faults(value, schema)
    else:
        try:
            return schema.model_validate_json(json.dumps(value))
        except ValidationError as error:
            faults = [(fault["loc"], fault["msg"]) for fault in error.errors()]
    if faults:
        listed = "; ".join(
            f"{'.'.join(map(str, path)) or 'the value'}: {why[:200]}" for path, why in faults[:10]
        )
        raise ExtractionError(f"The JSON in the reply does not fit the schema. {listed}")
    return value


def _schema_faults(value: Any, schema: Mapping[str, Any]) -> list[tuple[Sequence[Any], str]]:
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = validators.validator_for(schema)
    try:
        validator.check_schema(schema)
        # An empty registry, or a `$ref` would be fetched from the network.
        return [
            (f.absolute_path, f.message) for f in validator(schema, registry=Registry()).iter_errors(value)
        ]
    except (SchemaError, Unresolvable) as error:
        raise SetupError(f"The JSON schema is not valid: {str(error).splitlines()[0]}") from None
