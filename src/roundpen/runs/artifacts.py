"""Adding a task's outputs to a bundle, without losing any that it holds already."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from roundpen.core.host import with_slashes
from roundpen.runs.bundle import ARTIFACTS, RunBundle, earlier_folder, sha256_of
from roundpen.runs.manifest import OutputFile

#: The folder of a bundle in which outputs arrive, before they are added.
INCOMING = ".incoming"


def add_outputs(
    bundle: RunBundle, new: Sequence[OutputFile], task: int, hide_keys: Callable[[str], str]
) -> dict[str, tuple[OutputFile, ...]]:
    """Move the outputs of a task from `INCOMING` to `artifacts/`, and return the manifest's changed fields.

    They replace the files that stand in their way, and whatever the same task saved when it stopped before.
    A replaced file moves to `earlier/`, where `RunBundle.artifact` finds it even if the process dies before
    the manifest is written. `hide_keys` gives a name as a stored manifest has it. This function blocks.
    """
    incoming, artifacts, manifest = bundle.path / INCOMING, bundle.path / ARTIFACTS, bundle.manifest
    digests = {file.path: file.sha256 for file in new}
    folders = [with_slashes(os.path.relpath(folder, incoming)) for folder, _, _ in os.walk(incoming)]
    replaced = {hide_keys(file.path) for file in manifest.outputs if file.run == task > 0}
    replaced.update(hide_keys(file.path) for file in new)
    taken = {*digests, *folders}

    for name, path in bundle.artifacts.items():
        is_in_the_way = name in taken or any(str(each) in digests for each in PurePosixPath(name).parents)
        if is_in_the_way or hide_keys(name) in replaced:
            replaced.add(hide_keys(name))
            if (digest := sha256_of(path)) != digests.get(name):
                _move(path, bundle.path / earlier_folder(name, digest) / name)
    for name in folders:
        (artifacts / name).mkdir(parents=True, exist_ok=True)
    for name in digests:
        if (artifacts / name).is_dir():  # its files have just been moved
            shutil.rmtree(artifacts / name)
        os.replace(incoming / name, artifacts / name)

    repeated = {(hide_keys(file.path), file.sha256, file.run) for file in new}
    kept, earlier = [], list(manifest.earlier_outputs)
    for file in manifest.outputs:
        if (name := hide_keys(file.path)) not in replaced:
            kept.append(file)
        elif (name, file.sha256, file.run) not in repeated:
            earlier.append(file.model_copy(update={"is_draft": file.run == task > 0}))
    return {"outputs": (*kept, *new), "earlier_outputs": tuple(earlier)}


def withdraw_outputs(
    bundle: RunBundle, is_undone: Callable[[OutputFile], bool]
) -> dict[str, tuple[OutputFile, ...]]:
    """Make some outputs drafts, bring back the versions before them, and return the manifest's changed fields."""
    manifest = bundle.manifest
    outputs = [file for file in manifest.outputs if not is_undone(file)]
    earlier = list(manifest.earlier_outputs)
    for file in filter(is_undone, manifest.outputs):
        versions = (each for each in reversed(earlier) if each.path == file.path)
        previous = next((each for each in versions if not (is_undone(each) or each.is_draft)), None)
        if (found := bundle.artifact(file)) and (latest := bundle.file(f"{ARTIFACTS}/{found.name}")):
            _move(latest, bundle.path / earlier_folder(found.name, file.sha256) / found.name)
        if previous and (found := bundle.artifact(previous)):
            (bundle.path / ARTIFACTS / found.name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(found.path, bundle.path / ARTIFACTS / found.name)
            earlier.remove(previous)
            outputs.append(previous)
        earlier.append(file)
    drafts = (each.model_copy(update={"is_draft": True}) if is_undone(each) else each for each in earlier)
    return {"outputs": tuple(outputs), "earlier_outputs": tuple(drafts)}


def _move(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    os.replace(path, destination)
