"""`manifest.json`: what a run was, at a glance. Fields may be added within a format version."""

import secrets
import time
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, Field

from roundpen.core.host import with_slashes
from roundpen.core.record import Record
from roundpen.core.usage import Usage

FORMAT_VERSION = 1


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def is_relative(path: str) -> bool:
    """Whether a path stays inside the folder that it is joined to."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(with_slashes(path).split("/"))


def _checked(path: str) -> str:
    if not is_relative(path):
        raise ValueError("the path leads out")
    return path


RelativePath = Annotated[str, AfterValidator(_checked)]


class InputFile(Record):
    """`path` is its name in the workspace. `source` and `sha256` are known if it came from the host.

    `after_turns` is how many turns the root agent had taken when the file was added. A large file has
    `mtime_ns` in place of `sha256` until it has been copied, and no code runs before that.
    """

    path: str
    size: int
    sha256: str | None = None
    source: str | None = None
    after_turns: int = 0
    mtime_ns: int | None = None


class Writer(Record):
    agent: str
    turn: int
    tool: str
    call_id: str


class OutputFile(Record):
    """`path` is its name in `artifacts/`, and `run` counts the session's tasks from 1. It is 0 for the output of
    a cell that the user ran, and `action` then counts the user's actions from 1.

    A draft was saved when its task stopped short, and was replaced when the task was resumed. The outputs of a
    task that was undone are drafts too.
    """

    path: str
    size: int
    sha256: str
    run: int = 1
    written_by: Writer | None = None
    is_draft: bool = False
    action: int = 0


class Manifest(Record):
    """`status` is that of the session's last run, or "running", or "interrupted" if its process died.

    `request` is what the session was asked, and `origin` tells a bundle that was written in place from a copy.
    `outputs` are the files in `artifacts/`, and `earlier_outputs` those that later ones have replaced.
    `parent` is the id of the run that this one repairs, or that it was branched from after `at_turn` turns.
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
    empty_input_folders: tuple[InputFile, ...] = ()
    outputs: tuple[OutputFile, ...] = ()
    earlier_outputs: tuple[OutputFile, ...] = ()
    request: dict[str, Any] | None = None
    origin: str | None = None
    parent: str | None = None
    at_turn: int | None = None

    def outputs_of(self, task: int) -> list[OutputFile]:
        """The outputs that a task ended with, whether or not a later task has replaced them."""
        files = (*self.earlier_outputs, *self.outputs)
        return [file for file in files if file.run == task and not file.is_draft]
