"""Judging a reply: whether it is complete, cut off, filtered or a bad call, in any provider's words."""

import re
from collections.abc import Sequence

from roundpen.clients.failures import Failure
from roundpen.clients.text_calls import recover_calls
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.messages import AssistantMessage, ToolCall
from roundpen.core.text import clip
from roundpen.core.usage import Usage

_SYNONYMS = {
    "stop": "end_turn stop_sequence eos eos_token complete completed done finished",
    "tool_calls": "tool_call tool_use function_call",
    "length": "max_tokens max_output_tokens model_length model_context_window_exceeded pause_turn",
    "content_filter": "refusal safety recitation prohibited_content blocklist spii image_safety sensitive "
    "content_filtered guardrail_intervened",
    "bad_call": "function_call_filter malformed_function_call unexpected_tool_call malformed_tool_use",
}
_REASONS = {word: reason for reason, words in _SYNONYMS.items() for word in (reason, *words.split())}
# The gpt-oss models sometimes write a marker of their prompt format after a tool's name.
_CHANNEL_MARKER = re.compile(r"<\|channel\|>\w*")


def known_reason(stated: str) -> str | None:
    """Roundpen's word for a finish reason, if it has one. Gemini adds the cause after a colon."""
    return _REASONS.get(stated.partition(":")[0].strip().lower() or "stop")


def is_known_fault(stated: str) -> bool:
    """Whether a finish reason is known to mean an incomplete reply. It then outweighs any other that is stated."""
    return known_reason(stated) in ("length", "content_filter", "bad_call")


def may_hold_calls(reply: Reply) -> bool:
    """Whether calls in the reply may be run. Of a reply that is cut off, the agent runs all but the last."""
    return known_reason(reply.finish_reason) in ("stop", "tool_calls", "length")


def judge(reply: Reply, tools: Sequence[ToolSpec] = ()) -> Reply:
    """Give the reply one of Roundpen's finish reasons, and keep only the calls that may be run.

    A reason that is not known stays as the provider stated it, and the reply then counts as incomplete.
    A reply that ended for a call and has none is a bad call, unless its text holds a call of one of `tools`.
    """
    stated, message = reply.finish_reason, reply.message
    reason = known_reason(stated) or stated
    if reason == "tool_calls" and not message.tool_calls:
        if (message := recover_calls(message, tools)).tool_calls:
            return judge(reply.model_copy(update={"message": message}))
        detail = "the reply announces a tool call, but holds none"
        return reply.model_copy(update={"finish_reason": "bad_call", "finish_detail": detail})
    calls = tuple(map(_without_marker, message.tool_calls)) if may_hold_calls(reply) else ()
    if calls and reason == "stop":
        reason = "tool_calls"
    if (reason, calls) == (stated, message.tool_calls):
        return reply
    explains = reason in ("content_filter", "bad_call") and stated != reason
    return reply.model_copy(
        update={
            "message": message.model_copy(update={"tool_calls": calls}),
            "finish_reason": reason,
            "finish_detail": reply.finish_detail or (stated if explains else None),
        }
    )


def reply_for_bad_call(failure: Failure, tools: Sequence[ToolSpec], explanation: str) -> Reply:
    """The reply that stands for a call which the server could not parse, and reported as an error.

    A call whose only fault is a channel marker is recovered. The server bills nothing that can be counted.
    """
    usage, written = Usage(calls=1, cost=0.0), failure.failed_generation
    if _CHANNEL_MARKER.search(failure.message):
        message = recover_calls(AssistantMessage(content=_CHANNEL_MARKER.sub("", written, count=1)), tools)
        if message.tool_calls:
            return Reply(message=message, usage=usage)
    detail = f"{explanation}. The call was: {clip(written, 1000)}" if written else explanation
    return Reply(message=AssistantMessage(), usage=usage, finish_reason="bad_call", finish_detail=detail)


def _without_marker(call: ToolCall) -> ToolCall:
    name = call.name.partition("<|")[0]
    return call.model_copy(update={"name": name}) if name and name != call.name else call
