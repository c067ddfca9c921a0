"""Tool calls that are written in a reply's text: by arrangement, for small models, or by mistake."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roundpen.core.client import Request, ToolSpec
from roundpen.core.languages import is_python_not_shell, python_statements
from roundpen.core.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)

#: The tools that a fenced block calls: the parameter that gets the block, and the fence's usual label first.
_CODE_TOOLS = {
    "python": ("code", ("python", "py", "python3", "ipython")),
    "shell": ("command", ("bash", "sh", "shell", "zsh")),
}
_FILE_TOOLS = ("read_file", "write_file", "edit_file", "view_image")  # code does all that these do

_OPENING_FENCE = re.compile(r"(?:^([ \t]*)|(?<=[.:] ))(`{3,}+)[ \t]*+([^\s`]*+)[^\n`]*$", re.MULTILINE)
_TAG = re.compile(
    r"^[ \t]*(?:<tool_call>|<function=|\[TOOL_CALLS\])|<tool_call>(?=\n)|(?:(?<=[.!])|(?<=[.!] ))<tool_call>",
    re.MULTILINE,
)
_TAGGED = re.compile(
    r"\s*(?:<tool_call>(.*?)(?:</tool_call>|\Z)|(<function=.*?(?:</function>|\Z))|\[TOOL_CALLS\](.*))",
    re.DOTALL,
)
_FUNCTION = re.compile(r"""<function=["']?([\w.-]+)["']?>(.*?)(</function>|\Z)""", re.DOTALL)
_PARAMETER = re.compile(
    r"""<parameter=["']?([\w.-]+)["']?>\n?((?:(?!<parameter=).)*?)\n?</parameter>""", re.DOTALL
)
_NAME = re.compile(r'"name"\s*:\s*"([\w.-]+)"')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:')


def as_text_request(request: Request) -> Request:
    """The same request for a model that has no tools: calls become blocks, and results user messages."""
    messages: list[Message] = []
    for message in map(_as_text, request.messages):
        last = messages[-1] if messages else None
        # Many chat templates insist that the two sides take turns.
        if isinstance(message, UserMessage) and isinstance(last, UserMessage):
            content = f"{last.content}\n\n{message.content}"
            messages[-1] = UserMessage(content=content, images=last.images + message.images)
        else:
            messages.append(message)
    if instruction := _instruction(request.tools):
        if messages and isinstance(messages[0], SystemMessage):
            instruction = f"{messages.pop(0).content}\n\n{instruction}"
        messages.insert(0, SystemMessage(content=instruction))
    return replace(request, messages=messages, tools=())


def read_text_calls(message: AssistantMessage, tools: Sequence[ToolSpec]) -> AssistantMessage:
    """Turn a reply's fenced blocks into calls. A block that is never closed was cut off, so it is malformed.

    Only the text before the first call is kept: what follows a block is the model's guess at its output.
    """
    if message.tool_calls:
        return message
    offered = {tool.name: tool for tool in tools}
    found = [
        (block, calls) for block in fenced_blocks(message.content) if (calls := _block_calls(block, offered))
    ]
    if not found and "python" in offered and _takes_block(offered["python"]) and _is_program(message.content):
        return _with_calls(message, 0, [ToolCall(name="python", arguments={"code": message.content.strip()})])
    if not found:
        return recover_calls(message, tools)
    return _with_calls(message, found[0][0].start, [call for _, calls in found for call in calls])


def recover_calls(message: AssistantMessage, tools: Sequence[ToolSpec]) -> AssistantMessage:
    """Find the calls that a model wrote as text: in `<tool_call>` or `<function=...>` tags, or as bare JSON.

    Tags count when they start a line or a sentence outside a code block, and nothing but calls follows. JSON
    counts when it is the whole reply and names an offered tool. Anything else is prose, and is left alone.
    """
    if message.tool_calls or not tools:
        return message
    offered = {tool.name: tool for tool in tools}
    text = message.content.rstrip()
    blocks = list(fenced_blocks(text))
    for tag in _TAG.finditer(text):
        if not any(block.start <= tag.start() < block.end for block in blocks):
            return _with_calls(message, tag.start(), _tagged_calls(text, tag.start(), offered))
    if len(blocks) == 1 and blocks[0].label in ("json", "tool", ""):
        text = text[: blocks[0].start] + blocks[0].body + text[blocks[0].end :]
    return _with_calls(message, 0, _bare_calls(text, offered))


def _with_calls(message: AssistantMessage, start: int, calls: list[ToolCall]) -> AssistantMessage:
    if not calls:
        return message
    return message.model_copy(update={"content": message.content[:start].strip(), "tool_calls": tuple(calls)})


# What the model is shown


def _instruction(tools: Sequence[ToolSpec]) -> str:
    # A small model takes the first that is named, whatever language it goes on to write.
    offered = {tool.name for tool in tools if _takes_block(tool)}
    fences = [f"```{labels[0]}" for name, (_, labels) in _CODE_TOOLS.items() if name in offered]
    others = [
        t
        for t in tools
        if not (_takes_block(t) or _is_default_finish(t) or (fences and t.name in _FILE_TOOLS))
    ]
    lines = []
    if fences:
        lines.append(
            f"To run code, write one {' or '.join(fences)} block, then stop and wait for its output."
        )
    if others:
        lines.append(
            'To call a tool, write this, then stop:\n```tool\n{"name": "NAME", "arguments": {...}}\n```'
        )
        lines += [f"- {tool.name}: {tool.description} Arguments: {_signature(tool)}" for tool in others]
    if any(map(_is_default_finish, tools)):
        lines.append("When you are done, reply with the answer in plain text and no code block.")
    return "\n".join(lines)


def _takes_block(tool: ToolSpec) -> bool:
    return tool.name in _CODE_TOOLS and _CODE_TOOLS[tool.name][0] in tool.parameters.get("properties", ())


def _is_default_finish(tool: ToolSpec) -> bool:
    return tool.name == "finish" and set(tool.parameters.get("properties", ())) == {"answer", "paths"}


def _signature(tool: ToolSpec) -> str:
    schema = {
        key: tool.parameters[key] for key in ("properties", "required", "$defs") if key in tool.parameters
    }
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _as_text(message: Message) -> Message:
    if isinstance(message, ToolMessage):
        heading = "Output" if message.name in _CODE_TOOLS else f"Result of {message.name}"
        return UserMessage(content=f"{heading}:\n{message.content}", images=message.images)
    if isinstance(message, AssistantMessage) and message.tool_calls:
        content = "\n".join([message.content, *map(_as_block, message.tool_calls)]).lstrip()
        return message.model_copy(update={"content": content, "tool_calls": ()})
    return message


def _as_block(call: ToolCall) -> str:
    if call.malformed is not None:
        return call.malformed
    parameter, labels = _CODE_TOOLS.get(call.name, ("", ()))
    if labels and list(call.arguments) == [parameter]:
        label, body = labels[0], str(call.arguments[parameter])
    else:
        label, body = "tool", json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
    fence = "`" + max(re.findall("`{3,}", body), key=len, default="``")
    return f"{fence}{label}\n{body}\n{fence}"


# What the model wrote


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    label: str
    body: str
    closed: bool


def fenced_blocks(text: str) -> Iterator[Block]:
    position = 0
    while opening := _OPENING_FENCE.search(text, position):
        indent, fence, label = opening.groups("")
        closer = re.compile(
            rf"^[ \t]{{0,{len(indent) + 3}}}{fence}`*[ \t\r]*$|(?<!`){fence}\s*\Z", re.MULTILINE
        )
        closing = closer.search(text, opening.end())
        body = text[opening.end() + 1 : closing.start() if closing else None]
        body = re.sub(f"(?m)^{indent}", "", body.replace("\r\n", "\n")).removesuffix("\n")
        position = closing.end() if closing else len(text)
        yield Block(opening.start(), position, label.lower(), body, closed=closing is not None)


def _is_program(text: str) -> bool:
    """Whether a whole reply is Python that imports something and goes on: a small model forgot the fence."""
    statements = python_statements(text)
    return len(statements) > 1 and isinstance(statements[0], ast.Import | ast.ImportFrom)


def _block_calls(block: Block, offered: Mapping[str, ToolSpec]) -> list[ToolCall]:
    is_mislabelled = block.label in _CODE_TOOLS["shell"][1] and is_python_not_shell(block.body)
    label = "python" if is_mislabelled and "python" in offered else block.label
    for name, (parameter, labels) in _CODE_TOOLS.items():
        if label in labels and name in offered and _takes_block(offered[name]):
            if not block.closed:
                return [ToolCall(name=name, malformed=f"```{block.label}\n{block.body}")]
            return [ToolCall(name=name, arguments={parameter: block.body})] if block.body.strip() else []
    if block.label == "tool" and offered:
        return _json_calls(block.body)
    return _bare_calls(block.body, offered) if block.label == "json" else []


def _tagged_calls(text: str, position: int, offered: Mapping[str, ToolSpec]) -> list[ToolCall]:
    calls = []
    while tagged := _TAGGED.match(text, position):
        body = tagged[tagged.lastindex or 0].strip()
        function = _FUNCTION.match(body)
        calls += [_function_call(function, offered)] if function else _json_calls(body)
        position = tagged.end()
    return calls if position == len(text) else []


def _function_call(function: re.Match[str], offered: Mapping[str, ToolSpec]) -> ToolCall:
    name, body, closed = function.groups()
    if not closed:
        return ToolCall(name=name, malformed=function[0])
    if _PARAMETER.sub("", body).strip():
        return ToolCall.parse(name, body)
    schemas = offered[name].parameters.get("properties", {}) if name in offered else {}
    return ToolCall.parse(
        name, {key: _typed(text, schemas.get(key)) for key, text in _PARAMETER.findall(body)}
    )


def _typed(text: str, schema: Any) -> Any:
    """Tags have no types, so a value is JSON unless its parameter takes text."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    if any(option.get("type") == "string" for option in options):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _bare_calls(text: str, offered: Mapping[str, ToolSpec]) -> list[ToolCall]:
    text = text.strip()
    if not text.startswith(("{", "[")) or not _ARGUMENTS.search(text):
        return []
    return [call for call in _json_calls(text, bare=True) if call.name in offered]


def _json_calls(text: str, *, bare: bool = False) -> list[ToolCall]:
    """The calls in JSON objects, or in lists of them. What does not parse becomes one malformed call."""
    named = _NAME.search(text)
    broken = [ToolCall(name=named[1] if named else "unknown", malformed=text)]
    decoder, calls, rest = json.JSONDecoder(strict=False), [], text.strip()
    while rest.startswith(("{", "[")):
        try:
            value, end = decoder.raw_decode(rest)
        except (ValueError, RecursionError):
            return broken
        for item in value if isinstance(value, list) else [value]:
            call = item.get("function", item) if isinstance(item, dict) else None
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                return [] if bare else broken
            calls.append(ToolCall.parse(call["name"], call.get("arguments", call.get("parameters"))))
        rest = rest[end:].lstrip()
    if bare and re.search(r"\w", rest):  # an example, with prose after it
        return []
    return broken if rest or not calls else calls
