"""Strict stand-ins for six providers: `ModelServer`s that refuse what the provider is known to refuse.

Each plays a script in its provider's dialect. `connect()` gives the client that a user would have, and
`rate_limited()` is the provider's 429. A reply's usage is sent in the provider's words.
"""

import math
import time
from dataclasses import replace

import roundpen
from tests.support import provider_rules as rules
from tests.support.anthropic_server import AnthropicServer
from tests.support.model_server import Fail, ModelServer
from tests.support.responses_server import ResponsesServer


class Strict(ModelServer):
    """A server with `rules`, which a test may also give itself."""

    name, provider, rules = "mock", "openai", ()

    def __init__(self, *arguments, rules=(), **options):
        super().__init__(*arguments, **options)
        self.rules = (*self.rules, *rules)

    def connect(self, name=None, **options):
        url = self.origin if isinstance(self, AnthropicServer) else self.url
        return roundpen.create_client(
            name or self.name, **{"base_url": url, "retry_delays": [0, 0], **options}
        )

    def check(self, body):
        for rule in self.rules:
            rule(body)
        self.check_format(body)

    def check_format(self, body):
        super().check(body)

    @staticmethod
    def rate_limited(seconds):
        return Fail(429, "Rate limit reached.", headers={"Retry-After": seconds})


class OpenAI(Strict):
    name = "openai/gpt-6.1-sol"
    rules = (
        rules.no_tools_while_reasoning,
        rules.plain_schemas,
        rules.at_most_images(1500, "Too many images in request. Max is 1500."),
    )

    def serves(self, path, body):
        return path == self.format_of(body).route

    def format_of(self, body):
        return ResponsesServer if "input" in body else ModelServer

    def check_format(self, body):
        patches = [math.ceil(width / 32) * math.ceil(height / 32) for width, height in rules.sizes_of(body)]
        most = max(patches, default=0)
        message = f"The image requires {most} patches after processing, exceeding the limit of 30000."
        rules.require(most <= 30_000, message, code="invalid_value")
        self.format_of(body).check(self, body)

    def whole(self, say, body):
        if "input" in body:
            item = {"type": "reasoning", "id": f"rs_{len(self.requests)}", "encrypted_content": "AA"}
            say = replace(say, extra={"reasoning": [item]})
        return self.format_of(body).whole(self, say, body)

    def events(self, say, body):
        return self.format_of(body).events(self, say, body)

    @staticmethod
    def rate_limited(seconds):
        return Fail(429, f"Rate limit reached. Please try again in {seconds}s.", code="rate_limit_exceeded")


class OpenAIChat(OpenAI):
    """A model that still takes tools through Chat Completions."""

    name = "openai/gpt-4.1"


class Anthropic(Strict, AnthropicServer):
    name, provider = "anthropic/claude-sonnet-5-5", "anthropic"
    rules = (
        rules.plain_schemas,
        rules.bound_thinking,
        rules.ends_in_a_cache_mark,
        rules.at_most_pixels(8000),
        rules.at_most_pixels(
            2000, "image dimensions exceed max allowed size for many-image requests: {} pixels", above=20
        ),
        rules.at_most_images(100, "too many images"),
    )

    def whole(self, say, body):
        block = {"type": "thinking", "thinking": "Hmm.", "signature": rules.signature_of(body)}
        return super().whole(replace(say, extra={"reasoning": [block]}), body)

    def error_body(self, error):
        return {"type": "error", "error": error}


class Gemini(Strict):
    name, provider = "gemini/gemini-3.8-flash", "gcp.gemini"
    rules = (rules.plain_schemas, rules.signed_calls)

    def whole(self, say, body):
        signed = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
        calls = [replace(call, extra=signed) for call in say.calls[:1]] + say.calls[1:]
        billed = say.usage and say.usage | {"completion_tokens": 5}  # thinking shows only in the total
        return super().whole(replace(say, calls=calls, usage=billed), body)

    def error_body(self, error):
        return [{"error": error}]

    @staticmethod
    def rate_limited(seconds, quota="GenerateRequestsPerMinutePerProjectPerModel"):
        details = [
            {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": quota}]},
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"},
        ]
        return Fail(429, "You exceeded your current quota.", code=429, details=details)


class Groq(Strict):
    name, provider = "litellm/groq/openai/gpt-oss-120b", "groq"
    rules = (
        rules.plain_schemas,
        rules.at_most_images(3, "Too many images provided.  This model supports up to 3 images"),
        rules.no_empty_required,
        rules.only_message_fields("reasoning"),
    )

    def whole(self, say, body):
        return super().whole(replace(say, extra={"reasoning": "Hmm."}), body)

    def events(self, say, body):
        return super().events(replace(say, extra={"reasoning": "Hmm."}), body)

    @staticmethod
    def bad_call(message, generation):
        return Fail(
            400, message, type="invalid_request_error", code="tool_use_failed", failed_generation=generation
        )


class Mistral(Strict):
    name, provider = "litellm/mistral/mistral-large-latest", "mistral_ai"
    rules = (
        rules.plain_schemas,
        rules.no_user_after("tool"),
        rules.short_call_ids,
        rules.only_message_fields("prefix"),
        rules.at_most_images(8, "Total number of images exceeds the maximum allowed of 8."),
    )

    def call_id(self, call):
        return f"{next(self._ids):09}"

    def events(self, say, body):
        """Mistral has no `stream_options`. Its usage always comes with the finish reason."""
        for event in super().events(say, body):
            is_last = isinstance(event, dict) and any(each.get("finish_reason") for each in event["choices"])
            yield event | {"usage": say.usage} if is_last else event

    def error_body(self, error):
        return {"object": "error", **error}


class OpenRouter(Strict):
    """Claude behind OpenRouter, paid for with the user's own Anthropic key."""

    name, provider = "openrouter/anthropic/claude-sonnet-5.5", "openrouter"
    rules = Anthropic.rules

    def whole(self, say, body):
        detail = {"type": "reasoning.text", "text": "Hmm.", "signature": rules.signature_of(body), "index": 0}
        billed = say.usage | {
            "cost": 0.00002,
            "is_byok": True,
            "cost_details": {"upstream_inference_cost": 0.0004},
        }
        return super().whole(replace(say, extra={"reasoning_details": [detail]}, usage=billed), body)

    def events(self, say, body):
        for event in super().events(say, body):
            if isinstance(event, dict) and event["choices"] and "role" in event["choices"][0]["delta"]:
                event["choices"][0]["delta"] = self.whole(say, body)["choices"][0]["message"] | {
                    "content": None,
                    "tool_calls": None,
                }
            yield event

    def error_body(self, error):
        metadata = {"raw": error["message"], "provider_name": "Anthropic"}
        return {"error": {"message": "Provider returned error", "metadata": metadata}}


class RateLimited(ModelServer):
    """Allows `per_second` requests in any second. As at OpenAI, refused requests count too."""

    def __init__(self, per_second, *, retry_after=None, **options):
        super().__init__(**options)
        self.per_second, self.arrivals, self.refused = per_second, [], 0
        self.refusal = Fail(429, headers={"Retry-After": retry_after} if retry_after else {})

    def answer(self, body, headers):
        with self._lock:
            self.arrivals.append(now := time.monotonic())
            if sum(arrival > now - 1 for arrival in self.arrivals) > self.per_second:
                self.refused += 1
                return self.refusal
        return super().answer(body, headers)


PROVIDERS = [OpenAI, OpenAIChat, Anthropic, Gemini, Groq, Mistral, OpenRouter]
