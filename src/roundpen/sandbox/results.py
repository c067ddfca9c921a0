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
    """The result of a shell command.

    Attributes:
        exit_code: Its exit status. After signal N, that is 128 + N.
        stdout: What it printed to standard output.
        stderr: What it printed to standard error.
        timed_out: Whether it was stopped at its timeout.
        duration: Seconds that the call took.
        omitted_bytes: How much of the output's middle was dropped, because a stream was over 10 MiB.
        out_of_memory: Whether `memory_mb` was reached, in this call or in the background since the last one.
        too_many_processes: The same for `max_processes`.
    """

    exit_code: int


@dataclass(frozen=True, kw_only=True)
class CellResult(_Output):
    """The result of a Python cell.

    Attributes:
        value: The repr of its last expression.
        error: Its traceback, if it raised.
        figures: The files of the figures that it drew.
        images: The first 20 of those, as pictures.
        kernel_lost: How the kernel died and which variables went with it, if it died in this cell or since the last.
        stdout: What it printed to standard output.
        stderr: What it printed to standard error.
        timed_out: Whether it was stopped at its timeout.
        duration: Seconds that the call took.
        omitted_bytes: How much of the output's middle was dropped, because a stream was over 10 MiB.
        out_of_memory: Whether `memory_mb` was reached, in this call or in the background since the last one.
        too_many_processes: The same for `max_processes`.
    """

    value: str | None
    error: str | None
    figures: list[str]
    images: list[Image]
    kernel_lost: str | None


@dataclass(frozen=True)
class CopiedFile:
    """One file of a transfer.

    Attributes:
        source: Where it came from.
        path: Where it is now.
        size: Its size in bytes.
    """

    source: str
    path: str
    size: int


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """What a transfer of files did.

    Attributes:
        files: The files that were copied.
        omitted: Each path that was left out, with the reason.
        renamed: The new name of each output whose own name belongs to an input, a folder or `.git`.
        moved_aside: Where each different file went that was in an output's place, by its old name.
    """

    files: list[CopiedFile] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    moved_aside: dict[str, str] = field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        """Where the files are now."""
        return [file.path for file in self.files]
