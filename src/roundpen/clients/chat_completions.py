"""OpenAI's Chat Completions API, which most servers speak."""

import re
from typing import TYPE_CHECKING, Unpack

from roundpen.clients.chat_format import Json, StreamedCompletion, read_completion, request_body
from roundpen.clients.failures import Failure
from roundpen.clients.openai_sdk import OPENAI_URL, OpenAIClient, post
from roundpen.clients.options import ClientOptions
from roundpen.clients.responses import ResponsesRoute
from roundpen.clients.shaping import mark_for_cache
from roundpen.core.client import Reply, Request

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class ChatCompletionsClient(OpenAIClient):
    """A client for OpenAI, or for any server with a compatible API, such as vLLM, llama.cpp or Ollama.

    One client serves any number of sessions, event loops and threads, and can be pickled. Making one is cheap,
    because the SDK is imported when the client first connects.

    `OPENAI_API_KEY` is sent only to OpenAI, or to `OPENAI_BASE_URL`. Any other server gets `api_key`, the
    variable that `api_key_env` names, or the placeholder "none".

    GPT 5.6 and later take tools only through OpenAI's Responses API, so the client sends those calls there. If a
    server refuses streaming, `stream_options` or the name `max_tokens`, the client adapts and remembers.

    Args:
        model: The server's name for the model, with no provider in front.
        **options: Any of `ClientOptions`.

    Raises:
        SetupError: An option is wrong, or the server is OpenAI's and there is no key.

    Example:
        ```python
        from roundpen import Agent, ChatCompletionsClient

        client = ChatCompletionsClient("gpt-6.1-sol", reasoning_effort="low")
        print(Agent(client, "analyst").run_sync("What is the 100th prime?", output_dir="out").answer)
        ```
    """

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        super().__init__(model, **options)
        # OpenAI's reasoning models refuse the old name, and some other servers ignore the new one.
        self._limit_field = "max_completion_tokens" if self._endpoint.url == OPENAI_URL else "max_tokens"
        self._asks_for_usage = True
        self._was_sent_to_responses = False

    async def _call(self, link: "AsyncOpenAI", request: Request) -> Reply:
        if self._was_sent_to_responses or (request.tools and self._is_known_to_refuse_tools()):
            return await ResponsesRoute(self.model_slug, self._sampling, self._extra_body).call(link, request)
        stream = StreamedCompletion(request.on_text)
        completion = await post(link, "/chat/completions", self._body(request), stream.add)
        return read_completion(
            stream.completion() if completion is None else completion, request, self.model_slug
        )

    def _is_known_to_refuse_tools(self) -> bool:
        """OpenAI refuses tools here while a model reasons: from GPT-5.4 on if asked to, from 5.6 on by default.

        Another server may offer the same model through this API alone, so there the refusal has to come first.
        """
        named = re.match(r"gpt-(\d+)(?:\.(\d+))?", self.model_slug)
        effort = (self._sampling | self._extra_body).get("reasoning_effort")
        if self._endpoint.url != OPENAI_URL or not named or effort == "none":
            return False
        return (int(named[1]), int(named[2] or 0)) >= ((5, 4) if effort else (5, 6))

    def _body(self, request: Request) -> Json:
        body = {"model": self.model_slug, **request_body(request, self.model_slug), **self._sampling}
        if "max_tokens" in body:
            body[self._limit_field] = body.pop("max_tokens")
        if self.model_slug.startswith("anthropic/claude"):  # at OpenRouter, or a gateway like it
            mark_for_cache(body["messages"], on_messages=False)
        if request.on_text:
            body["stream"] = True
            if self._asks_for_usage:
                body["stream_options"] = {"include_usage": True}
        return body | self._extra_body

    def _adapt(self, failure: Failure, request: Request) -> bool:
        if failure.status in (400, 404) and re.search(r"supported.*v1/responses", failure.message, re.DOTALL):
            self._was_sent_to_responses = True
            return True
        if failure.status in (400, 422):
            if request.on_text and "stream_options" in failure.details:
                self._asks_for_usage = False
                return True
            if "max_tokens" in self._sampling and "'max_completion_tokens' instead" in failure.message:
                self._limit_field = "max_completion_tokens"
                return True
        return super()._adapt(failure, request)
