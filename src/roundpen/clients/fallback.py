"""A client that asks other models when the first one fails or refuses."""

import warnings
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from roundpen.clients.replies import known_reason
from roundpen.core.client import ClientAdapter, LLMClient, Reply, Request
from roundpen.core.errors import ContextOverflowError, ModelError, ModelFault, RoundpenWarning, SetupError
from roundpen.core.messages import Message
from roundpen.core.usage import Usage


class FallbackClient:
    """Several models as one client. Each call goes to the first, and to the next if that fails or refuses.

    A model has failed once its own retries are spent. Each fallback gives a `RoundpenWarning`, and
    `Reply.model` names the model that answered.

    Args:
        clients: The clients, in the order in which they are asked.

    Raises:
        SetupError: `clients` is empty, or holds something that is not a client.

    Example:
        ```python
        from roundpen import FallbackClient, create_client

        client = FallbackClient([create_client("ollama/qwen3"), create_client("ollama/llama3.2")])
        ```
    """

    def __init__(self, clients: Iterable[LLMClient]) -> None:
        self.clients = tuple(clients) if isinstance(clients, Iterable) else ()
        if not self.clients or not all(hasattr(client, "generate") for client in self.clients):
            raise SetupError(
                "FallbackClient needs a list of one or more clients. "
                "To make a client from a model's name, use create_client(NAME)."
            )

    def __repr__(self) -> str:
        return f"FallbackClient({list(self.clients)!r})"

    @property
    def model_slug(self) -> str:
        """The name of the first model."""
        return self.clients[0].model_slug

    @property
    def context_window(self) -> int:
        """The smallest of the models' windows, so that any of them can take over the conversation."""
        return min(client.context_window for client in self.clients)

    @property
    def supports_tools(self) -> bool:
        """Whether the first model takes native tool calls."""
        return ClientAdapter(self.clients[0]).supports("tools")

    @property
    def supports_images(self) -> bool:
        """Whether any of the models can see images. One that cannot gets a note in place of each image."""
        return any(ClientAdapter(client).supports("images") for client in self.clients)

    @property
    def supports_streaming(self) -> bool:
        """Whether any of the models streams its replies."""
        return any(ClientAdapter(client).supports("streaming") for client in self.clients)

    def describe(self) -> dict[str, Any]:
        """Describe the settings that affect the models' replies.

        Returns:
            The first client's settings, with a list of those of the others under `fallbacks`.
        """
        first, *others = (
            ClientAdapter(client).describe() or {"model": client.model_slug} for client in self.clients
        )
        return first | {"fallbacks": [*first.get("fallbacks", ()), *others]}

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Keep the connections of every client open between calls. Use it with `async with`.

        Raises:
            SetupError: One of the clients cannot be set up. This shows at once, before that client is needed.
        """
        async with AsyncExitStack() as stack:
            for client in self.clients:
                await stack.enter_async_context(ClientAdapter(client).connected())
            yield

    async def generate(self, request: Request) -> Reply:
        """Ask each model in turn until one answers.

        Args:
            request: The messages, the tools and the format of the answer.

        Returns:
            The first reply that the provider did not stop, or else the last that it did. Its usage includes
            the stopped replies before it, since providers bill for them.

        Raises:
            ContextOverflowError: The request is too large. That calls for compaction, not for another model.
            ModelError: Every model failed.
        """
        stream = _Stream(request.on_text) if request.on_text else None
        reply, usage, problems = None, Usage(), list[str]()
        faults: list[ModelFault] = []
        for client in self.clients:
            if problems:
                warnings.warn(
                    f"{problems[-1]} Falling back to {client.model_slug}.", RoundpenWarning, stacklevel=2
                )
                if stream:
                    stream.start_again(client.model_slug)
            try:
                reply = await ClientAdapter(client).generate(
                    _request_for(client, replace(request, on_text=stream))
                )
            except ContextOverflowError:
                raise
            except ModelError as error:
                problems.append(_problem_of(client, error))
                faults.append(error.fault)
                continue
            usage += reply.usage
            reply = reply.model_copy(update={"usage": usage})
            reason = known_reason(reply.finish_reason)
            if reason not in ("content_filter", None):
                return reply
            fault = "refused to answer" if reason else f"stopped with the reason {reply.finish_reason!r}"
            problems.append(f"{client.model_slug} {fault}.")
        summary = f"No model answered. {' '.join(problems)}"
        if reply is None:
            raise ModelError(summary, fault=faults[0])
        warnings.warn(summary, RoundpenWarning, stacklevel=2)
        return reply

    def _secrets_to_redact(self) -> list[str]:
        return [secret for client in self.clients for secret in ClientAdapter(client).secrets()]


class _Stream:
    """Passes streamed text on. Text cannot be taken back, so a line marks where an abandoned reply ends."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text, self._has_text = on_text, False

    def __call__(self, piece: str) -> None:
        self._has_text |= bool(piece)
        self._on_text(piece)

    def start_again(self, model: str) -> None:
        if self._has_text:
            self._on_text(f"\n[This reply was abandoned. {model} starts again.]\n")
        self._has_text = False


def _problem_of(client: LLMClient, error: ModelError) -> str:
    text = f"{str(error).rstrip('.')}."
    return text if client.model_slug in text else f"{client.model_slug} failed: {text}"


def _request_for(client: LLMClient, request: Request) -> Request:
    """A model that cannot see is told where each image was."""

    def without_images(message: Message) -> Message:
        if not getattr(message, "images", ()):
            return message
        content = f"{message.content}\n[An image is left out here: this model cannot see images.]"
        return message.model_copy(update={"content": content, "images": ()})

    if ClientAdapter(client).supports("images"):
        return request
    return replace(request, messages=[without_images(message) for message in request.messages])
