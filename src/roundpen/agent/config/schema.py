"""What a config may say. Relative paths are made absolute against the folder in the validation context."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from roundpen.agent.config.secrets import refuse_secrets, refuse_secrets_in_url
from roundpen.core.errors import SetupError
from roundpen.core.modes import Redaction
from roundpen.tools.base import check_name
from roundpen.tools.database.urls import anchored, split_password

FORMAT_VERSION = 1
BUILT_IN_TOOLS = ("fetch_page", "web_search", "ask_user")
OTHER_WORDS = {
    "prompt": "system_prompt",
    "instructions": "system_prompt",
    "mcp_servers": "mcpServers",
    "db": "database",
    "extra_headers": "headers",
}


def _absolute(path: str, info: ValidationInfo) -> str:
    folder = (info.context or {}).get("folder", "")
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"It should be a number, and is {str(value).lower()}.")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def _tool_reference(reference: str, info: ValidationInfo) -> str:
    place, colon, attribute = reference.rpartition(":")
    if not colon and reference not in BUILT_IN_TOOLS:
        raise SetupError(
            f"There is no tool {reference!r}. Use {', '.join(BUILT_IN_TOOLS)}, MODULE:NAME or FILE.py:NAME. "
            "The code tools come with the sandbox."
        )
    return f"{_absolute(place, info)}:{attribute}" if place.endswith(".py") else reference


Number = Annotated[float, BeforeValidator(_no_bool)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_no_bool)]
Word = Annotated[str, BeforeValidator(_as_text)]
Words = Annotated[list[Word], BeforeValidator(_as_list)]
HostPath = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]


class Section(BaseModel):
    """A table of a config. A key with no value counts as not given."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for key in (key for key in given if key not in cls.model_fields):
            if key == "api_key":
                raise SetupError("A config never holds an api_key. Name its variable in model.api_key_env.")
            raise SetupError(f"There is no key {key!r}. {cls._advice_on(str(key))}")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def _advice_on(cls, key: str) -> str:
        keys = [name for name in cls.model_fields if name != "source"]
        if issubclass(cls, Defaults):
            if key in ModelConfig.model_fields.keys() - {"name"}:
                return "It goes under model."
            keys += ["system_prompt_file", *(["defaults"] if cls is AgentConfig else [])]
        meant = get_close_matches(OTHER_WORDS.get(key, key.lower()), keys, n=1)
        return f"Did you mean {meant[0]!r}?" if meant else f"The keys are {', '.join(keys)}."

    def given(self) -> dict[str, Any]:
        """Return the keys that were set, as plain data."""
        return self.model_dump(exclude_unset=True)


class ClientConfig(Section):
    """One model's name, and the options of `create_client`."""

    provider: str | None = None
    name: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    headers: dict[str, Word] | None = Field(default=None, repr=False)
    context_window: Count | None = None
    tool_calling: Literal["native", "text"] | None = None
    stream: bool | None = None
    supports_images: bool | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    frequency_penalty: Number | None = None
    presence_penalty: Number | None = None
    max_tokens: Count | None = None
    reasoning_effort: str | None = None
    extra_body: dict[str, JsonValue] | None = None
    timeout: Positive | None = None
    retry_delays: list[Annotated[Number, Field(ge=0)]] | None = None
    max_concurrent_calls: Count | None = None
    prices: dict[str, Number] | None = None

    @field_validator("name")
    @classmethod
    def _anchor_model_file(cls, name: str, info: ValidationInfo) -> str:
        prefix = "gguf/" if info.data.get("provider") is None else ""
        is_embedded = name.startswith(prefix) if prefix else info.data["provider"] == "gguf"
        path = _absolute(name.removeprefix(prefix), info)
        return prefix + path if is_embedded and (":" not in name or os.path.exists(path)) else name

    @field_validator("base_url")
    @classmethod
    def _no_password(cls, url: str) -> str:
        refuse_secrets_in_url(url)
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_a_variable(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):
            raise SetupError("Give the name of the variable that holds the key, such as MY_API_KEY.")
        return name

    @field_validator("headers")
    @classmethod
    def _no_secret_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        refuse_secrets(headers)
        return headers

    @field_validator("extra_body")
    @classmethod
    def _no_secrets(cls, body: dict[str, Any]) -> dict[str, Any]:
        refuse_secrets({"api_key": body.get("api_key", "")})
        return body


def _model_by_name(model: Any) -> Any:
    return {"name": model} if isinstance(model, str) else model


class ModelConfig(ClientConfig):
    """An agent's model, with the models that are asked when it fails or refuses."""

    fallbacks: (
        Annotated[list[Annotated[ClientConfig, BeforeValidator(_model_by_name)]], BeforeValidator(_as_list)]
        | None
    ) = None

    @field_validator("fallbacks")
    @classmethod
    def _each_is_another_model(cls, fallbacks: list[ClientConfig]) -> list[ClientConfig]:
        if not all(each.name or each.base_url for each in fallbacks):
            raise SetupError("Each fallback needs a name, or the base_url of another server.")
        return fallbacks


