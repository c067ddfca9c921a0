"""An outside agent's model calls, as the events of a run.

Each request repeats the conversation, so only what is new in it is kept. The result of a tool call arrives in a
later request, and is put with its call.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from roundpen.core import events
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolMessage
from roundpen.core.text import clip
from roundpen.gateway.call import ModelCall

MAX_TEXT = 200_000
MAX_NOTICES = 100
#: A message that starts with this many characters of the one before it is stored without them.
LONG_START = 4000
#: Bytes of an agent's own messages that one record holds. The model's replies are always kept.
MAX_KEPT = 256 * 1024**2


@dataclass
class _Turn:
    """`before` are the messages and notices that came since the turn before."""

    before: list[events.Event]
    started: float
    replied: events.ModelReplied
    results: list[events.ToolFinished] = field(default_factory=list)


class Journal:
    """Collects the calls of one run. Calls that overlap, as those of sub-agents do, are in the order of their ends."""

    def __init__(self, agent: str, model: str) -> None:
        self.agent, self.model = agent, model
        self.tools: dict[str, ToolSpec] = {}
        self._turns: list[_Turn] = []
        self._asides: list[events.Event] = []
        self._waiting: dict[str, tuple[_Turn, ToolCall]] = {}
        self._seen: set[bytes] = set()
        self._last_texts: dict[str, str] = {}
        self._notices = self._kept = 0

    def add_notice(self, text: str) -> None:
        self._notices += 1
        if self._notices <= MAX_NOTICES:
            last = " Later notices are not recorded." if self._notices == MAX_NOTICES else ""
            self._asides.append(events.Notice(agent=self.agent, text=text + last))

    def add_call(self, call: ModelCall) -> None:
        """Add a call that has ended. One that the model never worked on adds only the tools' results in it."""
        is_turn = bool(call.reply or call.usage.calls)
        roles = [message.role for message in call.messages]
        last_reply = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
        for place, message in enumerate(call.messages):
            self._add_message(message, call.started, is_latest=place >= last_reply, is_turn=is_turn)
        if is_turn:
            self.tools |= {tool.name: tool for tool in call.tools}
            self._add_reply(call)

    def events(self) -> Iterator[events.Event]:
        for number, turn in enumerate(self._turns, 1):
            yield from turn.before
            yield events.TurnStarted(agent=self.agent, time=turn.started, turn=number)
            yield turn.replied
            for result in turn.results:
                yield events.ToolStarted(agent=self.agent, time=turn.replied.time, call=result.call)
                yield result
            ended = max(event.time for event in (turn.replied, *turn.results))
            yield events.TurnFinished(agent=self.agent, time=ended, turn=number)
        yield from self._asides

    def _add_message(self, message: Message, sent: float, *, is_latest: bool, is_turn: bool) -> None:
        """What follows the model's last reply is new even if its words are not, such as a second "Go on."."""
        is_new = (mark := _fingerprint(message)) not in self._seen
        if isinstance(message, ToolMessage) and message.call_id in self._waiting and (is_new or is_latest):
            turn, call = self._waiting.pop(message.call_id)
            result = cast(ToolMessage, self._fitted(message, name=call.name))
            turn.results.append(
                events.ToolFinished(
                    agent=self.agent,
                    time=sent,
                    call=call,
                    result=result,
                    outcome="error" if message.is_error else "ok",
                    duration=max(sent - turn.replied.time, 0),
                )
            )
        elif is_turn and (is_new or (is_latest and not isinstance(message, SystemMessage | ToolMessage))):
            if self._kept <= MAX_KEPT and (message.content or getattr(message, "tool_calls", None)):
                added = events.MessageAdded(
                    agent=self.agent, time=sent, message=self._fitted(self._rest_of(message))
                )
                self._asides.append(added)
        else:
            return
        self._seen.add(mark)

    def _add_reply(self, call: ModelCall) -> None:
        reply = call.reply or Reply(message=AssistantMessage(), finish_reason="incomplete")
        message = reply.message.model_copy(update={"provider_data": {}})
        facts = {"usage": call.usage, "latency": time.time() - call.started, "model": self.model}
        reply = reply.model_copy(update={"message": message, **facts})
        replied = events.ModelReplied(agent=self.agent, purpose="turn", reply=reply)
        self._turns.append(turn := _Turn(self._asides, call.started, replied))
        self._asides = []
        self._seen.add(_fingerprint(AssistantMessage(content=message.content)))
        for each in message.tool_calls:
            self._seen.add(_fingerprint(AssistantMessage(tool_calls=(each,))))
            self._waiting[each.id] = turn, each

    def _rest_of(self, message: Message) -> Message:
        """Some agents put the whole history into one message, which grows with each call."""
        last, self._last_texts[message.role] = self._last_texts.get(message.role, ""), message.content
        known = len(os.path.commonprefix([last, message.content]))  # noqa: RUF071 (these are no paths)
        if known < LONG_START:
            return message
        note = f"[The first {known:,} characters of the last {message.role} message, and then:]\n"
        return message.model_copy(update={"content": note + message.content[known:]})

    def _fitted(self, message: Message, **fields: object) -> Message:
        """A message, cut to the size that the record has room for."""
        if self._kept > MAX_KEPT:
            return message.model_copy(update={"content": "[left out]", "images": (), **fields})
        fitted = message.model_copy(update={"content": clip(message.content, MAX_TEXT), **fields})
        self._kept += len(fitted.model_dump_json())
        if self._kept > MAX_KEPT:
            self.add_notice("The record is full, so the agent's later messages are left out.")
        return fitted


def _fingerprint(message: Message) -> bytes:
    """Agents trim a reply's white space and renumber its calls when they send it back, so neither counts."""
    calls = [(call.name, call.arguments) for call in getattr(message, "tool_calls", ())]
    facts = [message.role, message.content.strip(), calls, getattr(message, "call_id", None)]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for image in getattr(message, "images", ()):
        digest.update(image.data)
    return digest.digest()
