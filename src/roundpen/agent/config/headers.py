"""Keeping the values of a model's headers out of stored runs, since any header can be a key.

A value that only names variables is stored as it is written. Any other is stored as its digest, by which a
resumed run finds the value again in the config's file.
"""

import hashlib
from collections.abc import Iterator

from roundpen.agent.config.layers import Table
from roundpen.agent.config.load import load_config
from roundpen.agent.config.schema import AgentConfig
from roundpen.agent.config.secrets import comes_from_variables
from roundpen.core.errors import SetupError

DIGEST = "not stored, sha256:"


def without_header_values(config: AgentConfig) -> Table:
    """The config as plain data that is safe to store."""
    table = config.given()
    for headers, name in written_headers(table):
        headers[name] = _digest(headers[name])
    return table


def with_header_values(stored: AgentConfig) -> AgentConfig:
    """Undo `without_header_values`. The config's file is read, so the run has to be a trusted one."""
    table = stored.given()
    missing = [
        (headers, name) for headers, name in written_headers(table) if headers[name].startswith(DIGEST)
    ]
    if not missing:
        return stored
    try:
        current = load_config(stored.source or {}).given()
    except SetupError:
        current = {}
    values = {_digest(headers[name]): headers[name] for headers, name in written_headers(current)}
    for headers, name in missing:
        if headers[name] not in values:
            raise SetupError(
                f"The header {name} is not stored with the run, and {stored.source} no longer gives the same "
                "value. Give the config to use with --config."
            )
        headers[name] = values[headers[name]]
    return AgentConfig.model_validate(table)


def written_headers(agent: Table) -> Iterator[tuple[dict[str, str], str]]:
    """Each header whose value is written in the config: the table that holds it, and its name."""
    model = agent.get("model", {})
    for each in (model, *model.get("fallbacks", ())):
        headers = each.get("headers", {})
        yield from ((headers, name) for name, value in headers.items() if not comes_from_variables(value))
    for child in agent.get("sub_agents", ()):
        yield from written_headers(child)


def _digest(value: str) -> str:
    return DIGEST + hashlib.sha256(value.encode(errors="backslashreplace")).hexdigest()
