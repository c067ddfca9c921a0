"""Keeping content, and keys, out of what is written."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

from roundpen.core.events import ModelReplied
from roundpen.core.messages import ToolCall
from roundpen.core.modes import Redaction

MODES: tuple[Redaction, ...] = get_args(Redaction)
SHORTEST_KEY = 8
#: What a record has in the place of an API key.
KEY_MARK = "[key]"

# A text is redacted unless its field is listed, so a field that is added later starts out safe.
#: Roundpen's own words, and the program's.
STRUCTURE = frozenset(
    {"type", "agent", "role", "id", "call_id", "status", "outcome", "purpose", "finish_reason", "media_type"}
    | {"model", "tool", "handoff", "backend", "sandbox", "versions", "sha256", "config_hash", "redaction"}
    | {"run_id", "trace_id", "span_id", "started_at", "finished_at", "resumed_at", "usage_by_agent"}
    | {"finish_tools", "kind", "parent_call_id"}
)
NAMES = frozenset({"name", "path", "paths", "named", "inputs", "files", "host"})
#: Objects whose keys are content too.
FREE_FORM = frozenset({"arguments", "parameters", "settings", "omitted"})
DROPPED: dict[str, Any] = {"provider_data": {}, "images": [], "claims": [], "request": None, "origin": None}


def stricter(*modes: Redaction) -> Redaction:
    return max(modes, key=MODES.index)


@dataclass
class Redactor:
    """Redacted records keep their shape, so every reader still opens them. `tools` are names that stay."""

    mode: Redaction
    keys: set[bytes] = field(default_factory=set)
    tools: set[str] = field(default_factory=set)

    def add_keys(self, keys: Iterable[str]) -> None:
        self.keys.update(
            key.strip().encode(errors="replace") for key in keys if len(key.strip()) >= SHORTEST_KEY
        )

    def holds_a_key(self, text: str) -> bool:
        return any(key in text.encode(errors="replace") for key in self.keys)

    def redact(self, value: Any, name: str = "") -> Any:
        """`value` is JSON data, and `name` the field that holds it."""
        if self.mode == "none" or name in STRUCTURE:
            return value
        if name in DROPPED:
            return DROPPED[name]
        if isinstance(value, list):
            return [self.redact(each, name) for each in value]
        if isinstance(value, dict) and name in FREE_FORM:
            if self.mode == "strict":
                return {"sha256": _hash(value)}
            return {key: self._stand_in(each) for key, each in value.items()}
        if isinstance(value, dict):
            return {key: self.redact(each, key) for key, each in value.items()}
        is_kept = not (value and isinstance(value, str)) or (name == "name" and value in self.tools)
        return value if is_kept or (name in NAMES and self.mode != "strict") else self._stand_in(value)

    def encode(self, data: Any, *, indent: int | None = None) -> bytes:
        """JSON and a newline, with no key in it."""
        encoded = _encode(data, indent)
        if any(key in encoded for key in self.keys):
            encoded = _encode(self.without_keys(data), indent)
        return encoded + b"\n"

    def without_keys(self, data: Any) -> Any:
        """JSON data with the keys taken out of its texts. A key made of digits leaves its numbers alone."""
        if isinstance(data, dict):
            return {self.without_keys(name): self.without_keys(value) for name, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.without_keys(each) for each in data]
        if isinstance(data, str):
            for key in sorted(self.keys, key=len, reverse=True):
                data = data.replace(key.decode(), KEY_MARK)
        return data

    def _stand_in(self, value: Any) -> str:
        if self.mode == "strict":
            return f"sha256:{_hash(value)}"
        return f"[redacted: {len(_as_text(value))} characters]"


def altered_calls(event: ModelReplied) -> set[str]:
    """The ids of a recorded reply's calls that had an API key taken out, and so must not be run again."""
    if event.altered_calls is not None:
        return set(event.altered_calls)
    return {call.id for call in event.reply.message.tool_calls if _looks_altered(call)}


def _looks_altered(call: ToolCall) -> bool:
    """The first release did not mark such calls, and `[key]` is also ordinary code, as in `table[key]`.

    So it counts only between quotes, or where it is no subscript and the call has no other word `key`.
    """
    text = "\n".join(value for value in call.arguments.values() if isinstance(value, str))
    if re.search(r"""["']\[key\]["']""", text):
        return True
    return bool(re.search(r"(?<![\w\])])\[key\]", text)) and not re.search(
        r"\bkey\b", text.replace(KEY_MARK, "")
    )


def _encode(data: Any, indent: int | None) -> bytes:
    text = json.dumps(data, ensure_ascii=False, indent=indent, separators=None if indent else (",", ":"))
    return text.encode(errors="backslashreplace")  # which is how JSON spells a lone surrogate


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _hash(value: Any) -> str:
    return hashlib.sha256(_as_text(value).encode(errors="backslashreplace")).hexdigest()
