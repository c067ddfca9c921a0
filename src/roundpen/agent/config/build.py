"""From an `AgentConfig` to the agent, its client, its sandbox and its tools."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar, get_args

from roundpen.agent.config.layers import Table, models_in_order, overlay_model, overlay_sandbox
from roundpen.agent.config.load import ConfigSource, Place, load_config
from roundpen.agent.config.schema import AgentConfig
from roundpen.agent.config.secrets import expand
from roundpen.backends.profiles import BACKENDS, PLUGIN_GROUP, load_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.clients.fallback import FallbackClient
from roundpen.clients.registry import EXAMPLE_MODEL, create_client, list_providers
from roundpen.core.budget import Budget
from roundpen.core.client import LLMClient
from roundpen.core.errors import SetupError, describe
from roundpen.core.modes import Redaction
from roundpen.core.plugins import find_plugins
from roundpen.runs.redaction import stricter
from roundpen.session.settings import AgentSettings
from roundpen.session.subagents.tool import SandboxMode, SubAgent
from roundpen.tools.base import Tool, ToolProvider, tool

Built = TypeVar("Built", bound=AgentSettings)

AS_THEY_ARE = (
    "system_prompt",
    "max_turns",
    "context_summarization_cutoff",
    "text_only_tool_responses",
    "profile_inputs",
    "call_from_code",
    "check_claims",
)
NOT_DATA = ("client", "ask", "approve", "check_answer", "finish_tool", "output_type", "run_sync_in_thread")


def agent_from_config(kind: type[Built], source: ConfigSource, overrides: dict[str, Any]) -> Built:
    """Sort `overrides` into what a config can hold and what only a program can give."""
    objects = {name: overrides.pop(name) for name in NOT_DATA if name in overrides}
    if isinstance(overrides.get("sandbox"), CodeExecToolProvider):
        objects["sandbox"] = overrides.pop("sandbox")
    if isinstance(tools := overrides.get("tools"), list | tuple):
        overrides["tools"] = [each for each in tools if isinstance(each, str)]
        objects["tools"] = [each for each in tools if not isinstance(each, str)]
    return build_agent(kind, load_config(source, **overrides), **objects)


def build_agent(
    kind: type[Built],
    config: AgentConfig,
    *,
    client: LLMClient | None = None,
    sandbox: CodeExecToolProvider | None = None,
    tools: Sequence[Tool | ToolProvider] = (),
    ask: Callable[[str], Any] | None = None,
    **options: Any,
) -> Built:
    """Make the agent of a config, and its sub-agents, as instances of `kind`.

    `client` and `sandbox` stand in for the config's, `tools` join its tools, and `options` go to `kind`.
    `ask` answers the questions of `ask_user`.
    """
    sandbox = sandbox or next((each for each in tools if isinstance(each, CodeExecToolProvider)), None)
    top = _Inherited(config.model.given(), config.sandbox, client, sandbox)
    if redaction := strictest_redaction(config):
        options.setdefault("redaction", redaction)
    extra = [each for each in tools if each is not sandbox]
    return _Builder(kind, ask).agent(config, _place_of(config), top, extra, options)


def build_client(config: AgentConfig) -> LLMClient:
    with (_place_of(config) / "model").blamed():
        return client_from(config.model.given())


def build_sandbox(config: AgentConfig) -> CodeExecToolProvider | None:
    with (_place_of(config) / "sandbox").blamed():
        return _sandbox(config.sandbox)


@dataclass(frozen=True)
class _Inherited:
    """An agent's model and sandbox: their settings, and the objects where those exist already."""

    model: Table
    sandbox: Table | bool
    client: LLMClient | None
    provider: CodeExecToolProvider | None

    def under(self, child: AgentConfig) -> "_Inherited":
        model = overlay_model(self.model, child.model.given())
        sandbox = overlay_sandbox(self.sandbox, child.sandbox)
        client = self.client if model == overlay_model(self.model, {}) else None
        return _Inherited(model, sandbox, client, self.provider if sandbox == self.sandbox else None)


