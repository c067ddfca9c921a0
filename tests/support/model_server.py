"""An OpenAI-style model server on loopback, which plays a script and is as strict as a real provider.

    with ModelServer([call("shell", command="ls"), "Two files."]) as server:
        client = server.client()          # a ChatCompletionsClient; or pass server.url to --base-url
        ...
        server.requests[0]["messages"]    # each request's body, with its headers in server.headers

An item of the script answers one request, streamed if the request asks for that. It is one of:

    "text"
    call("python", code="1 + 1"), or a list of calls; call("shell", '{"cut of') sends raw arguments
    Say("text", calls=[...], finish_reason="length", usage={...}, extra={...}, delay=0.1, drop=True)
    Fail(429, "slow down", headers={"Retry-After": "1"}, code="rate_limit_exceeded")
    Fail.overflow(4096, 5000)
    Raw(b"bytes", content_type="text/html")
    a function of the request's body that returns any of these

`default` answers once the script has run out; without one that is an HTTP 400. So is a request with
unpaired calls, invalid JSON in a call, an image in a tool message or text that UTF-8 cannot hold;
`server.rejected` lists the reasons. A reply bills 80 input and 20 output tokens unless it says otherwise
(`usage=None` sends none).
"""

import itertools
import json
import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Call:
    """`id=None` gets a fresh id and `id=""` none. `extra` holds more fields of the call."""

    name: str
    arguments: object
    id: str | None = None
    extra: dict = field(default_factory=dict)


def call(name, raw=..., /, **arguments):
    return Call(name, json.dumps(arguments) if raw is ... else raw)


@dataclass
class Say:
    """`extra` holds more fields of the message. `drop` breaks the connection halfway through."""

    text: str | None = None
    _: KW_ONLY
    calls: list = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict | None = field(default_factory=lambda: usage(80, 20))
    extra: dict = field(default_factory=dict)
    delay: float = 0
    drop: bool = False


def usage(prompt, completion, **more):
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        **more,
    }


class Fail:
    """An HTTP error. More keywords become fields of its `error` object."""

    def __init__(self, status, message="It failed.", *, headers=None, **fields):
        self.status, self.headers, self.error = status, headers or {}, {"message": message, **fields}

    @classmethod
    def overflow(cls, window, prompt_tokens):
        """As llama.cpp reports it."""
        message = "the request exceeds the available context size, try increasing it"
        return cls(
            400, message, type="exceed_context_size_error", n_ctx=window, n_prompt_tokens=prompt_tokens
        )


@dataclass
class Raw:
    body: bytes
    content_type: str = "application/json"


class Invalid(Exception):
    """A request that a provider would refuse. `fields` go into the `error` object."""

    def __init__(self, reason, status=400, **fields):
        super().__init__(reason)
        self.status, self.fields = status, {"type": "invalid_request_error", **fields}


def require(condition, reason, **fields):
    if not condition:
        raise Invalid(reason, **fields)


def pieces(text, size=7):
    return [text[start : start + size] for start in range(0, len(text), size)]


