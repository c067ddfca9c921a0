"""Keeping the conversation inside the context window.

Older turns give way to a summary. Only whole turns go, so a call is never parted from its result, and those
that stay are the same objects, so what a provider signed comes back unchanged.
"""

import json
from collections.abc import Sequence

from roundpen.core.errors import ContextOverflowError
from roundpen.core.events import ContextCompacted
from roundpen.core.messages import AssistantMessage, Image, Message, ToolMessage, UserMessage
from roundpen.core.text import clip
from roundpen.session.conversation import CHARACTERS_PER_TOKEN, estimate
from roundpen.session.model import ask_for_summary
from roundpen.session.state import AgentState

Turn = list[Message]

KEPT_SHARE = 0.45
SUMMARY_SHARE = 0.3
SMALLEST_RESULT = 200
SMALLEST_WINDOW = 2000
SUMMARY_ATTEMPTS = 4
TO_FIT = " to fit the context window"

REQUEST = """\
Summarize the work below, so that it can go on from your summary alone. Keep what the user asked for, findings \
with their exact numbers, the files and Python variables that exist now, what failed, and what is left to do. \
Use at most {words} words.

The task:
{task}

The work so far:
{transcript}"""
HEADING = (
    "Summary of your earlier turns, which are no longer shown. Files and variables are as you left them.\n\n"
)


def is_past_cutoff(state: AgentState) -> bool:
    return state.conversation.tokens > state.agent.context_summarization_cutoff * _window(state)


async def compact_after(overflow: ContextOverflowError, state: AgentState, attempt: int) -> None:
    """Learn what the server's refusal teaches, and make the request smaller. Each attempt cuts deeper."""
    conversation = state.conversation
    conversation.calibrate(overflow.prompt_tokens or 0)
    # The room may be less than the stated window: the server sets some aside for the reply.
    stated = overflow.context_window or _window(state)
    conversation.learned_window = min(stated, max(conversation.tokens, SMALLEST_WINDOW))
    if not await compact(state, squeeze=2**attempt) and not await compact(state, squeeze=64):
        raise ContextOverflowError(
            f"The task, the system prompt and the tools alone do not fit the model's window. {overflow}",
            context_window=overflow.context_window,
        ) from overflow


async def compact(state: AgentState, squeeze: int = 1) -> bool:
    """Make the conversation smaller. Returns whether there was anything to take out."""
    conversation = state.conversation
    pinned = {id(message) for message in conversation.pinned}
    turns = split_turns([message for message in conversation.messages if id(message) not in pinned])
    if not turns:
        return False
    allowed = state.agent.context_summarization_cutoff * _window(state) / conversation.density
    room = max(allowed - conversation.tool_tokens - _size(conversation.pinned), 0.2 * allowed) / squeeze
    older, kept = choose(turns, int(KEPT_SHARE * room))
    summary: list[Message] = []
    if older:
        text = await _summarise(
            state, [message for turn in older for message in turn], int(SUMMARY_SHARE * room)
        )
        summary = [UserMessage(content=HEADING + text)]
    conversation.replace(_assemble(conversation.messages, pinned, summary, kept), new_stretch=bool(older))
    state.emit(ContextCompacted, messages=tuple(conversation.messages), summarised=bool(older))
    return True


def split_turns(messages: Sequence[Message]) -> list[Turn]:
    """Each reply with all that follows it. What comes before the first, an earlier summary say, is a turn too."""
    turns: list[Turn] = []
    for message in messages:
        if isinstance(message, AssistantMessage) or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def choose(turns: Sequence[Turn], budget: int) -> tuple[list[Turn], list[Turn]]:
    """The turns to summarise, and the newest to keep within `budget`. Something always changes."""
    *older, last = turns
    kept = [_shrink(last, budget)]
    if _size(kept[0]) > budget or (not older and kept[0] == last):
        return list(turns), []
    budget -= _size(kept[0])
    while len(older) > len(kept) + 1 and (budget := budget - _size(older[-1])) >= 0:
        kept.insert(0, older.pop())
    return older, kept


