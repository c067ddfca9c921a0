"""Calling the model, and keeping the books on it."""

from collections.abc import Sequence

from roundpen.clients.replies import judge, may_hold_calls
from roundpen.clients.text_calls import recover_calls
from roundpen.core.client import Reply, Request
from roundpen.core.events import ModelReplied, ModelStarted, Purpose, TextStreamed
from roundpen.core.messages import Message, UserMessage
from roundpen.session.state import AgentState

EMPTY = "(no reply)"


async def ask_for_turn(state: AgentState, reminder: Sequence[Message] = ()) -> Reply:
    """Send the conversation, and add the reply to it. A reminder is sent last, and is not kept."""
    conversation, specs = state.conversation, [tool.spec for tool in state.tools.values()]
    on_text = (lambda text: state.emit(TextStreamed, text=text)) if state.shared.listeners else None
    reply = await _generate(
        state, "turn", Request((*_visible(state), *reminder), tools=specs, on_text=on_text)
    )

    message = recover_calls(reply.message, specs) if may_hold_calls(reply) else reply.message
    if not (message.tool_calls or message.content.strip()):  # providers reject an empty one in the history
        message = message.model_copy(update={"content": EMPTY})
    reply = reply.model_copy(update={"message": message})

    counted = reply.prompt_tokens
    if not reply.usage.cached_tokens and conversation.looks_cut(counted):
        state.warn_user(
            f"The server of {reply.model} counts far fewer tokens than it is sent, so it is "
            "probably truncating the prompt. Raise its context length (on Ollama: OLLAMA_CONTEXT_LENGTH or "
            "num_ctx), or set the client's context_window to what it is."
        )
    conversation.calibrate(counted)
    conversation.add(message)
    _account_for(state, "turn", reply)
    return reply


async def ask_for_summary(state: AgentState, prompt: str) -> str:
    """Return the summary, or "" if the provider stopped the reply."""
    reply = await _generate(state, "summary", Request([UserMessage(content=prompt)]))
    _account_for(state, "summary", reply)
    return reply.message.content.strip() if reply.is_complete or reply.finish_reason == "length" else ""


async def _generate(state: AgentState, purpose: Purpose, request: Request) -> Reply:
    state.emit(ModelStarted, purpose=purpose)
    # A client of the user's own has not judged its reply.
    return judge(await state.client.generate(request), request.tools)


def _account_for(state: AgentState, purpose: Purpose, reply: Reply) -> None:
    state.run.tracker.record(state.path, reply.usage)
    state.emit(ModelReplied, purpose=purpose, reply=reply)
    if reply.finish_reason != "bad_call" and (
        unmetered_limit := state.run.tracker.unmetered_limit(reply.usage)
    ):
        state.warn_user(f"For {reply.model}, the budget's {unmetered_limit}.")


def _visible(state: AgentState) -> Sequence[Message]:
    messages = state.conversation.messages
    if state.client.supports("images"):
        return tuple(messages)
    return [
        each.model_copy(update={"images": ()}) if getattr(each, "images", ()) else each for each in messages
    ]
