"""Saving and restoring a kernel's variables and settings. The host moves the pickles and never opens them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, StringConstraints, ValidationError

from roundpen.core.errors import SandboxError
from roundpen.core.record import Record
from roundpen.core.text import clip
from roundpen.sandbox import values
from roundpen.sandbox.guest_client import KERNEL_SLACK, GuestClient
from roundpen.sandbox.replies import KERNEL_FACTS, RETURNED, KernelFacts

TIMEOUT = 300.0
NAMES_LISTED = 60
#: What no copy of a kernel has, and what cannot be detected.
NEVER_COPIED = "Threads are not copied, nor are changes inside libraries other than their main settings."
#: Format 1 is the one that has no `workspace`.
FORMAT_1 = (
    "An older Roundpen wrote this checkpoint, so links between variables may be lost: a sheet may be apart from "
    "its workbook, and a view from its array. Settings, random state and the order of sets were not saved."
)

Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]


class SavedVariables(Record):
    """A kernel as it was saved. A name in angle brackets is a setting, such as `<sys.path>`."""

    python: str = ""
    workspace: str = ""
    cells: int = 0
    #: The file of each variable and setting, named by its SHA-256, in the order in which they are loaded.
    files: dict[str, Digest] = Field(default_factory=dict)
    #: Why the others have no file.
    skipped: dict[str, str] = Field(default_factory=dict)
    submodules: tuple[str, ...] = ()
    #: The imported modules that are not installed packages.
    own_modules: tuple[str, ...] = ()
    #: The variables that shared memory with another array, and were saved as copies.
    copied_views: tuple[str, ...] = ()

    @property
    def imports(self) -> list[str]:
        """The same as `Kernel.imports`, as far as that can be told from here."""
        if self.files.keys() & {"<os.environ>", "<sys.path>"}:
            return []
        return [name for name in self.submodules if "." not in name and name not in self.own_modules]


class LoadReport(Record):
    """Why each `missing` variable or setting was not loaded, and which hold a set whose order has changed."""

    missing: dict[str, str] = Field(default_factory=dict)
    reordered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Loaded:
    """The variables that arrived, and a sentence for each way in which the kernel differs from the saved one."""

    names: list[str]
    differences: list[str]


@dataclass(frozen=True)
class Kernel:
    """The Python process that holds an agent's variables. Cells go through `Sandbox.run_python`."""

    _client: GuestClient

    async def describe(self) -> KernelFacts:
        """Start the kernel, and learn its version and its main packages."""
        async with self._client.call("kernels.describe", patience=KERNEL_SLACK) as call:
            facts = await call.receive_message(KERNEL_FACTS)
        asked = self._client.details.get("modules", "").split()  # those of the provider's `packages`
        return facts.model_copy(update={"packages": list(dict.fromkeys([*facts.packages, *asked]))})

    async def import_ahead(self, *modules: str, is_certain: bool = False) -> None:
        """Start to import modules, for a first cell that begins by importing them. Any other cell sees no trace.

        With `is_certain` they stay imported, whatever comes first. That saves `load` most of its time.
        """
        with suppress(SandboxError, OSError):  # the next call will meet it too
            await self._client.do("kernels.import_ahead", modules=modules, is_certain=is_certain)

    async def call_apart(self, path: str, name: str, argument: Any, timeout: float) -> dict[str, Any]:
        """Call "module.function" from the folder or zip file at `path`. It takes JSON, and returns a JSON object.

        It runs in the workspace, in a process of its own that has what was imported ahead and nothing of any cell.

        Raises:
            TimeoutError: It took too long.
            ChildProcessError: It failed.
        """
        function = {"path": path, "name": name, "argument": argument}
        async with self._client.call(
            "kernels.call_apart", function=function, timeout=timeout, patience=timeout + KERNEL_SLACK
        ) as call:
            reply = await call.receive_message(RETURNED)
        if reply.data is None:
            raise TimeoutError if reply.timed_out else ChildProcessError(f"{name} failed")
        return reply.data

    async def set(self, pieces: Sequence[Any]) -> None:
        """Define the variables that `encode_variables` has encoded."""
        await values.set_variables(self._client, pieces)

    async def get(self, name: str) -> Any:
        return await values.get_variable(self._client, name)

    async def variables(self) -> dict[str, str]:
        """Each variable's type and size, by its name."""
        return await values.list_variables(self._client)

    def take_losses(self) -> list[str]:
        """Return a sentence on each death of the kernel that came to light between cells, once."""
        losses = list(map(str, self._client.unreported_losses))
        self._client.unreported_losses.clear()
        return losses

    async def imports(self) -> list[str]:
        """The installed modules that its variables hold, and that a copy of it may import before it is loaded."""
        reply = await self._client.ask_between_cells("variables.list_imports", TIMEOUT)
        return [str(name) for name in reply.data] if isinstance(reply.data, list) else []

    async def save(self, folder: str, *, max_bytes: int, timeout: float = TIMEOUT) -> SavedVariables:
        """Write the kernel's state to `folder` in the sandbox. An `OSError` says why none of it could be written."""
        reply = await self._client.ask_between_cells(
            "variables.save", timeout, folder=folder, max_bytes=max_bytes
        )
        if reply.timed_out:
            return as_saved({"failure": f"that takes over {timeout:g} s"})
        if self._client.unreported_losses:
            return as_saved({"failure": "the kernel had died"})
        return as_saved(reply.data, reply.error)

    async def load(self, folder: str, saved: SavedVariables) -> Loaded:
        """Load the kernel's state from `folder`, which is emptied."""
        report = LoadReport()
        if saved.files:
            _, _, reply = await self._client.ask_kernel(
                "variables.load", TIMEOUT, folder=folder, saved=saved.model_dump()
            )
            try:
                report = LoadReport.model_validate(reply.data)
            except ValidationError:
                report = LoadReport(missing=dict.fromkeys(saved.files, str(reply.lost or reply.error)[-300:]))
        missing = saved.skipped | report.missing
        names = [name for name in saved.files if name not in missing and name[:1] not in "_<"]
        return Loaded(names, _differences(saved, missing, report.reordered, self._client.workspace))


