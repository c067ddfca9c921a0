"""Laying one set of settings over another: a file over its defaults, and arguments over the file."""

from dataclasses import fields
from typing import Any

from roundpen.backends.profiles import IMPLIED_BACKENDS
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.clients.registry import cannot_serve, parse_model_name, provider_of_bare_name

Table = dict[str, Any]

TABLE_SETTINGS = {"env", "mounts", "build_args"}
#: The settings of a model that only its own server may receive.
CREDENTIALS = ("api_key_env", "headers")
#: The settings of a model that are dropped when its provider, its base URL or its name changes.
LEFT_BEHIND = {
    "provider": (*CREDENTIALS, "provider", "base_url", "extra_body", "context_window", "prices", "fallbacks"),
    "base_url": CREDENTIALS,
    "name": ("context_window", "prices"),
}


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
    dropped = {key for cause in _changes(lower, upper) for key in LEFT_BEHIND[cause]}
    kept = {key: value for key, value in lower.items() if key not in dropped}
    if "fallbacks" in kept:
        before, after = _without_fallbacks(lower), _without_fallbacks(kept | upper)
        kept["fallbacks"] = [_unpaired(each, before, after) for each in kept["fallbacks"]]
    return kept | upper


def models_in_order(model: Table) -> list[Table]:
    """The settings of a model and of each of its fallbacks, which start from the model's own."""
    first = _without_fallbacks(model)
    return [first, *(overlay_model(first, each) for each in model.get("fallbacks", ()))]


def unpair_keys(agent: Table, before: Table, after: Table) -> None:
    """`agent`'s model is changed from `before` to `after`. Sub-agents that move with it leave their keys behind."""
    for child in agent.get("sub_agents", ()):
        own = child.get("model", {})
        if own:
            child["model"] = _unpaired(own, before, after)
        unpair_keys(child, overlay_model(before, own), overlay_model(after, own))


def _unpaired(own: Table, before: Table, after: Table) -> Table:
    """`own` was laid over `before`. It loses its credentials if `after` takes it to another server."""
    was, now = overlay_model(before, own), overlay_model(after, own)
    has_moved = _server_of(was) != _server_of(now)
    kept = {key: value for key, value in own.items() if not (has_moved and key in CREDENTIALS)}
    if "fallbacks" in kept:
        was, now = _without_fallbacks(was), _without_fallbacks(now)
        kept["fallbacks"] = [_unpaired(each, was, now) for each in kept["fallbacks"]]
    return kept


def _changes(lower: Table, upper: Table) -> set[str]:
    """Which of the provider, the base URL and the name `upper` changes."""
    is_placed = "name" in lower or "provider" in lower
    before, after = {"base_url": None} | lower if is_placed else lower, lower | upper
    changed: set[str] = {
        key for key in ("base_url", "name") if key in before and key in upper and before[key] != upper[key]
    }
    base_url = after.get("base_url")
    provider = _provider_of(lower, base_url)
    is_a_rivals_model = "name" in changed and not base_url and cannot_serve(provider, upper["name"])
    if is_a_rivals_model or (is_placed and provider != _provider_of(after, base_url)):
        changed.add("provider")
    return changed


def _without_fallbacks(model: Table) -> Table:
    return {key: value for key, value in model.items() if key != "fallbacks"}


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
    return str(model.get("base_url") or _provider_of(model, None))


def _provider_of(model: Table, base_url: str | None) -> str:
    return str(
        model.get("provider") or provider_of_bare_name(model.get("name", ""), base_url=base_url)
    ).lower()


def _split_name(model: Table) -> Table:
    if "provider" in model or "/" not in model.get("name", ""):
        return model
    provider, name = parse_model_name(model["name"], base_url="any")
    return model if name == model["name"] else model | {"provider": provider, "name": name}
