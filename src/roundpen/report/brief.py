"""A run as one page for the person who asked: the question, the answer, the outputs, and the data behind them."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass

from roundpen.report.marks import Marks
from roundpen.report.markup import Pictures
from roundpen.report.pages import render_page
from roundpen.report.previews import TEXTS, Previews
from roundpen.runs.bundle import RunBundle
from roundpen.runs.input_names import given_names
from roundpen.runs.manifest import InputFile, Manifest
from roundpen.runs.recorded_claims import events_with_claims
from roundpen.runs.transcript import Transcript, read_transcript
from roundpen.tools.code import CODE_TOOLS

BRIEF = "brief.html"
FILES_LISTED = 50
#: Text for programs, which is only listed.
CODE = tuple(f".{suffix}" for suffix in TEXTS - {"txt"})


@dataclass(frozen=True)
class Source:
    """An input file or folder. `known_as` is its name in the run, if it stood in for a file of another name."""

    name: str
    files: list[InputFile]
    known_as: str | None = None


def render_brief(bundle: RunBundle) -> str:
    bundle.check_is_complete("shown as a brief", runs_calls=False)
    manifest, root, pictures = bundle.manifest, read_transcript(events_with_claims(bundle)), Pictures()
    marks = Marks(root, manifest)
    outputs = list({output.path: output for output in manifest.outputs}.values())
    shown = [output.path for output in outputs if not output.path.lower().endswith(CODE)]
    return render_page(
        "brief.html",
        manifest=manifest,
        runs=root.runs if root else [],
        outputs=outputs,
        previews=Previews.of_bundle(bundle, pictures).of(shown, marks),
        marks=marks,
        pictures_after=lambda task: Previews.of_bundle(bundle, pictures, task).picture,
        sources=_sources(manifest),
        variables=_variables(root) if root else [],
        other_sources=_other_sources(root) if root else [],
        files_listed=FILES_LISTED,
    )


def _sources(manifest: Manifest) -> list[Source]:
    files = defaultdict(list)
    for file in manifest.inputs:
        files[file.path.partition("/")[0]].append(file)
    return [
        Source(
            name + "/" * all(file.path != top for file in files[top]),
            files[top],
            top if name != top else None,
        )
        for top, name in given_names(manifest).items()
    ]


def _other_sources(root: Transcript) -> list[str]:
    """What else the run could take data from: mounted folders, the network, and the tools that it called."""
    own = {tool.name for tool in CODE_TOOLS}
    names = {
        call.request.name
        for agent in root.walk()
        for turn in agent.turns
        for call in turn.all_calls
        if call.outcome == "ok" and not call.child and call.request.name not in agent.finish_tools
    }
    settings = root.start.settings
    return [
        *(f"the folder {posixpath.basename(path)}" for path in settings.get("mounts", ())),
        *(["the network"] if settings.get("network", "none") != "none" else []),
        *(f"the tool {name}" for name in sorted(names - own)),
    ]


def _variables(root: Transcript) -> list[str]:
    passed = (each.action for each in root.actions if each.action.kind == "variables")
    return list(dict.fromkeys(name for action in passed for name in action.names))
