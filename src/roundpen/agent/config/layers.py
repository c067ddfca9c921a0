"""Laying one set of settings over another: a file over its defaults, and arguments over the file."""

from dataclasses import fields
from typing import Any

from roundpen.clients.registry import parse_model_name
from roundpen.sandbox.profiles import IMPLIED_BACKENDS
from roundpen.sandbox.provider import CodeExecToolProvider

Table = dict[str, Any]

TABLE_SETTINGS = {"env", "mounts", "build_args"}


def overlay(lower: Table, upper: Table) -> Table:
    """Tables are merged key by key. Anything else, lists too, is replaced."""
    merged = lower | upper
    for key, merge in (("model", overlay_model), ("sandbox", overlay_sandbox), ("budget", dict.__or__)):
        if key in lower and key in upper:
            merged[key] = merge(lower[key], upper[key])
    if "mcpServers" in lower and "mcpServers" in upper:
        merged["mcpServers"] = lower["mcpServers"] | upper["mcpServers"]
    return merged


def overlay_model(lower: Table, upper: Table) -> Table:
    """What belongs to one server or one model stays behind, so a key never follows a change of address."""
    if "name" in lower or "provider" not in lower:  # or else the provider is meant for whichever name comes
        lower, upper = _split_name(lower), _split_name(upper)
    is_placed = "name" in lower or "provider" in lower
    before = {"provider": "openai", "base_url": None} | lower if is_placed else lower
    changed = {key for key in before.keys() & upper.keys() if before[key] != upper[key]}
    if str(before.get("provider")).lower() == str(upper.get("provider")).lower():
        changed.discard("provider")
    left_behind = {
        "provider": ("base_url", "api_key_env", "extra_body", "context_window", "prices"),
        "base_url": ("api_key_env",),
        "name": ("context_window", "prices"),
    }
    dropped = {key for cause in changed for key in left_behind.get(cause, ())}
    return {key: value for key, value in lower.items() if key not in dropped} | upper


def unpair_keys(agent: Table, before: Table, after: Table) -> None:
    """`agent`'s model is changed from `before` to `after`. Sub-agents that move with it leave their keys behind."""
    for child in agent.get("sub_agents", ()):
        own = child.get("model", {})
        was, now = overlay_model(before, own), overlay_model(after, own)
        if own and _server_of(was) != _server_of(now):
            child["model"] = {key: value for key, value in own.items() if key != "api_key_env"}
        unpair_keys(child, was, now)


def overlay_sandbox(lower: Table | bool, upper: Table | bool) -> Table | bool:
    """A change of backend or profile keeps the settings that all backends share, such as the limits."""
    if not isinstance(upper, dict) or not isinstance(lower, dict):
        return lower if upper == {} else upper
    if any(key in upper and upper[key] != lower.get(key) for key in ("profile", "backend")):
        kept = {field.name for field in fields(CodeExecToolProvider)}
        kept |= {key for key, value in lower.items() if isinstance(value, dict)} - TABLE_SETTINGS
        kept |= set() if "profile" in upper else {"profile"}
        if upper.get("backend", upper.get("profile")) == _backend_of(lower):
            kept = lower.keys() - {"backend"}
        lower = {key: value for key, value in lower.items() if key in kept}
    sources = {"image", "dockerfile"}  # either replaces the other
    return _without(lower, upper.keys() | (sources if upper.keys() & sources else set())) | upper


def _without(sandbox: Table, keys: set[str]) -> Table:
    """From each backend's own table too, which would otherwise win over a flag."""
    return {
        key: _without(value, keys) if isinstance(value, dict) and key not in TABLE_SETTINGS else value
        for key, value in sandbox.items()
        if key not in keys
    }


def _backend_of(sandbox: Table) -> str | None:
    implied = (backend for key, backend in IMPLIED_BACKENDS.items() if key in sandbox)
    return sandbox.get("backend") or next(implied, None)


def _server_of(model: Table) -> str:
    return str(model.get("base_url") or model.get("provider", "openai").lower())


def _split_name(model: Table) -> Table:
    if "provider" in model or "/" not in model.get("name", ""):
        return model
    provider, name = parse_model_name(model["name"], base_url="any")
    return model if name == model["name"] else model | {"provider": provider, "name": name}
