"""OpenAI's Chat Completions API, which most servers speak."""

from typing import TYPE_CHECKING, Unpack

from roundpen.clients.chat_format import Json, StreamedCompletion, cache_points, read_completion, request_body
from roundpen.clients.failures import Failure
from roundpen.clients.openai_sdk import OPENAI_URL, OpenAIClient, post
from roundpen.clients.options import ClientOptions
from roundpen.core.client import Reply, Request

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class ChatCompletionsClient(OpenAIClient):
    """A model at OpenAI, or at the compatible server that `base_url` names, such as vLLM or llama.cpp.

    OPENAI_API_KEY goes only to OpenAI, or to OPENAI_BASE_URL. Any other server gets `api_key`, or the
    variable that `api_key_env` names.
    """

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(model, **options)
        # OpenAI's reasoning models refuse the old name, and some other servers ignore the new one.
        self._limit_field = "max_completion_tokens" if self._endpoint.url == OPENAI_URL else "max_tokens"
        self._asks_for_usage = True

    async def _call(self, link: "AsyncOpenAI", request: Request) -> Reply:
        stream = StreamedCompletion(request.on_text)

        def on_event(chunk: Json | None) -> None:
            if chunk is None:
                stream.finish_reason = stream.finish_reason or "stop"
            else:
                stream.add(chunk)

        completion = await post(link, "/chat/completions", self._body(request), on_event)
        return read_completion(
            stream.completion() if completion is None else completion, request, self.model_slug
        )

    def _body(self, request: Request) -> Json:
        body = {"model": self.model_slug, **request_body(request, self.model_slug), **self._sampling}
        if "max_tokens" in body:
            body[self._limit_field] = body.pop("max_tokens")
        if self.model_slug.startswith("anthropic/claude"):  # at OpenRouter, or a gateway like it
            for message in cache_points(body["messages"]):
                if isinstance(message["content"], str):
                    message["content"] = [{"type": "text", "text": message["content"]}]
                message["content"][-1]["cache_control"] = {"type": "ephemeral"}
        if request.on_text:
            body["stream"] = True
            if self._asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        return body | self._extra_body

    def _adapt(self, failure: Failure, request: Request) -> bool:
        if failure.status in (400, 422):
            if request.on_text and "stream_options" in failure.details:
                self._asks_for_usage = False
                return True
            if "max_tokens" in self._sampling and "'max_completion_tokens' instead" in failure.message:
                self._limit_field = "max_completion_tokens"
                return True
        return super()._adapt(failure, request)
