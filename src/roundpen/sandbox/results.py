"""What a sandbox's methods return."""

from dataclasses import dataclass, field

from roundpen.core.messages import Image


@dataclass(frozen=True, kw_only=True)
class _Output:
    stdout: str
    stderr: str
    timed_out: bool
    duration: float
    omitted_bytes: int
    #: Whether `memory_mb` or `max_processes` was reached, in this call or in the background since the last.
    out_of_memory: bool
    too_many_processes: bool

    @property
    def truncated(self) -> bool:
        """Whether the middle of a stream is missing, because it was over 10 MiB."""
        return self.omitted_bytes > 0


@dataclass(frozen=True, kw_only=True)
class CommandResult(_Output):
    """How a command went. After signal N, `exit_code` is 128 + N."""

    exit_code: int


@dataclass(frozen=True, kw_only=True)
class CellResult(_Output):
    """How a cell went.

    `value` is the repr of its last expression and `error` its traceback. `figures` are the files of its
    plots, and `images` the first of those. `kernel_lost` says how and which variables were lost, if the kernel
    died during this cell or since the last.
    """

    value: str | None
    error: str | None
    figures: list[str]
    images: list[Image]
    kernel_lost: str | None


@dataclass(frozen=True)
class CopiedFile:
    source: str
    path: str
    size: int


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """What a transfer did.

    `omitted` gives the reason for each path that was left out. `renamed` gives the new name of each output
    whose own name belongs to an input, a folder or `.git`. `moved_aside` gives, by its old name, the full path
    that each different file in an output's place was moved to.
    """

    files: list[CopiedFile] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    moved_aside: dict[str, str] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        """Where the files are now."""
        return [file.path for file in self.files]
