"""What a request may hold.

Providers keep adding ways to reach the network, to use stored data and to be billed apart from tokens. So these
are lists of what is known to do none of that, and everything else is refused.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from roundpen.clients.chat_format import Json
from roundpen.gateway.server import RefusedError

#: Fields that are harmless only with these values. The others store a reply, or change what it costs.
VALUES: dict[str, tuple[Any, ...]] = {
    "stream": (True, False),
    "n": (1,),
    "store": (False,),
    "background": (False,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default", "standard_only"),
    "speed": ("standard",),
}
#: Fields that are objects, with the keys that they may have.
KEYS = {
    "reasoning": {"effort", "summary", "generate_summary", "context", "max_tokens", "enabled", "exclude"},
    "context_management": {"edits"},
    "output_config": {"effort", "format", "task_budget"},
    "stream_options": {"include_usage", "include_obfuscation"},
    "prompt_cache_options": {"mode", "ttl"},
}
#: The fields of a message or of a part that hold more parts.
_NESTED = ("content", "output", "source", "file", "images", "tool")
#: Those that name a file. It has to be in the request itself, or the provider would fetch it.
_REFERENCE = re.compile(r"(url|uri|file_id|file_data|audio|embeds)$", re.IGNORECASE)
_INLINE = ("data:image/", "data:application/pdf", "data:text/")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The allow-lists of one API.

    Attributes:
        fields: The fields of a request, apart from those in `VALUES`.
        parts: The types of the items in a conversation, and of their parts.
        tools: A pattern for the types of tool that the agent runs itself, and not the provider.
    """

    fields: Collection[str]
    parts: Collection[str]
    tools: str

    def check(self, body: Json) -> None:
        """Raise `RefusedError` for the first thing that is not allowed."""
        for name, value in body.items():
            if value is not None:
                self._check_field(name, value)
        for name in ("messages", "input", "system", "instructions"):
            self._check_parts(body.get(name))
        self._check_tools(body.get("tools"))

    def _check_field(self, name: str, value: Any) -> None:
        if name in VALUES:
            _require(value in VALUES[name], f"{name}={value!r:.50}")
            return
        _require(name in self.fields, f"the field {name!r:.50}")
        for key in value.keys() if name in KEYS else ():
            _require(key in KEYS[name], f"the field {name}.{key!s:.50}")
        if name == "context_management":  # its other edits call the model, outside the stated usage
            for edit in value.get("edits") or ():
                _require(edit["type"].startswith("clear_"), f"the context edit {edit['type']!r:.50}")
        if name == "tool_choice" and isinstance(value, dict):
            is_general = value["type"] in ("auto", "any", "none", "tool", "allowed_tools")
            self._check_tools(value.get("tools") if is_general else [value])

    def _check_tools(self, tools: Any) -> None:
        for tool in tools or ():
            kind = tool.get("type") or "custom"
            _require(re.fullmatch(self.tools, kind), f"the tool {kind!r:.50}, which the provider would run")
            place = (tool.get("environment") or {"type": "local"})["type"] if kind == "shell" else "local"
            _require(place == "local", "a shell that the provider would run")
            self._check_tools(tool.get("tools"))

    def _check_parts(self, parts: Any) -> None:
        for part in parts if isinstance(parts, list) else [parts]:
            if not isinstance(part, dict):
                continue
            kind = part.get("type") or ("item_reference" if "id" in part and "role" not in part else None)
            _require(kind is None or kind in self.parts, f"content of the type {kind!r:.50}")
            for name, value in part.items():
                if value and _REFERENCE.search(name):
                    address = value.get("url") if isinstance(value, dict) else value
                    is_inline = isinstance(address, str) and address.startswith(_INLINE)
                    _require(is_inline, f"{name!r:.50} unless it is a data: URL of an image, a PDF or text")
                elif name in _NESTED:
                    self._check_parts(value)
            self._check_tools([part["definition"]] if kind == "tool_definition" else part.get("tools"))


def _require(is_allowed: object, what: str) -> None:
    if not is_allowed:
        raise RefusedError(f"The gateway does not pass on {what}.")
