"""The shapes that the guest's replies must have."""

from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, TypeAdapter

from roundpen.core.record import Record
from roundpen.guest.tree import Entry

T = TypeVar("T")


class Setup(Record):
    workspace: str
    scratch: str
    enforcers: dict[str, str]


class CommandReply(Record):
    exit_code: int
    timed_out: bool
    omitted_bytes: int
    out_of_memory: bool
    too_many_processes: bool


class KernelFacts(Record):
    python: str
    packages: list[str]
    #: The names of the `.dist-info` folders on its path.
    distributions: tuple[str, ...] = ()


class KernelLoss(Record):
    cause: Literal["exited", "out_of_memory", "too_many_processes", "ignored_interrupt"]
    exit_code: int | None
    variables: list[str]

    def __str__(self) -> str:
        what = {
            "exited": f"died with exit code {self.exit_code}",
            "out_of_memory": "ran out of memory and was killed",
            "too_many_processes": "started too many threads or processes and was killed",
            "ignored_interrupt": "ignored the interrupt and was killed",
        }[self.cause]
        names = f" ({', '.join(self.variables[-40:])})" if self.variables else ""
        return f"The Python kernel {what}, and is restarted. All variables and imports are lost{names}; files are kept."


class KernelReply(Record):
    timed_out: bool
    omitted_bytes: int
    out_of_memory: bool
    too_many_processes: bool
    value: str | None = None
    error: str | None = None
    figures: tuple[str, ...] = ()
    data: Any = None
    lost: KernelLoss | None = None
    lost_earlier: KernelLoss | None = None


class Returned(Record):
    """`data` is None if the function failed."""

    data: dict[str, Any] | None
    timed_out: bool


class OpenFiles(Record):
    in_kernel: list[str]
    in_background: list[str]
    needs_flush: bool
    has_background_jobs: bool


class Flushed(Record):
    unsaved: list[str]
    unclosed: tuple[str, ...] = ()
    has_threads: bool = False


def _shape(kind: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(kind, config=None if isinstance(kind, type) else ConfigDict(defer_build=True))


SETUP = _shape(Setup)
COMMAND_REPLY = _shape(CommandReply)
KERNEL_FACTS = _shape(KernelFacts)
KERNEL_REPLY = _shape(KernelReply)
LISTING_PART = _shape(tuple[str, list[Entry]])
RETURNED = _shape(Returned)
OPEN_FILES = _shape(OpenFiles)
PATHS = _shape(list[str])
FAILURES = _shape(list[tuple[int, int]])


class Location(Record):
    """Where a path that the model gave leads."""

    path: str
    #: The path to show. It is the full one if the shell or the kernel would take the given one for another file.
    shown: str
    #: The files that exist under the given path in the shell's folder or the kernel's.
    namesakes: tuple[str, ...]
    in_workspace: bool

    @property
    def notes(self) -> list[str]:
        return [f"[This is {self.path}. There is also {other}.]" for other in self.namesakes]


LOCATION = TypeAdapter(Location)
