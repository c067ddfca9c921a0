"""Reading a run bundle. It may be someone else's, so nothing in it leads to a file outside it."""

import glob
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from roundpen.core import events
from roundpen.core.errors import SetupError
from roundpen.core.events import Event, ModelReplied
from roundpen.core.host import try_lock, user_id, with_slashes
from roundpen.core.usage import Usage
from roundpen.runs.manifest import FORMAT_VERSION, Manifest, OutputFile, is_relative
from roundpen.runs.redaction import KEY_MARK
from roundpen.sandbox.files.ignore import IGNORE_FILE

MANIFEST, JOURNAL, AUDIT, TRACE = "manifest.json", "events.jsonl", "audit.jsonl", "trace.jsonl"
ARTIFACTS, EARLIER, CHECKPOINTS, VARIABLES = "artifacts", "earlier", "checkpoints", "variables"

KINDS: dict[str, type[Event]] = {
    kind.model_fields["type"].default: kind
    for kind in vars(events).values()
    if isinstance(kind, type) and issubclass(kind, Event) and kind is not Event
}


class Artifact(NamedTuple):
    """A recorded output: its name in the workspace, and its file in the bundle."""

    name: str
    path: Path


@dataclass(frozen=True)
class RunBundle:
    """The record of one session, which may still be running or may have been killed."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """`path` is the bundle's folder, or its manifest. Anything wrong with it is a `SetupError`."""
        bundle = cls.as_stored(path)
        return (
            cls(bundle.path, bundle._brought_up_to_date()) if bundle.manifest.status == "running" else bundle
        )

    @classmethod
    def as_stored(cls, path: str | os.PathLike[str]) -> Self:
        """Like `open`, but the journal is not read, so the status and the usage may be out of date."""
        folder = Path(os.path.abspath(os.path.expanduser(path)))
        folder = folder.parent if folder.name in (MANIFEST, JOURNAL) and folder.is_file() else folder
        return cls(folder, _read_manifest(folder))

    def check_is_complete(self, use: str, *, runs_calls: bool = True) -> None:
        """Refuse a use that needs more than the record has. Most uses run its calls again, or go on from them."""
        if (mode := self.manifest.redaction) != "none":
            raise SetupError(
                f"This run cannot be {use}: it was recorded with redaction={mode!r}, so its messages and its "
                "code were never written down."
            )
        if runs_calls and getattr(next(self.events(), None), "command", None):
            raise SetupError(
                f"This run cannot be {use}: it is of another project's agent, whose tools Roundpen does not have."
            )

    def events(self) -> Iterator[Event]:
        """The journal, less a last line that was cut short and any kind of event that this version lacks."""
        if (journal := self.file(JOURNAL)) is None:
            return
        with journal.open("rb") as lines:
            calls: dict[tuple[str, str], Any] = {}
            for number, line in enumerate(lines, 1):
                try:
                    fields = _with_call(json.loads(line), calls)
                    if kind := KINDS.get(fields["type"]):
                        yield kind.model_validate(fields)
                except (ValueError, KeyError, TypeError, RecursionError):
                    if line.endswith(b"\n") and line.strip():
                        raise SetupError(f"Line {number} of {journal} is damaged.") from None

    @property
    def artifacts(self) -> dict[str, Path]:
        """The latest version of each output, by its relative path."""
        folder = self.path / ARTIFACTS
        found = (path for path in sorted(folder.rglob("*")) if not path.name.startswith(".roundpen-"))
        names = (path.relative_to(folder).as_posix() for path in found)
        return {name: path for name in names if (path := self.file(f"{ARTIFACTS}/{name}"))}

    def artifact(self, output: OutputFile) -> Artifact | None:
        """Find one of the manifest's outputs or earlier outputs. None if its file is gone."""
        for folder in (earlier_folder(output.path, output.sha256), ARTIFACTS):
            if path := self.file(f"{folder}/{output.path}"):
                return Artifact(output.path, path)
            if KEY_MARK in output.path and is_relative(output.path) and is_relative(folder):
                # The file's name holds an API key, which the manifest does not.
                pattern = "*".join(map(glob.escape, output.path.split(KEY_MARK)))
                for name in glob.iglob(pattern, root_dir=self.path / folder, include_hidden=True):
                    if (path := self.file(f"{folder}/{name}")) and sha256_of(path) == output.sha256:
                        return Artifact(name, path)
        return None

    def file(self, name: str) -> Path | None:
        """A regular file of the bundle. None if there is none, or if a link or a ".." is on the way to it."""
        return _plain_file(self.path, name)

    @property
    def is_own(self) -> bool:
        """Whether this user's Roundpen wrote it right here, and its request has not been edited since."""
        with suppress(OSError):
            return self.manifest.origin == origin_of(self.path, self.manifest.request)
        return False

    def _brought_up_to_date(self) -> Manifest:
        """A manifest is rewritten only when a run starts or ends. In between, the journal knows better."""
        by_agent: dict[str, Usage] = defaultdict(Usage)
        for event in self.events():
            if isinstance(event, ModelReplied):
                by_agent[event.agent] += event.reply.usage
        status = "running" if self._is_being_written() else "interrupted"
        usage = {"usage": sum(by_agent.values(), Usage()), "usage_by_agent": dict(by_agent)}
        return self.manifest.model_copy(update={"status": status, **usage})

    def _is_being_written(self) -> bool:
        if (journal := self.file(JOURNAL)) is None:
            return False
        with journal.open("rb") as file:
            return not try_lock(file.fileno(), shared=True)


