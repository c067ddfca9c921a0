import re

import pytest
from pydantic import BaseModel

from roundpen import (
    AssistantMessage,
    ExtractionError,
    Reply,
    SetupError,
    ToolCall,
    ToolSpec,
    extract_fields,
    extract_json,
    extract_text,
    extract_thinking,
    extract_tool_calls,
)


class Point(BaseModel):
    x: int
    label: str = ""


def test_thinking_comes_from_the_field_and_from_tags():
    reply = Reply(
        message=AssistantMessage(reasoning="a", content="<think>b</think>One\n<thinking>c</thinking>\nTwo")
    )
    assert extract_thinking(reply) == ("a\n\nb\n\nc", "One\nTwo")
    assert extract_text(reply) == "One\nTwo"
    with pytest.raises(ExtractionError, match="no text"):
        extract_text("<think>only</think>")


@pytest.mark.parametrize("schema", [Point, Point.model_json_schema()])
@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"x": 1, "label": "}"}',
        'Here:\r\n```JSON\r\n{"x": 1, "label": "}"}\r\n```\r\nDone.',
        'As [1] says, with {braces}, it is {"x": 1, "label": "}"}.',
        '<think>{"x": 9}</think>```json\n{"y": 2}\n```\n```\n{"x": 1, "label": "}"}\n```',
        '```python\nprint(1)\n```\ngives\n```json\n{"x": 1, "label": "}"}\n```',
        '```python\nprint(1)\n```\ngives {"x": 1, "label": "}"} for\n```python\nf()\n```',
    ],
)
def test_json_is_found_fenced_or_not(text, schema):
    assert dict(extract_json(text, schema)) == {"x": 1, "label": "}"}


@pytest.mark.parametrize(
    ("text", "schema", "message"),
    [
        ("No idea.", None, "holds no JSON"),
        ('{"points": [{"x": 1}, {"x": 2', Point, "not valid.*line 1"),
        ('As [1] says: {"x": 1, "y": ', None, "not valid"),
        ('{"x": NaN}', None, "not a finite number"),
        ("[" * 100_000, None, "not valid"),
        ('{"x": "far"}', Point, "x: Input should be a valid integer"),
        ('[{"x": 1}, {}]', {"items": {"required": ["x"]}}, "1: 'x' is a required property"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_json_failure_says_what_did_not_match(text, schema, message):
    with pytest.raises(ExtractionError, match=message):
        extract_json(text, schema)


@pytest.mark.parametrize("schema", [{"type": "whole"}, {"$ref": "other.json"}])
def test_a_broken_schema_is_the_callers_fault(schema):
    with pytest.raises(SetupError, match="schema is not valid"):
        extract_json("1", schema)


def test_tool_calls_have_parsed_arguments():
    tools = [ToolSpec(name="add", description="", parameters={})]
    [call] = extract_tool_calls('<tool_call>{"name": "add", "arguments": {"n": 1}}</tool_call>', tools)
    assert call.arguments == {"n": 1}
    with pytest.raises(ExtractionError, match="arguments of add are not a JSON object"):
        extract_tool_calls(AssistantMessage(tool_calls=[ToolCall.parse("add", '{"n')]))
    with pytest.raises(ExtractionError, match="The tools are: add"):
        extract_tool_calls(AssistantMessage(tool_calls=[ToolCall(name="sub")]), tools)


def test_fields_are_typed():
    text = "Name: Zoë\r\nRows: 1,200\r\nChange: \u22120.5\r\nSure: Yes\r\nTags: [1, 2]\r\n"
    patterns = {name: rf"^{name.title()}: (.+)$" for name in ("name", "rows", "change", "tags")}
    patterns["sure"] = re.compile(r"(sure): (?P<sure>\w+)", re.IGNORECASE)
    fields = extract_fields(
        text, patterns, types={"rows": int, "change": "float", "sure": bool, "tags": "json"}
    )
    assert fields == {"name": "Zoë", "rows": 1200, "change": -0.5, "sure": True, "tags": [1, 2]}


def test_every_field_that_fails_is_named():
    with pytest.raises(ExtractionError, match=r"a: '1,5' is not a valid float; b: nothing matches b=\(.\)"):
        extract_fields("a=1,5", {"a": "a=(.+)", "b": "b=(.)"}, types={"a": float})
    with pytest.raises(SetupError, match="one of the types"):
        extract_fields("a", {"a": "a"}, types={"a": complex})
