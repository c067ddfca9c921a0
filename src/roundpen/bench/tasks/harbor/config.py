"""The contents of a task.toml. Unknown keys are ignored, as they are in Harbor."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from roundpen.core.documents import read_text
from roundpen.core.errors import SetupError
from roundpen.core.record import Record
from roundpen.core.validation import Count, Positive

MAX_BYTES = 2**20
MAX_PROCESSES = 8192
#: The Compose service in which the agent works.
MAIN = "main"
#: The folders of a task. They are part of its digest, and travel with it to a cluster.
FOLDERS = ("environment", "tests", "solution", "steps")
MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}
#: A value in an `env` table that names a host variable: `${NAME}` or `${NAME:-default}`.
REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)

Network = Literal["none", "open"] | tuple[str, ...]
Word = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


def _without_parents(path: str) -> str:
    if not path or ".." in PurePosixPath(path).parts:
        raise ValueError("a path must not be empty or hold '..'")
    return path


PlainPath = Annotated[str, AfterValidator(_without_parents)]


class Networked(Record):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _hosts_need_their_mode(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError("allowed_hosts needs network_mode = 'allowlist'")
        return self

    def network(self, default: Network = "open") -> Network:
        if self.network_mode is None:
            return default
        return "open" if self.network_mode == "public" else tuple(sorted(self.allowed_hosts or ())) or "none"


class Healthcheck(Record):
    command: str
    interval_sec: float = 5
    timeout_sec: Positive = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class McpServer(Record):
    name: str
    transport: Literal["sse", "stdio", "streamable-http", "http"] = "sse"
    url: str | None = None
    command: str | None = None
    args: tuple[Word, ...] = ()
    headers: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if not getattr(self, needed := "command" if self.transport == "stdio" else "url"):
            raise ValueError(f"the transport {self.transport} needs a {needed}")
        return self


class Environment(Networked):
    build_timeout_sec: Positive = 600
    docker_image: str | None = None
    os: str = "linux"
    cpus: Positive | None = None
    memory_mb: Count | None = None
    storage_mb: int | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    gpu_types: list[str] | None = None
    tpu: Any = None
    workdir: str | None = None
    env: dict[str, Word] = Field(default_factory=dict)
    skills_dir: str | None = None
    mcp_servers: tuple[McpServer, ...] = ()
    healthcheck: Healthcheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_legacy_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key in {"memory", "storage"} & given.keys():
            if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([KMG])", str(given[key]).strip().upper())):
                raise ValueError(f"{key} must be a size such as '2G' or '512M', and is {given[key]!r}")
            megabytes = int(float(size[1]) * MEGABYTES[size[2]])
            if given.setdefault(f"{key}_mb", megabytes) != megabytes:
                raise ValueError(f"{key} and {key}_mb disagree")
        if "allow_internet" in given and not {"network_mode", "allowed_hosts"} & given.keys():
            if not isinstance(given["allow_internet"], bool):
                raise ValueError("allow_internet must be true or false")
            given["network_mode"] = "public" if given["allow_internet"] else "no-network"
        return given

    def unsupported(self) -> list[str]:
        """Name each feature that it asks for and Roundpen lacks."""
        asked = {
            f"{self.os.title()} containers (os)": self.os.lower() != "linux",
            "TPUs (tpu)": self.tpu,
            "a choice of GPU (gpu_types)": self.gpu_types,
            "headers for an MCP server (mcp_servers.headers)": any(each.headers for each in self.mcp_servers),
        }
        return [name for name, is_asked in asked.items() if is_asked]


class AgentPhase(Networked):
    timeout_sec: Positive | None = None
    user: Word | None = None


class Hook(Record):
    command: str
    service: str = MAIN
    timeout_sec: Positive = 60
    user: Word | None = None


class Verifier(Networked):
    timeout_sec: Positive = 600
    env: dict[str, Word] = Field(default_factory=dict)
    user: Word | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: tuple[Hook, ...] = ()

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError("a shared verifier has no environment of its own")
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment is not None or self.environment_mode == "separate"


class Artifact(Record):
    source: PlainPath
    destination: PlainPath | None = None
    exclude: tuple[str, ...] = ()
    service: str = MAIN

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _absolute_in_a_sidecar(self) -> Self:
        if self.service != MAIN and not self.source.startswith("/"):
            raise ValueError("a source in a sidecar must be an absolute path")
        return self


class StepConfig(Record):
    name: Annotated[PlainPath, Field(pattern=r"^[^/\\]+$")]
    agent: AgentPhase = Field(default_factory=AgentPhase)
    verifier: Verifier = Field(default_factory=Verifier)
    min_reward: FiniteFloat | dict[str, FiniteFloat] | None = None
    healthcheck: Healthcheck | None = None
    artifacts: tuple[Artifact, ...] = ()


class Solution(Record):
    env: dict[str, Word] = Field(default_factory=dict)


class Package(Record):
    name: Annotated[str, Field(min_length=1)]


class TaskConfig(Record):
    task: Package | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentPhase = Field(default_factory=AgentPhase)
    verifier: Verifier = Field(default_factory=Verifier)
    solution: Solution = Field(default_factory=Solution)
    environment: Environment = Field(default_factory=Environment)
    artifacts: tuple[Artifact, ...] = ()
    steps: tuple[StepConfig, ...] = ()
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @field_validator("steps")
    @classmethod
    def _named_once(cls, steps: tuple[StepConfig, ...]) -> tuple[StepConfig, ...]:
        if len({step.name for step in steps}) < len(steps):
            raise ValueError("two steps have the same name")
        return steps

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(tomllib.loads(read_task_file(path)))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise SetupError(f"{path} is not valid TOML: {error}.") from None
        except ValidationError as error:
            fault = error.errors()[0]
            key, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
            raise SetupError(f"{path}: {key}: {cause}.") from None


def read_task_file(path: Path) -> str:
    return read_text(path, f"file {path}", MAX_BYTES)


def check_env(env: Mapping[str, str], allowed: Collection[str]) -> None:
    """Refuse a host variable that the user has not allowed, unless the task gives it a default."""
    for reference in filter(None, map(REFERENCE.fullmatch, env.values())):
        if reference[2] is None and (name := reference[1]) not in allowed:
            raise SetupError(f"It reads the host's variable {name}. To let it, pass --allow-env {name}.")


def resolve_env(env: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    """Fill in the host variables that `env` names. One that the user has not allowed gets its default."""

    def value_of(text: str) -> str:
        if not (reference := REFERENCE.fullmatch(text)):
            return text
        name, default = reference.groups()
        if (value := os.environ.get(name, default) if name in allowed else default) is None:
            raise SetupError(f"The task needs the variable {name}, which this machine does not set.")
        return value

    check_env(env, allowed)
    return {name: value_of(text) for name, text in env.items()}
