"""`manifest.json`: what a run was, at a glance. Fields may be added within a format version."""

import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from roundpen.core.record import Record
from roundpen.core.usage import Usage

FORMAT_VERSION = 1

Redaction = Literal["none", "metadata_only", "strict"]


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def is_relative(path: str) -> bool:
    """Whether a path stays inside the folder that it is joined to."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))


def _checked(path: str) -> str:
    if not is_relative(path):
        raise ValueError("the path leads out")
    return path


RelativePath = Annotated[str, AfterValidator(_checked)]


class InputFile(Record):
    """`path` is its name in the workspace. `source` and `sha256` are known if it came from the host."""

    path: str
    size: int
    sha256: str | None = None
    source: str | None = None


class Writer(Record):
    agent: str
    turn: int
    tool: str
    call_id: str


class OutputFile(Record):
    """`path` is its name in `artifacts/`, and `run` counts the session's tasks from 1."""

    path: str
    size: int
    sha256: str
    run: int = 1
    written_by: Writer | None = None


class Manifest(Record):
    """`status` is that of the session's last run, or "running", or "interrupted" if its process died.

    `request` is what the session was asked, and `origin` tells a bundle that was written in place from a copy.
    """

    format_version: int = FORMAT_VERSION
    run_id: str
    status: str = "running"
    error: str | None = None
    started_at: AwareDatetime
    finished_at: AwareDatetime | None = None
    resumed_at: tuple[AwareDatetime, ...] = ()
    agent: str
    model: str
    config_hash: str
    versions: dict[str, str] = Field(default_factory=dict)
    sandbox: dict[str, str] | None = None
    usage: Usage = Field(default_factory=Usage)
    usage_by_agent: dict[str, Usage] = Field(default_factory=dict)
    trace_id: str
    redaction: str = "none"
    inputs: tuple[InputFile, ...] = ()
    outputs: tuple[OutputFile, ...] = ()
    request: dict[str, Any] | None = None
    origin: str | None = None