def _shrink(turn: Turn, budget: int) -> Turn:
    """Make the turn fit. The model has not seen it yet, so it keeps the newest images that there is room for."""
    shrunk = turn
    for dropped in range(sum(len(_images_of(message)) for message in turn) + 1):
        shrunk = whole = _without_first_images(turn, dropped)
        limit = budget * CHARACTERS_PER_TOKEN
        while _size(shrunk) > budget and limit >= SMALLEST_RESULT:
            shrunk = [_cut(message, limit) for message in whole]
            limit //= 2
        if _size(shrunk) <= budget:
            break
    return shrunk


def _cut(message: Message, limit: int) -> Message:
    if isinstance(message, AssistantMessage):
        return message
    return message.model_copy(update={"content": clip(message.content, limit, note=TO_FIT)})


def _without_first_images(turn: Turn, count: int) -> Turn:
    kept = []
    for message in turn:
        images = _images_of(message)
        if dropped := min(count, len(images)):
            count -= dropped
            note = f"\n[{dropped} of {len(images)} images left out{TO_FIT}]"
            kept.append(
                message.model_copy(update={"content": message.content + note, "images": images[dropped:]})
            )
        else:
            kept.append(message)
    return kept


def _images_of(message: Message) -> Sequence[Image]:
    return message.images if isinstance(message, UserMessage | ToolMessage) else ()


def _assemble(
    messages: Sequence[Message], pinned: set[int], summary: list[Message], kept: list[Turn]
) -> list[Message]:
    """The pinned messages, the summary and the kept turns. A task that came after a kept turn stays after it."""
    tail = [message for turn in kept for message in turn]
    merged: list[Message] = []
    rest = list(messages)
    while tail:
        message = rest.pop()
        merged.append(message if id(message) in pinned else tail.pop())
    return [*(message for message in rest if id(message) in pinned), *summary, *reversed(merged)]


async def _summarise(state: AgentState, messages: Sequence[Message], tokens: int) -> str:
    conversation = state.conversation
    task = "\n".join(message.content for message in conversation.pinned if message.role == "user")
    length = max(tokens * CHARACTERS_PER_TOKEN, SMALLEST_RESULT)
    limit = int(0.55 * _window(state) / conversation.density * CHARACTERS_PER_TOKEN)
    for _ in range(SUMMARY_ATTEMPTS):
        prompt = REQUEST.format(
            words=min(max(tokens // 2, 30), 600),
            task=clip(task, limit // 5),
            transcript=_transcript(messages, limit),
        )
        try:
            summary = await ask_for_summary(state, prompt)
        except ContextOverflowError as overflow:
            conversation.learned_window = min(_window(state), overflow.context_window or _window(state))
            limit = min(limit, len(prompt), _window(state) * CHARACTERS_PER_TOKEN) // 2
            continue
        return clip(summary, max(length, 1000)) if summary else _transcript(messages, length)
    return _transcript(messages, length)


def _transcript(messages: Sequence[Message], limit: int) -> str:
    """The messages as plain text of about `limit` characters. The longest lose the most."""
    lines = [f"{message.role}: {message.content}{_calls_of(message)}" for message in messages]
    each = limit
    while sum(min(len(line), each) for line in lines) > 0.8 * limit and each > SMALLEST_RESULT:
        each = each * 3 // 4
    return clip("\n".join(clip(line, each) for line in lines), limit)


def _calls_of(message: Message) -> str:
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    return "".join(f"\n{call.name} {json.dumps(call.arguments, ensure_ascii=False)}" for call in calls)


def _window(state: AgentState) -> int:
    return state.conversation.learned_window or state.agent.client.context_window


def _size(messages: Sequence[Message]) -> int:
    return sum(map(estimate, messages))
