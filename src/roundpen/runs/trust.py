"""What in a stored config would reach beyond an isolated sandbox. Whatever is not known to be harmless counts."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from roundpen.backends.profiles import LIMITS
from roundpen.core.errors import SetupError
from roundpen.core.text import printable

AGENT_KEYS = {
    *("format_version", "name", "description", "source", "system_prompt", "max_turns", "budget", "redaction"),
    *("sandbox_mode", "context_summarization_cutoff", "text_only_tool_responses", "profile_inputs"),
    "call_from_code",
    "check_claims",
}
MODEL_KEYS = {
    *("provider", "name", "context_window", "tool_calling", "stream", "supports_images", "prices"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "max_tokens", "reasoning_effort"),
    *("timeout", "retry_delays", "max_concurrent_calls"),
}
# `packages` is left out, since it has this machine download whatever is named.
SANDBOX_KEYS = {"image", "template", "timeout", "preload"}
# Kubernetes is left out, since an image starts with the network of the cluster, which is only then taken away.
SANDBOX_CHOICES = {
    "profile": ("local", "docker", "e2b", "data", "minimal"),
    "backend": ("local", "docker", "e2b"),
    "network": ("none",),
    "isolation": ("bubblewrap",),
}


def config_concerns(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The keys, with their values, that need the user's word. `config` has passed its schema."""
    for key, value in config.items():
        if key == "model":
            name = f"{value.get('provider') or ''}/{value.get('name') or ''}"
            loads_a_file = "gguf" in name.lower()
            for setting, given in value.items():
                if (
                    setting not in MODEL_KEYS
                    or _reads_a_variable(given)
                    or (setting == "name" and loads_a_file)
                ):
                    yield f"{prefix}model.{setting}", given
        elif key == "sandbox":
            yield from sandbox_concerns(value or {}, prefix)
        elif key == "sub_agents":
            for child in value:
                yield from config_concerns(child, f"{prefix}{child.get('name')}.")
        elif key not in AGENT_KEYS and value and (key, value) != ("tools", ["ask_user"]):
            yield f"{prefix}{key}", value


def sandbox_concerns(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        is_harmless = key in SANDBOX_KEYS or value in SANDBOX_CHOICES.get(key, ())
        is_a_limit = key in LIMITS and isinstance(value, int | float)
        if not (is_harmless or is_a_limit) or _reads_a_variable(value):
            yield f"{prefix}sandbox.{key}", value


def refuse(concerns: Mapping[str, Any], remedy: str) -> None:
    if concerns:
        asked = "".join(f"\n  {key} = {json.dumps(value)[:300]}" for key, value in concerns.items())
        raise SetupError(
            printable(f"This run was copied or edited, so it is only data. It asks for:{asked}\n{remedy}")
        )


def _reads_a_variable(value: Any) -> bool:
    return "${" in json.dumps(value)
