"""`ModelServer`'s script, played over OpenAI's Responses API."""

from tests.support.model_server import ModelServer, is_object, pieces, require


class ResponsesServer(ModelServer):
    """`Say.extra["reasoning"]` is a list of reasoning items to start the output with."""

    route = "/v1/responses"

    def check(self, body):
        require(not {"messages", "max_tokens", "response_format"} & set(body), "unknown parameter")
        require(all("name" in tool for tool in body.get("tools", ())), "a tool has no name")
        items = body["input"]
        calls = [item for item in items if item.get("type") == "function_call"]
        results = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
        require(
            sorted({call["call_id"] for call in calls}) == sorted(results), "calls and results are not paired"
        )
        require(
            all(is_object(call["arguments"]) for call in calls), "a call's arguments are not a JSON object"
        )
        for item, following in zip(items, [*items[1:], {}], strict=True):
            require(
                item.get("type") != "reasoning" or "id" in following, "reasoning lacks its following item"
            )

    def whole(self, say, body):
        output = list(say.extra.get("reasoning", ()))
        if say.text is not None:
            content = [{"type": "output_text", "text": say.text, "annotations": []}]
            output.append({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
        for call in say.calls:
            made = self.call_id(call)
            item = {"type": "function_call", "id": f"fc_{made}", "call_id": made}
            output.append(item | {"name": call.name, "arguments": call.arguments})
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        usage = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in (say.usage or {}).items()
        }
        response = {
            "id": "resp_1",
            "status": "completed",
            "error": None,
            "output": output,
            "usage": usage or None,
        }
        return response | (cut if say.finish_reason == "length" else {})

    def events(self, say, body):
        response = self.whole(say, body)
        yield {"type": "response.created", "response": response | {"status": "in_progress", "output": []}}
        for piece in pieces(say.text or ""):
            yield {"type": "response.output_text.delta", "delta": piece}
        for item in response["output"]:
            yield {"type": "response.output_item.done", "item": item}
        output = [{k: v for k, v in item.items() if k != "encrypted_content"} for item in response["output"]]
        yield {"type": f"response.{response['status']}", "response": response | {"output": output}}
