"""Rules that providers hold requests to. Each is a function of a request's body that raises `Invalid`.

They read the Chat Completions, Responses and Anthropic formats alike, so that stand-ins can share them.
"""

import base64
import hashlib
import io
import itertools
import json
import re

import PIL.Image

from tests.support.model_server import require


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


def images_of(body):
    """The bytes of each image in a request, oldest first."""
    found = []
    for part in objects_in(body.get("messages") or body["input"]):
        match part:
            case {"image_url": {"url": data} | str(data)} | {"source": {"data": data}}:
                found.append(base64.b64decode(data.rpartition(",")[2]))
    return found


def sizes_of(body):
    return [PIL.Image.open(io.BytesIO(data)).size for data in images_of(body)]


def picture(width, height=20, color="red"):
    PIL.Image.new("RGB", (width, height), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def at_most_images(count, message):
    return lambda body: require(len(images_of(body)) <= count, message)


def at_most_pixels(side, message="image dimensions exceed max allowed size: {} pixels", *, above=0):
    """`above` is the number of images that a request may have before the rule applies."""

    def rule(body):
        sizes = sizes_of(body)
        require(len(sizes) <= above or max(map(max, sizes)) <= side, message.format(side))

    return rule


def plain_schemas(body):
    for index, tool in enumerate(body.get("tools", ())):
        schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
        fields = {"code": "invalid_function_parameters", "param": f"tools[{index}].function.parameters"}
        is_plain = schema.get("type") == "object" and not {"oneOf", "anyOf", "allOf", "enum", "not"} & {
            *schema
        }
        require(is_plain, "Invalid schema: it must be a plain object at the top level", **fields)
        arrays = [each for each in objects_in(schema) if each.get("type") == "array"]
        require(
            all("items" in each for each in arrays), "Invalid schema: array schema missing items", **fields
        )


def no_empty_required(body):
    for schema in objects_in(body.get("tools")):
        is_sound = "required" not in schema or schema.get("properties")
        require(is_sound, "invalid JSON schema for tool: 'required' present but 'properties' is missing")


def only_message_fields(*more):
    def rule(body):
        for message in body["messages"]:
            unknown = set(message) - {"role", "content", "name", "tool_calls", "tool_call_id", *more}
            require(not unknown, f"property '{min(unknown, default='')}' is unsupported")

    return rule


def no_user_after(*roles):
    def rule(body):
        for before, after in itertools.pairwise(message["role"] for message in body["messages"]):
            require(after != "user" or before not in roles, f"Unexpected role 'user' after role '{before}'")

    return rule


def short_call_ids(body):
    for id in (message["tool_call_id"] for message in body["messages"] if message["role"] == "tool"):
        message = f"Tool call id was {id} but must be a-z, A-Z, 0-9, with a length of 9."
        require(re.fullmatch("[a-zA-Z0-9]{9}", id), message)


def signed_calls(body):
    for calls in filter(None, (message.get("tool_calls") for message in body["messages"])):
        signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
        require(signature, "Function call is missing a thought_signature in functionCall parts.")


def no_tools_while_reasoning(body):
    message = (
        f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
        "Please use /v1/responses instead."
    )
    reasons = body["model"].startswith("gpt-6") and body.get("reasoning_effort") != "none"
    is_refused = reasons and "messages" in body and body.get("tools")
    require(not is_refused, message, param="reasoning_effort", code=None)


def signature_of(body, end=None):
    """Claude's signature of a thinking block: a digest of all before it, less cache marks and thinking."""

    def bare(value):
        match value:
            case [{"type": "text", "text": text}]:
                return text
            case list():
                return [bare(v) for v in value if not (isinstance(v, dict) and v.get("type") == "thinking")]
            case dict():
                return {
                    k: bare(v) for k, v in value.items() if k not in ("cache_control", "reasoning_details")
                }
        return value

    before = [body.get("system"), body.get("tools"), body["messages"][:end]]
    return hashlib.sha256(json.dumps(bare(before), sort_keys=True).encode()).hexdigest()


def signatures_in(value):
    return [each["signature"] for each in objects_in(value) if "signature" in each]


def bound_thinking(body):
    for index, message in enumerate(body["messages"]):
        require(
            all(each == signature_of(body, index) for each in signatures_in(message)),
            f"messages.{index}.content.0: Invalid `signature` in `thinking` block. "
            "The block is bound to a different conversation.",
        )


def ends_in_a_cache_mark(body):
    """No provider refuses this, but the whole history would be paid for in full."""
    require(
        "cache_control" in body["messages"][-1]["content"][-1], "the end of the history has no cache mark"
    )
