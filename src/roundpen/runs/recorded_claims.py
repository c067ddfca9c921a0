"""Claims and their evidence in a run bundle.

A journal holds each result as the model saw it. The whole text of a long one is a file in `uncut/`, named after the
time of its event.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from roundpen.core.events import Event, RunFinished, RunStarted, ToolFinished
from roundpen.runs.bundle import RunBundle
from roundpen.runs.evidence import MAX_UNCUT, Evidence
from roundpen.runs.redaction import Redactor
from roundpen.runs.writer import replace_file

UNCUT = "uncut"
#: The outputs that are searched for typed figures: the first few of these kinds, and only the start of each.
DOCUMENTS = (".md", ".markdown", ".txt", ".rst", ".html", ".htm", ".csv", ".tsv", ".json")
MAX_DOCUMENTS, MAX_DOCUMENT = 20, 128 * 1024


def documents_among(names: Iterable[str]) -> list[str]:
    """The outputs to search, with prose before data."""
    found = [
        (rank, name) for name in names for rank, end in enumerate(DOCUMENTS) if name.lower().endswith(end)
    ]
    return [name for _, name in sorted(found)[:MAX_DOCUMENTS]]


def keep_uncut(folder: Path, event: Event, redactor: Redactor) -> None:
    """Store a long result, and make room by removing the oldest. A run can go on without it."""
    if isinstance(event, ToolFinished) and event.uncut and redactor.mode == "none":
        with suppress(OSError):
            (folder / UNCUT).mkdir(exist_ok=True)
            replace_file(folder / _name_of(event), redactor.without_keys(event.uncut).encode())
            room = MAX_UNCUT
            for path in sorted((folder / UNCUT).iterdir(), reverse=True):
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()


def uncut_files(journal: Iterable[Event]) -> list[str]:
    """The files of a bundle that may hold the whole results of these events."""
    return [_name_of(event) for event in journal if _is_cut(event)]


def events_with_claims(bundle: RunBundle, resumed: Evidence | None = None) -> Iterator[Event]:
    """The journal, with the root's claims worked out if an earlier release recorded none.

    A session that resumes the run passes its evidence as `resumed`, to have it filled.
    """
    evidence, task = resumed or Evidence(), 0
    for event in bundle.events():
        if "/" not in event.agent:
            task += isinstance(event, RunStarted) and not event.resumed
            if isinstance(event, RunFinished) and event.claims is None:
                event = _with_claims(event, bundle, task, evidence)
        evidence.take_in(_with_uncut(event, bundle) if resumed else event)
        yield event


def _with_claims(end: RunFinished, bundle: RunBundle, task: int, evidence: Evidence) -> RunFinished:
    from roundpen.runs.claims import find_claims

    if bundle.manifest.redaction != "none":
        return end.model_copy(update={"claims": ()})
    outputs, texts = {output.path: output for output in bundle.manifest.outputs_of(task)}, {}
    for name in documents_among(outputs):
        if found := bundle.artifact(outputs[name]):
            with found.path.open("rb") as file:
                texts[name] = file.read(MAX_DOCUMENT)
    answer = end.answer or ""
    claims = find_claims(answer, texts, evidence.entries_for(end.agent, answer))
    return end.model_copy(update={"claims": tuple(claims)})


def _with_uncut(event: Event, bundle: RunBundle) -> Event:
    if _is_cut(event) and (path := bundle.file(_name_of(event))):
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            return event.model_copy(update={"uncut": file.read(MAX_UNCUT)})
    return event


def _is_cut(event: Event) -> bool:
    return isinstance(event, ToolFinished) and " characters left out" in event.result.content


def _name_of(event: Event) -> str:
    return f"{UNCUT}/{event.time:.6f}.txt"