def as_saved(report: Any, error: str | None = None) -> SavedVariables:
    """Read a kernel's report of saving itself. An `OSError` says why none of it could be written."""
    if not (failure := report.get("failure") if isinstance(report, dict) else None):
        with suppress(ValidationError):
            return SavedVariables.model_validate(report)
    raise OSError(f"the variables could not be written ({str(failure or error)[-300:]})")


def _differences(
    saved: SavedVariables, missing: dict[str, str], reordered: Iterable[str], workspace: str
) -> list[str]:
    lost = {name: f"{name.strip('<>')} ({clip(reason, 200)})" for name, reason in missing.items()}
    lists = {
        "These variables did not survive": [text for name, text in lost.items() if name[:1] != "<"],
        "These settings did not survive": [text for name, text in lost.items() if name[:1] == "<"],
        "These variables are copies now, and no longer share memory with other arrays": saved.copied_views,
        "These variables hold a set whose items come in another order now": list(reordered),
        "These modules are imported anew, which runs their files again and resets their globals": [
            name for name in saved.own_modules if name not in missing
        ],
    }
    sentences = [
        f"{start}: {list_names(name.strip('<>') for name in names)}."
        for start, names in lists.items()
        if names
    ]
    if saved.files and not saved.workspace:
        sentences.append(FORMAT_1)
    if saved.files and saved.workspace not in ("", workspace):
        sentences.append(
            f"The workspace is now {workspace}, but variables may hold paths in {saved.workspace}."
        )
    return sentences


def list_names(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - NAMES_LISTED
    return ", ".join(names[-NAMES_LISTED:]) + (f" and {more:,} older ones" if more > 0 else "")