def earlier_folder(name: str, sha256: str) -> str:
    """The folder of a bundle in which a replaced output is kept, under its name.

    All files in one such folder are equally deep, so none has the name of another's parent.
    """
    return f"{EARLIER}/{sha256[:16]}-{name.count('/')}"


def check_is_no_record(destination: str | os.PathLike[str]) -> None:
    """Refuse a place to write to, if writing there could change the record of any run."""
    place = Path(os.path.realpath(destination))
    parts = (MANIFEST, JOURNAL, AUDIT, TRACE, IGNORE_FILE, ARTIFACTS, EARLIER, CHECKPOINTS, VARIABLES)
    for folder in (place, *(each.parent for each in (place, *place.parents) if each.name in parts)):
        if all(os.path.isfile(folder / name) for name in (MANIFEST, JOURNAL, AUDIT)):
            raise SetupError(
                f"{destination} is part of the record of a run. Name another place for the output."
            )


def origin_of(folder: Path, request: dict[str, Any] | None) -> str:
    """A mark that no copy keeps: whoever makes one cannot choose a file's inode or its time of change."""
    status = (folder / IGNORE_FILE).lstat()
    facts = [status.st_ino, status.st_ctime_ns, status.st_uid == user_id(), request]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def sha256_of(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _with_call(event: dict[str, Any], calls: dict[tuple[str, str], Any]) -> dict[str, Any]:
    """A journal holds a call only where it starts, so this adds it to its end. `calls` remembers those under way."""
    if event["type"] == "tool_started":
        calls[event["agent"], event["call"]["id"]] = event["call"]
    elif event["type"] == "tool_finished":
        id, name = event["result"]["call_id"], event["result"]["name"]
        event["call"] = calls.pop((event["agent"], id), {"id": id, "name": name, "arguments": {}})
    return event


def _plain_file(folder: Path, name: str) -> Path | None:
    with suppress(ValueError, OSError):
        is_direct = (
            with_slashes(os.path.realpath(folder / name)) == f"{with_slashes(folder.resolve())}/{name}"
        )
        if is_direct and (folder / name).is_file():
            return folder / name
    return None


def _read_manifest(folder: Path) -> Manifest:
    if (path := _plain_file(folder, MANIFEST)) is None:
        inside = sorted(folder.glob(f"*/{MANIFEST}"))
        advice = f"Name one in it, such as {inside[-1].parent}" if inside else "Name a folder under runs/."
        if (meant := folder.parent / "runs" / folder.name).is_dir():
            advice = f"Did you mean {meant}?"
        raise SetupError(f"{folder} is not a run: it has no {MANIFEST}. {advice}")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise SetupError(
                f"{folder} has format version {version}, and this Roundpen reads up to version "
                f"{FORMAT_VERSION}. Upgrade Roundpen."
            )
        return Manifest.model_validate(fields)
    except SetupError:
        raise
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise SetupError(f"{path} is damaged: its {field} is missing or wrong.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise SetupError(f"{path} is damaged, or is not the manifest of a run.") from None