class ModelServer:
    """`models` is what GET /models lists. `streams=False` answers streaming requests with plain JSON."""

    route = "/v1/chat/completions"

    def __init__(self, script=(), *, default=None, models=(), streams=True):
        self.script, self.default, self.models, self.streams = deque(script), default, list(models), streams
        self.requests, self.headers, self.rejected = [], [], []
        self.connections = self.open_connections = 0
        self._ids, self._lock, self._closing = itertools.count(1), threading.Lock(), threading.Event()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.model = self
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()

    def client(self, model="mock", **options):
        from roundpen import ChatCompletionsClient

        return ChatCompletionsClient(model, **{"base_url": self.url, "retry_delays": [0, 0], **options})

    def answer(self, body, headers):
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
            try:
                require(
                    not re.search("[\ud800-\udfff]", json.dumps(body, ensure_ascii=False)), "lone surrogate"
                )
                self.check(body)
                require(self.script or self.default is not None, "the script has run out")
            except Invalid as reason:
                self.rejected.append(str(reason))
                return Fail(reason.status, str(reason), **reason.fields)
            item = self.script.popleft() if self.script else self.default
        item = item(body) if callable(item) else item
        if isinstance(item, Call | list):
            item = Say(calls=item if isinstance(item, list) else [item])
        return Say(item) if isinstance(item, str) else item

    def serves(self, path, body):
        return path == self.route

    def error_body(self, error):
        return {"error": error}

    def call_id(self, call):
        return f"call_{next(self._ids)}" if call.id is None else call.id

    def check(self, body):
        require(body.get("messages"), "messages is empty")
        require(body.get("tools") != [], "tools is empty")
        for tool in body.get("tools", ()):
            require(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.ASCII), "invalid tool name")
        waiting, seen = set(), set()
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a tool message answers no call")
                parts = message["content"] if isinstance(message["content"], list) else ()
                require(all(part["type"] == "text" for part in parts), "a tool message may hold only text")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, "a call has no result")
            require(message.get("content") is not None or message.get("tool_calls"), "content is null")
            for made in message.get("tool_calls") or ():
                require(made["id"] and made["id"] not in seen, "a call's id is missing or repeated")
                require(is_object(made["function"]["arguments"]), "a call's arguments are not a JSON object")
                waiting.add(made["id"])
                seen.add(made["id"])
        require(not waiting, "a call has no result")

    def whole(self, say, body):
        calls = [
            {
                "id": self.call_id(c),
                "type": "function",
                "function": {"name": c.name, "arguments": c.arguments},
            }
            | c.extra
            for c in say.calls
        ]
        message = {
            "role": "assistant",
            "content": say.text,
            **({"tool_calls": calls} if calls else {}),
            **say.extra,
        }
        reason = say.finish_reason or ("tool_calls" if calls else "stop")
        choice = {"index": 0, "message": message, "finish_reason": reason}
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return head | {"choices": [choice]} | ({"usage": say.usage} if say.usage else {})

    def events(self, say, body):
        whole = self.whole(say, body)
        [choice] = whole.pop("choices")
        billed = whole.pop("usage", None)
        deltas = [
            {"role": "assistant", **say.extra},
            *({"content": piece} for piece in pieces(say.text or "")),
        ]
        for index, made in enumerate(choice["message"].get("tool_calls", ())):
            name, arguments = made["function"].values()
            parts = pieces(arguments) if isinstance(arguments, str) else [arguments]
            deltas.append({"tool_calls": [made | {"index": index, "function": {"name": name}}]})
            deltas += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in parts]
        head = whole | {"object": "chat.completion.chunk"}
        for delta in deltas:
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if billed and body.get("stream_options", {}).get("include_usage"):
            yield head | {"choices": [], "usage": billed}
        yield "[DONE]"


def is_object(text):
    with suppress(ValueError, TypeError):
        return isinstance(json.loads(text), dict)
    return False


def _encode(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        model = self.server.model
        with model._lock:
            model.connections += 1
            model.open_connections += 1
        with suppress(ConnectionError):
            super().handle()
        with model._lock:
            model.open_connections -= 1

    def do_GET(self):
        self.send(200, [json.dumps({"object": "list", "data": self.server.model.models}).encode()])

    def do_POST(self):
        model = self.server.model
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if len(data) < int(self.headers["Content-Length"]):
            raise ConnectionError
        body = json.loads(data)
        routed = model.serves(self.path.partition("?")[0], body)
        item = model.answer(body, self.headers) if routed else Fail(404, f"No route {self.path}")
        if isinstance(item, Fail):
            self.send(item.status, [json.dumps(model.error_body(item.error)).encode()], headers=item.headers)
        elif isinstance(item, Raw):
            self.send(200, [item.body], item.content_type)
        elif model._closing.wait(item.delay):
            self.close_connection = True
        elif body.get("stream") and model.streams:
            self.send(200, list(map(_encode, model.events(item, body))), "text/event-stream", drop=item.drop)
        else:
            self.send(200, [json.dumps(model.whole(item, body)).encode()], drop=item.drop)

    def send(self, status, parts, content_type="application/json", *, headers=(), drop=False):
        self.send_response(status)
        length = sum(map(len, parts))
        for name, value in {"Content-Type": content_type, "Content-Length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"".join(parts)[: length // 2 if drop else None])
        self.close_connection |= drop

    def log_message(self, *_):
        pass
