import pytest

from roundpen.gateway.gateway import ROUTES
from roundpen.gateway.server import RefusedError
from tests.gateway.requests import BODIES, CHAT, MESSAGES, RESPONSES

URL, INLINE = "https://files.example/a.png", "data:image/png;base64,AAAA"


def saying(*parts, field="messages"):
    return {field: [{"role": "user", "content": list(parts)}]}


def adding(**tool):
    return saying({"type": "tool_addition", "tool": tool})


def image_from(**source):
    return {"type": "image", "source": source}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"plugins": [{"id": "web"}]}, "plugins"),
        (CHAT, {"models": ["another"]}, "models"),
        (CHAT, {"n": 50}, "n=50"),
        (CHAT, {"stream": "true"}, "stream"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"service_tier": "priority"}, "priority"),
        (CHAT, {"tools": [{"type": "browser_search"}]}, "browser_search"),
        (CHAT, saying({"type": "image_url", "image_url": {"url": URL}}), "image_url"),
        (CHAT, saying({"type": "text", "text": "", "image_url": URL}), "image_url"),
        (CHAT, saying({"type": "video_url", "video_url": {"url": URL}}), "video_url"),
        (CHAT, saying({"type": "file", "file": {"file_id": "file-1"}}), "file_id"),
        (CHAT, saying({"type": "file", "file": {"file_data": URL}}), "file_data"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "mcp"),
        (RESPONSES, {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "shell"),
        (RESPONSES, {"tool_choice": {"type": "code_interpreter"}}, "code_interpreter"),
        (
            RESPONSES,
            {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]},
            "web_search",
        ),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (RESPONSES, saying({"type": "input_file", "file_url": URL}, field="input"), "file_url"),
        (RESPONSES, {"input": [{"type": "computer_call_output", "output": {"image_url": URL}}]}, "image_url"),
        (MESSAGES, {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}, "web_fetch"),
        (MESSAGES, {"tools": [{"type": "code_execution_20250825", "name": "run"}]}, "code_execution"),
        (RESPONSES, {"input": [{"type": "tool_search_output", "tools": [{"type": "mcp"}]}]}, "mcp"),
        (MESSAGES, adding(type="tool_definition", definition={"type": "web_search_20250305"}), "web_search"),
        (MESSAGES, adding(type="mcp_toolset_reference", server_name="shop"), "mcp_toolset"),
        (MESSAGES, {"mcp_servers": [{"url": URL}]}, "mcp_servers"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
        (MESSAGES, saying({"type": "tool_result", "content": [image_from(type="url", url=URL)]}), "url"),
        (MESSAGES, saying(image_from(type="file", file_id="file_1")), "file"),
    ],
)
def test_what_gets_round_the_network_policy_or_the_meter_is_refused_by_name(path, fields, named):
    with pytest.raises(RefusedError, match=named):
        ROUTES[path].policy.check(BODIES[path] | fields)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, saying({"type": "image_url", "image_url": {"url": INLINE}}, {"type": "text", "text": URL})),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "web_search"}}], "n": 1, "audio": None}),
        (
            RESPONSES,
            {"tools": [{"type": "local_shell"}, {"type": "custom", "name": "patch"}], "store": False},
        ),
        (
            RESPONSES,
            {"input": [{"type": "reasoning", "id": "rs_1", "encrypted_content": "x", "summary": []}]},
        ),
        (MESSAGES, adding(type="tool_reference", name="Edit")),
        (MESSAGES, adding(type="tool_definition", definition={"name": "Edit", "input_schema": {}})),
        (MESSAGES, saying({"type": "tool_use", "id": "a", "name": "fetch", "input": {"url": URL}})),
        (MESSAGES, saying(image_from(type="base64", media_type="image/png", data="AAAA"))),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}], "tool_choice": {"type": "any"}}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
    ],
)
def test_inline_files_and_tools_that_the_agent_runs_are_allowed(path, fields):
    assert ROUTES[path].policy.check(BODIES[path] | fields) is None