@dataclass
class _Builder(Generic[Built]):
    kind: type[Built]
    ask: Callable[[str], Any] | None
    #: Agents with the same model share a client, and so its connections or its embedded server.
    clients: list[tuple[Table, LLMClient]] = field(default_factory=list)

    def agent(
        self,
        config: AgentConfig,
        place: Place,
        given: _Inherited,
        extra: Sequence[Tool | ToolProvider] = (),
        options: Table | None = None,
    ) -> Built:
        with (place / "model").blamed():
            client = given.client or self.client(given.model)
        with (place / "sandbox").blamed():
            sandbox = given.provider or _sandbox(given.sandbox)
        tools = [*([sandbox] if sandbox else []), *self.tools(config, place), *extra]
        own = _Inherited(given.model, given.sandbox, client, sandbox)
        for index, child in enumerate(config.sub_agents):
            agent = self.agent(child, _place_of(child, place / "sub_agents" / index), own.under(child))
            tools.append(SubAgent.of(agent, agent.name, child.description, child.sandbox_mode))
        settings = config.model_dump(include=set(AS_THEY_ARE), exclude_none=True) | (options or {})
        budget = Budget(**limits) if (limits := config.budget.given()) else None
        with place.blamed():
            return self.kind(client, config.name, tools=tools, budget=budget, **settings)

    def client(self, model: Table) -> LLMClient:
        if not any(known == model for known, _ in self.clients):
            self.clients.append((model, client_from(model)))
        return next(client for known, client in self.clients if known == model)

    def tools(self, config: AgentConfig, place: Place) -> list[Tool | ToolProvider]:
        tools = []
        for index, reference in enumerate(config.tools):
            with (place / "tools" / index).blamed():
                tools.append(self.tool(reference))
        for name, server in config.mcpServers.items():
            if not server.disabled:
                from roundpen.tools.mcp_client import MCPToolProvider

                settings = server.model_dump(exclude={"type", "disabled"}, exclude_none=True)
                with (place / "mcpServers" / name).blamed():
                    tools.append(MCPToolProvider(name, **expand(settings)))
        if config.skills:
            from roundpen.tools.skills import Skills

            with (place / "skills").blamed():
                tools.append(Skills(*config.skills))
        if config.database:
            from roundpen.tools.database.provider import Database
            from roundpen.tools.database.urls import split_password

            settings = config.database.given()
            url, password = split_password(settings.pop("url"))  # a variable's value is not escaped for a URL
            with (place / "database").blamed():
                tools.append(Database(expand(url), password=expand(password), **settings))
        return tools

    def tool(self, reference: str) -> Tool | ToolProvider:
        if reference == "fetch_page":
            from roundpen.tools.web import fetch_page

            return fetch_page()
        if reference == "web_search":
            from roundpen.tools.search import web_search

            return web_search()
        if reference == "ask_user":
            from roundpen.tools.ask import ask_user

            return ask_user(self.ask)  # type: ignore[arg-type]  # it says what is missing
        found = _import(reference)
        if isinstance(found, Tool | ToolProvider):
            return found
        if not callable(found) or isinstance(found, type):
            raise SetupError(f"{reference} is not a Tool, a ToolProvider or a function.")
        return tool(found)


def _place_of(config: AgentConfig, within: Place | None = None) -> Place:
    return Place((Path(config.source),)) if config.source else within or Place()


def client_from(model: Table) -> LLMClient:
    """The client for a config's `model` table, with its fallbacks."""
    clients = [_client(each) for each in models_in_order(model)]
    return FallbackClient(clients) if len(clients) > 1 else clients[0]


def _client(model: Table) -> LLMClient:
    options = expand(model)
    provider, name = options.pop("provider", None), options.pop("name", None)
    if not name:
        raise SetupError(f"No model is named. Give one, such as {EXAMPLE_MODEL}.")
    if provider and options.get("base_url") and not {provider, provider.lower()} & {*list_providers()}:
        raise SetupError(f"Unknown provider {provider!r}. For an OpenAI-compatible server, leave it out.")
    return create_client(f"{provider}/{name}" if provider else name, **options)


def _sandbox(table: Table | bool) -> CodeExecToolProvider | None:
    if not isinstance(table, dict):
        return None
    settings = expand(table)
    if str(settings.get("profile")) in BACKENDS:
        settings.setdefault("backend", settings.pop("profile"))
    if (mode := settings.get("profile")) in get_args(SandboxMode) and mode not in find_plugins(PLUGIN_GROUP):
        raise SetupError(f"There is no sandbox {mode!r}. For a sub-agent, write sandbox_mode: {mode}")
    if "profile" in settings:
        return load_sandbox(str(settings.pop("profile")), **settings)
    return load_sandbox(settings)


def strictest_redaction(config: AgentConfig) -> Redaction | None:
    """A tree of agents writes one record, so what any of them asks for holds for all."""
    modes = [mode for mode in (config.redaction, *map(strictest_redaction, config.sub_agents)) if mode]
    return stricter(*modes) if modes else None


def _import(reference: str) -> Any:
    place, _, attribute = reference.rpartition(":")
    try:
        if not place.endswith(".py"):
            return resolve_name(reference)
        name = f"roundpen_tools_{hashlib.sha256(place.encode() + Path(place).read_bytes()).hexdigest()[:12]}"
        if name not in sys.modules:
            _run_as_module(name, place)
        return getattr(sys.modules[name], attribute)
    except Exception as error:
        raise SetupError(f"Cannot load {reference}: {describe(error)}.") from error


def _run_as_module(name: str, path: str) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
