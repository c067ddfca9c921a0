"""The messages of a session, and how many tokens they come to."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile

from roundpen.core.client import ToolSpec
from roundpen.core.messages import AssistantMessage, Message

CHARACTERS_PER_TOKEN = 4
IMAGE_TOKENS = 800
MESSAGE_TOKENS = 4


def estimate(message: Message) -> int:
    characters = len(message.content.encode())  # bytes, since a character of most other scripts is a token
    if isinstance(message, AssistantMessage):
        characters += sum(len(call.name) + len(json.dumps(call.arguments)) for call in message.tool_calls)
    images = len(getattr(message, "images", ()))
    return MESSAGE_TOKENS + characters // CHARACTERS_PER_TOKEN + images * IMAGE_TOKENS


class Conversation:
    """`messages` is what the model sees. `pinned` are those that no summary takes the place of."""

    def __init__(self, tools: Iterable[ToolSpec] = ()) -> None:
        self.messages: list[Message] = []
        self.pinned: list[Message] = []
        #: The window that the server turned out to have, where it differs from the client's.
        self.learned_window: int | None = None
        #: Real tokens for each estimated one.
        self.density = 1.0
        self.tool_tokens = sum(len(spec.model_dump_json()) for spec in tools) // CHARACTERS_PER_TOKEN
        self._sent: list[Message] = []
        self._earlier: list[list[Message]] = []
        self._estimated = self.tool_tokens
        self._correction = 0

    @property
    def history(self) -> list[list[Message]]:
        return [list(stretch) for stretch in (*self._earlier, self.messages)]

    @property
    def tokens(self) -> int:
        """The server's last count, and an estimate of what has been added since."""
        return self._estimated + self._correction

    @property
    def task(self) -> str:
        """The user's last task, and what they have sent since."""
        return "\n\n".join(each.content for each in (*self.pinned, *self._sent) if each.role == "user")

    def add(self, message: Message, *, is_sent: bool = False) -> None:
        self.messages.append(message)
        if is_sent:
            self._sent.append(message)
        self._estimated += estimate(message)

    def pin_task(self, task: Sequence[Message]) -> None:
        """Keep the system messages, and the user's last words, through any summary."""
        latest = list(takewhile(lambda message: message.role in ("user", "system"), reversed(task)))[::-1]
        self.pinned = [message for message in self.messages if message.role == "system"]
        self.pinned += [message for message in latest or task[:1] if message.role == "user"]
        self._sent = []

    def replace(self, messages: Sequence[Message], *, new_stretch: bool) -> None:
        if new_stretch:
            self._earlier.append(self.messages)
        self.messages = list(messages)
        self._estimated = self.tool_tokens + sum(map(estimate, messages))
        self._correction = 0

    def looks_cut(self, counted: int) -> bool:
        """Whether the server counted so few tokens that it must have dropped some."""
        return self._estimated > 4000 and 0 < counted < 0.4 * self._estimated

    def calibrate(self, counted: int) -> None:
        """Take in the server's count of the messages as they stand."""
        if counted and not self.looks_cut(counted):
            self._correction = counted - self._estimated
            self.density = min(max(counted / self._estimated, 1.0), 3.0)
        elif counted:
            self._correction = 0
