"""Keeping a model's `<think>` text apart from its answer."""

import re
from collections.abc import Callable

_OPENERS = ("<think>", "<thinking>")
_LEADING = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>|\Z)\s*", re.DOTALL)
# Some chat templates write the opening tag themselves, so the reply holds only the closing one.
_CLOSER = re.compile(r"^</think>$\s*", re.MULTILINE)


def split_thinking(text: str) -> tuple[str | None, str]:
    """The thinking that `text` starts with, and the rest. A tag further on is part of the answer."""
    thoughts = []
    while leading := _LEADING.match(text):
        thoughts.append(leading[2].strip())
        text = text[leading.end() :]
    if not thoughts and (closer := _CLOSER.search(text)):
        before = text[: closer.start()]
        if "<think>" not in before and before.count("```") % 2 == 0:
            thoughts, text = [before.strip()], text[closer.end() :]
    return "\n\n".join(thoughts).strip() or None, text


class AnswerStream:
    """Passes streamed text on, from where the thinking ends."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._held: str | None = ""
        self._closer = ""

    def __call__(self, piece: str) -> None:
        if self._held is None:
            self._on_text(piece)
            return
        self._held = self._skip_thinking(self._held + piece)
        if not self._closer and not any(opener.startswith(self._held) for opener in _OPENERS):
            held, self._held = self._held, None
            self._on_text(held)

    def _skip_thinking(self, text: str) -> str:
        while True:
            if self._closer:
                _, closed, rest = text.partition(self._closer)
                if not closed:
                    return text[-len(self._closer) :]
                text, self._closer = rest, ""
            text = text.lstrip()  # white space that was held would be scanned again with each piece
            opener = next((opener for opener in _OPENERS if text.startswith(opener)), None)
            if opener is None:
                return text
            self._closer = opener.replace("<", "</")
