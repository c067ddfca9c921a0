"""`ModelServer`'s script, played over Anthropic's Messages API. Its base URL is `server.origin`."""

import json

from tests.support.model_server import ModelServer, pieces, require


class AnthropicServer(ModelServer):
    """`Say.extra["reasoning"]` is a list of thinking blocks to start the content with."""

    route = "/v1/messages"

    def check(self, body):
        require("max_tokens" in body, "max_tokens is required")
        require(json.dumps(body).count('"cache_control"') <= 4, "too many cache marks")
        waiting = set()
        for message in body["messages"]:
            require(message["role"] in ("user", "assistant"), "unknown role")
            blocks = message["content"] if isinstance(message["content"], list) else []
            results = [block for block in blocks if block["type"] == "tool_result"]
            require(
                {block["tool_use_id"] for block in results} == waiting, "calls and results are not paired"
            )
            require(
                all(block["text"] for block in blocks if block["type"] == "text"), "a text block is empty"
            )
            waiting = {block["id"] for block in blocks if block["type"] == "tool_use"}
        require(not waiting, "a call has no result")

    def whole(self, say, body):
        content = [
            *say.extra.get("reasoning", ()),
            *([{"type": "text", "text": say.text}] if say.text else []),
        ]
        for call in say.calls:
            content.append(
                {
                    "type": "tool_use",
                    "id": self.call_id(call),
                    "name": call.name,
                    "input": json.loads(call.arguments),
                }
            )
        cached = say.usage.get("prompt_tokens_details", {})
        read, written = cached.get("cached_tokens", 0), cached.get("cache_write_tokens", 0)
        usage = {
            "input_tokens": say.usage["prompt_tokens"] - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": say.usage["completion_tokens"],
        }
        stated = "max_tokens" if say.finish_reason == "length" else say.finish_reason
        reason = stated or ("tool_use" if say.calls else "end_turn")
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        return head | {"content": content, "stop_reason": reason, "stop_sequence": None, "usage": usage}

    def events(self, say, body):
        message = self.whole(say, body)
        start = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
        yield {"type": "message_start", "message": message | start}
        for index, block in enumerate(message["content"]):
            empty, deltas = _in_pieces(block)
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        usage = {"output_tokens": message["usage"]["output_tokens"]}
        yield {"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage}
        yield {"type": "message_stop"}


def _in_pieces(block):
    match block:
        case {"type": "text", "text": text}:
            return {"text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(text)]
        case {"type": "tool_use", "input": value}:
            return {"input": {}}, [
                {"type": "input_json_delta", "partial_json": p} for p in pieces(json.dumps(value))
            ]
        case {"type": "thinking", "thinking": text, "signature": signature}:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(text)]
            return {"thinking": "", "signature": ""}, [
                *deltas,
                {"type": "signature_delta", "signature": signature},
            ]
    return {}, []