class BudgetConfig(Section):
    """A config's `budget`, with the limits of `Budget`: `tokens`, `cost`, `seconds` and `tool_calls`."""

    tokens: Count | None = None
    cost: Positive | None = None
    seconds: Positive | None = None
    tool_calls: Count | None = None


class ServerConfig(Section):
    """An entry of `mcpServers`, with the options of `MCPToolProvider`."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str | None = None
    args: list[Word] | None = None
    env: dict[str, Word] | None = None
    cwd: HostPath | None = None
    url: str | None = None
    headers: dict[str, Word] | None = None
    allow: Words | None = None
    deny: Words | None = None
    timeout: Positive | None = None
    start_timeout: Positive | None = None
    disabled: bool = False

    @model_validator(mode="before")
    @classmethod
    def _start_beside_the_file(cls, given: Any, info: ValidationInfo) -> Any:
        starts_anywhere = isinstance(given, Mapping) and given.get("command") and given.get("cwd") is None
        return {**given, "cwd": "."} if starts_anywhere else given

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        refuse_secrets({**(self.env or {}), **(self.headers or {})})
        args = self.args or []
        for argument, following in zip(args, [*args[1:], ""][: len(args)], strict=True):
            flag, equals, value = argument.partition("=")
            if equals or (flag.startswith("-") and not following.startswith("-")):
                refuse_secrets({flag: value if equals else following})
            refuse_secrets({"A password in args": argument})
        refuse_secrets_in_url(self.url or "")
        return self


class DatabaseConfig(Section):
    """A config's `database`, with the options of `Database`."""

    url: Annotated[str, Field(min_length=1)]
    max_rows: Count | None = None
    timeout: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _no_password(cls, url: str, info: ValidationInfo) -> str:
        address, password = split_password(url)
        refuse_secrets({"password": password or ""})
        refuse_secrets_in_url(address)
        return url if url.startswith("${") else anchored(url, (info.context or {}).get("folder", ""))


class Defaults(Section):
    """The settings that `defaults` can give an agent and all those below it."""

    model: Annotated[ModelConfig, BeforeValidator(_model_by_name)] = Field(default_factory=ModelConfig)
    system_prompt: str | None = None
    #: `profile` is a backend's name, a profile's name or its file. The other keys are that backend's settings.
    sandbox: dict[str, JsonValue] | Literal[False] = Field(default_factory=dict)
    tools: Annotated[list[Annotated[str, AfterValidator(_tool_reference)]], BeforeValidator(_as_list)] = []
    mcpServers: dict[str, ServerConfig] = {}
    skills: Annotated[list[HostPath], BeforeValidator(_as_list)] = []
    database: DatabaseConfig | None = None
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    max_turns: Count | None = None
    context_summarization_cutoff: Annotated[Positive, Field(le=1)] | None = None
    text_only_tool_responses: bool | None = None
    profile_inputs: Literal["values", "schema", "none"] | None = None
    check_claims: Literal["mark", "ask"] | None = None

    @field_validator("sandbox", mode="before")
    @classmethod
    def _sandbox_table(cls, sandbox: Any, info: ValidationInfo) -> Any:
        if sandbox is False:
            return sandbox
        if not isinstance(sandbox, str | Mapping):
            raise SetupError("Give a backend's or a profile's name, a table of settings, or false for none.")
        table = _sandbox_settings({"profile": sandbox} if isinstance(sandbox, str) else sandbox, info)
        if isinstance(name := table.get("profile"), str) and (
            os.sep in name or name.lower().endswith(".toml")
        ):
            table["profile"] = _absolute(name, info)
        return table


def _sandbox_settings(given: Mapping[str, Any], info: ValidationInfo) -> dict[str, Any]:
    table = {key: value for key, value in given.items() if value is not None}
    refuse_secrets({"api_key": table.get("api_key", "")})
    for key, value in table.items():
        if key in ("dockerfile", "mounts"):
            table[key] = _anchor(value, info)
        elif key in ("env", "build_args") and isinstance(value, Mapping):
            refuse_secrets({str(name): text for name, text in value.items()})
        elif isinstance(value, Mapping):  # one backend's own table
            table[key] = _sandbox_settings(value, info)
    return table


def _anchor(paths: Any, info: ValidationInfo) -> Any:
    if isinstance(paths, Mapping):
        return {_anchor(host, info): inside for host, inside in paths.items()}
    if isinstance(paths, list):
        return [_anchor(path, info) for path in paths]
    return _absolute(paths, info) if isinstance(paths, str) and not paths.startswith("${") else paths


class AgentConfig(Defaults):
    """An agent as plain data, complete in itself: paths are absolute, and other config files are read in.

    `model_dump(mode="json")` gives what `load_config` takes back. `source` is the file that it came from.
    """

    format_version: int = FORMAT_VERSION
    name: str = "agent"
    description: str | None = None
    sandbox_mode: Literal["own", "shared", "fork"] = "own"
    redaction: Redaction | None = None
    call_from_code: Annotated[bool | list[str] | None, BeforeValidator(_as_list)] = None
    sub_agents: list["AgentConfig"] = []
    source: str | None = None

    @field_validator("name")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        check_name("agent", name)
        return name
