import io
import json
import random

import anyio
import PIL.Image
import pytest
from pydantic import BaseModel

from roundpen import (
    AssistantMessage,
    ChatCompletionsClient,
    Image,
    ModelError,
    Request,
    RoundpenWarning,
    SystemMessage,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from roundpen.clients.schemas import portable
from tests.support import provider_rules as rules
from tests.support.model_server import Fail, ModelServer, call, require
from tests.support.provider_rules import images_of, picture, signatures_in, sizes_of
from tests.support.providers import Anthropic, Gemini, Groq, Mistral, OpenAI, Strict

STEP = ToolSpec(name="step", description="", parameters={"type": "object", "properties": {}})
TASK = UserMessage(content="Go")


def after_a_call(*images, id="call_1"):
    return [
        AssistantMessage(tool_calls=[ToolCall(name="step", id=id)]),
        ToolMessage(call_id=id, name="step", content="Done", images=[Image(data=data) for data in images]),
    ]


async def show(client, *images):
    """Show the model one more image on each turn."""
    history = [TASK]
    for number, data in enumerate(images):
        history += after_a_call(data, id=f"call_{number}")
        await client.generate(Request(history, tools=[STEP]))
    return history


def noise(side):
    image = PIL.Image.frombytes("RGB", (side, side), random.Random(side).randbytes(3 * side * side))
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


async def test_a_strict_order_of_roles_is_learned_once_and_the_history_is_untouched():
    history = [
        SystemMessage(content="Rules"),
        TASK,
        UserMessage(content="Summary"),
        *after_a_call(picture(9)),
    ]
    history += [UserMessage(content="Hurry"), SystemMessage(content="Late rule")]
    before = list(history)
    with Strict(default="Hi", rules=[rules.no_user_after("tool", "user")]) as server:
        client = server.connect()
        for _ in range(2):
            await client.generate(Request(history, tools=[STEP]))
    sent = server.requests[-1]["messages"]
    assert [each["role"] for each in sent] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert all(words in json.dumps(sent) for words in ("Summary", "Hurry", "Late rule", "image_url"))
    assert (len(server.rejected), history) == (1, before)


async def test_sessions_that_meet_a_refusal_together_all_go_on():
    with Strict(default="Hi", rules=[rules.no_user_after("user")]) as server:
        client = server.connect(retry_delays=[])
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(client.generate, Request([TASK, TASK]))
    assert len(server.requests) - len(server.rejected) == 10


@pytest.mark.parametrize("stand_in", [Mistral, Gemini])
@pytest.mark.parametrize("is_known", [True, False])
async def test_calls_that_another_model_made_are_accepted(stand_in, is_known):
    with stand_in(default="Hi") as server:
        client = server.connect(None if is_known else "alias")
        for _ in range(2):
            await client.generate(Request([TASK, *after_a_call()], tools=[STEP]))
    assert len(server.rejected) == (0 if is_known else 1)


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (1, "At most 1 image(s) may be provided in one request."),
        (3, "Too many images provided"),
        (4, "Too many images in request. Max is 4."),
        (5, "Request contains 6 images, exceeding the maximum of 5 allowed per request"),
        (5, "Too many images: 6 images provided, but the model supports a maximum of 5 images."),
        (5, "Total number of images exceeds the maximum allowed of 5"),
        (1, "This model does not support multiple images."),
    ],
)
async def test_a_limit_on_images_is_learned_once_and_the_newest_are_seen(count, message):
    with Strict(default="Hi", rules=[rules.at_most_images(count, message)]) as server:
        await show(server.connect(), *map(picture, range(1, 9)))
    widths = [width for width, _ in sizes_of(server.requests[-1])]
    assert widths == list(range(9 - len(widths), 9))
    assert len(widths) == (count if str(count) in message else (count + 2) // 2)
    assert len(server.rejected) == 1


@pytest.mark.parametrize(
    ("message", "width"), [("image dimensions exceed {} pixels", 1000), ("Image too large", 900)]
)
async def test_a_limit_on_size_is_learned_once(message, width):
    with Strict(default="Hi", rules=[rules.at_most_pixels(1000, message)]) as server:
        history = await show(server.connect(), picture(1800), picture(50))
    assert [size[0] for size in sizes_of(server.requests[-1])] == [width, 50]
    assert (len(server.rejected), history[2].images[0].data) == (1, picture(1800))


async def test_a_limit_on_bytes_leaves_out_the_oldest_images():
    def rule(body):
        require(len(json.dumps(body)) < 150_000, "Request Entity Too Large", status=413)

    with Strict(default="Hi", rules=[rule]) as server:
        await show(server.connect(), *map(noise, range(100, 108)))
    assert (sizes_of(server.requests[-1])[-1], len(server.rejected)) == ((107, 107), 1)


async def test_a_heavy_image_is_compressed_before_the_first_call():
    with ModelServer(default="Hi") as server:
        await show(server.client(), noise(1300))
    [sent] = images_of(server.requests[0])
    assert (len(sent) < 3_750_000 < len(noise(1300)), sizes_of(server.requests[0])) == (True, [(1300, 1300)])


async def test_only_a_damaged_image_is_left_out():
    def rule(body):
        require(b"damaged" not in images_of(body), "Could not process image")

    with Strict(default="Hi", rules=[rule]) as server:
        await show(server.connect(), picture(1), b"damaged", picture(3))
    assert (sizes_of(server.requests[-1]), len(server.rejected)) == ([(1, 20), (3, 20)], 1)


@pytest.mark.parametrize(
    "refusal",
    [
        Groq.bad_call("parameters for tool view_image: additionalProperties 'image' not allowed", "image"),
        Fail(400, "Failed.", failed_generation="An image is not supported."),
        Fail(400, "Invalid schema for function 'view_image': 'not' is not allowed."),
        Fail(400, "temperature is not supported with llama-vision. See the image guide."),
        Fail(400, "temperature is not supported by this vision model"),
        Fail(500, "Failed to parse input at pos 0: Images are not supported."),
        Fail(500, 'Bad generation: <tool_call>{"code": "# Note: images are not supported."'),
    ],
)
async def test_an_unrelated_error_leaves_images_on(refusal):
    with ModelServer([refusal], default="Hi") as server:
        client = server.client()
        try:
            await show(client, picture(1))
        except ModelError:
            assert len(server.requests) == 1
        await show(client, picture(2))
    assert (client.supports_images, sizes_of(server.requests[-1])) == (True, [(2, 20)])


@pytest.mark.parametrize(
    "message",
    [
        "Your input image may contain content that is not allowed by our safety system.",
        "Unsupported image format: webp. Only png is supported.",
        "Animated images are not supported",
        "This model does not support images with transparency.",
        "Image must have at least 2 pixels in each dimension",
    ],
)
async def test_a_refusal_of_one_image_leaves_out_only_that_image(message):
    with ModelServer(["Hi", Fail(400, message)], default="Hi") as server:
        await show(server.client(), picture(1), picture(1500), picture(1600))
    assert sizes_of(server.requests[-1]) == [(1, 20), (1600, 20)]


@pytest.mark.parametrize(
    "failure",
    [
        Fail(503, "The vision service deadline exceeded"),
        Fail(500, "The image service deadline exceeded"),
        Fail(502, "Could not process image"),
    ],
)
async def test_an_outage_teaches_nothing_about_images(failure):
    with ModelServer([failure], default="Hi") as server:
        await show(server.client(), picture(1500), picture(1600))
    assert sizes_of(server.requests[-1]) == [(1500, 20), (1600, 20)]


@pytest.mark.parametrize(
    "refusal",
    [
        Fail(500, "image input is not supported - hint: you may need to provide the mmproj"),
        Fail(400, "Invalid content type. image_url is only supported by certain models."),
        Fail(404, "No endpoints found that support image input"),
        Fail(400, "Qwen/Qwen3-8B is not a multimodal model"),
        Fail(400, "messages[1]: unknown variant `image_url`, expected `text`"),
        Fail(400, "messages[1].content must be a string"),
        Fail(400, "Model does not support images. Please use a model that does."),
        Fail(400, "At most 0 image(s) may be provided in one request."),
    ],
)
async def test_the_user_is_warned_once_when_a_model_cannot_see(refusal):
    with ModelServer([refusal], default="Hi") as server, pytest.warns(RoundpenWarning) as caught:
        await show(client := server.client(), picture(1), picture(2))
    assert [len(images_of(body)) for body in server.requests] == [1, 0, 0]
    assert (client.supports_images, ["takes no images" in str(each.message) for each in caught]) == (
        False,
        [True],
    )


@pytest.mark.parametrize(
    ("name", "is_recorded", "refusals"),
    [(None, True, 0), ("anthropic/claude-next", True, 1), (None, False, 1)],
)
async def test_stale_thinking_is_left_out_and_valid_thinking_goes_back(name, is_recorded, refusals):
    """Bundles from older versions have no record of what a thinking block followed."""
    history = [TASK]
    with Anthropic(default=call("step")) as server:
        client = server.connect(name, max_tokens=100)
        for turn in range(5):
            if turn == 2:
                history[0] = UserMessage(content="A summary")
            message = (await client.generate(Request(history, tools=[STEP]))).message
            if not is_recorded:
                del message.provider_data["roundpen.prefix"]
            history += [message, ToolMessage(call_id=message.tool_calls[0].id, name="step", content="Done")]
    counts = [len(signatures_in(body)) for body in server.requests]
    assert (counts, len(server.rejected)) == ([0, 1, *[2] * refusals, 0, 1, 2], refusals)


async def test_a_proxy_of_openai_is_asked_at_the_other_route_with_reasoning_left_on(monkeypatch):
    with OpenAI(default="Hi") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        client = server.connect("gpt-6.1-sol", base_url=None, reasoning_effort="high")
        for _ in range(2):
            await client.generate(Request([TASK], tools=[STEP]))
    assert [body.get("reasoning") for body in server.requests] == [None, *[{"effort": "high"}] * 2]


@pytest.mark.parametrize(
    ("model", "effort", "field"),
    [
        ("gpt-6.1-sol", None, "input"),
        ("gpt-5.6-sol", None, "input"),
        ("gpt-5.6-sol", "none", "messages"),
        ("gpt-5.4", "low", "input"),
        ("gpt-5.4", None, "messages"),
        ("gpt-4.1", None, "messages"),
    ],
)
async def test_openai_itself_is_asked_at_the_right_route_at_once(model, effort, field, monkeypatch):
    with OpenAI(default="Hi") as server:
        server.rules = ()
        monkeypatch.setattr("roundpen.clients.chat_completions.OPENAI_URL", server.url)
        client = ChatCompletionsClient(model, base_url=server.url, reasoning_effort=effort)
        await client.generate(Request([TASK], tools=[STEP]))
    assert [field in body for body in server.requests] == [True]


class Node(BaseModel):
    children: list["Node"]


TEXT, NUMBER = {"type": "string"}, {"type": "number"}


@pytest.mark.parametrize(
    ("schema", "properties", "required"),
    [
        ({}, {}, None),
        ({"type": "object", "properties": {}, "required": []}, {}, None),
        ({"properties": {"a": TEXT}, "anyOf": [{"required": ["a"]}, {}]}, {"a": TEXT}, None),
        (
            {
                "oneOf": [
                    {"properties": {"a": TEXT}, "required": ["a"]},
                    {"properties": {"a": NUMBER, "b": TEXT}},
                ]
            },
            {"a": {"anyOf": [TEXT, NUMBER]}, "b": TEXT},
            None,
        ),
        ({"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"$ref": "#"}]}, {"a": TEXT}, ["a"]),
        (Node.model_json_schema(), Node.model_json_schema()["$defs"]["Node"]["properties"], ["children"]),
        (
            {"properties": {"items": {"type": ["array", "null"], "default": {"type": "array"}}}},
            {"items": {"type": ["array", "null"], "default": {"type": "array"}, "items": {}}},
            None,
        ),
    ],
)
def test_a_schema_becomes_a_plain_object_that_keeps_its_fields(schema, properties, required):
    before = json.dumps(schema)
    sent = portable(ToolSpec(name="f", description="Do.", parameters=schema))
    assert (sent.parameters["type"], sent.parameters["properties"]) == ("object", properties)
    assert (sent.parameters.get("required"), json.dumps(schema)) == (required, before)
    for keyword in {"anyOf", "oneOf", "allOf"} & set(schema):
        assert keyword not in sent.parameters
        assert json.dumps(schema[keyword]) in sent.description


@pytest.mark.parametrize("keyword", ["if", "then", "else", "contains", "unevaluatedProperties"])
def test_an_array_gets_items_under_any_keyword(keyword):
    schema = {"properties": {"a": {keyword: {"type": "array"}}}}
    sent = portable(ToolSpec(name="f", description="", parameters=schema))
    assert sent.parameters["properties"]["a"][keyword] == {"type": "array", "items": {}}
