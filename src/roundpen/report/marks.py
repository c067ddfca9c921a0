"""Claims as HTML: a figure with no source is marked, and any other leads to the line that shows it."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable

from markupsafe import Markup, escape

from roundpen.core.claims import Claim, Source
from roundpen.core.text import printable
from roundpen.report.markup import PictureFinder, markdown, plain
from roundpen.runs.claims import MAX_FIGURES
from roundpen.runs.figures import figures_in
from roundpen.runs.manifest import Manifest
from roundpen.runs.transcript import Call, Transcript

#: While Markdown is rendered, each figure is replaced by one of these private-use characters.
FIRST_STAND_IN = 0xF0000
_STAND_IN = re.compile("[\U000f0000-\U000ffffd]")
_TAG_OR_STAND_IN = re.compile(f"<[^>]*>|{_STAND_IN.pattern}")


class Marks:
    """The claims of one page. `by_file` has those of each output that it shows.

    A figure links to its source's line. `output` gives such a line its place, and the page must list those that are
    left `unplaced`.
    """

    def __init__(self, root: Transcript | None, manifest: Manifest) -> None:
        """`root` is read from `events_with_claims`. An output has the claims of the task that last wrote it."""
        self._ids: dict[Source, str] = {}
        self._unplaced: dict[tuple[str, str | None], list[Source]] = defaultdict(list)
        self.by_file: dict[str, list[Claim]] = {}
        written_in = {output.path: output.run for output in manifest.outputs}
        for run in root.runs if root else ():
            for claim in (run.end and run.end.claims) or ():
                if claim.file and written_in.get(claim.file) == run.number:
                    self.by_file.setdefault(claim.file, []).append(claim)

    def prose(self, text: str, claims: Iterable[Claim], find_picture: PictureFinder) -> Markup:
        """A Markdown text, with those of its figures that are among the claims marked."""
        waiting: dict[str, deque[Claim]] = defaultdict(deque)
        for claim in claims:
            waiting[claim.text].append(claim)
        text, marked, pieces, done = _STAND_IN.sub("\ufffd", text), list[Claim](), [], 0
        for figure in figures_in(text, MAX_FIGURES) if waiting else ():
            if waiting[figure.text]:
                pieces += [text[done : figure.start], chr(FIRST_STAND_IN + len(marked))]
                marked.append(waiting[figure.text].popleft())
                done = figure.end
        claim_of = {chr(FIRST_STAND_IN + place): claim for place, claim in enumerate(marked)}
        as_text = {ord(stand_in): str(escape(claim.text)) for stand_in, claim in claim_of.items()}

        def put_back(match: re.Match[str]) -> str:
            claim = claim_of.get(match[0])
            return self.figure(claim) if claim else match[0].translate(as_text)

        return Markup(_TAG_OR_STAND_IN.sub(put_back, markdown("".join(pieces) + text[done:], find_picture)))

    def figure(self, claim: Claim) -> Markup:
        text, source = printable(claim.text), claim.source
        if source is None:
            return Markup('<mark class="unverified" title="No source in this run">{}</mark>').format(text)
        title = printable(f"{'Weak match in' if claim.is_weak else 'From'} {source}: {source.line}")
        if source not in self._ids:
            self._ids[source] = f"source-{len(self._ids) + 1}"
            self._unplaced[source.agent, source.call_id].append(source)
        link = Markup('<a class="sourced{}" href="#{}" title="{}">{}</a>')
        return link.format(" weak" * claim.is_weak, self._ids[source], title, text)

    def output(self, call: Call) -> Markup:
        """A call's result, in which each line that a figure has linked to is that link's target."""
        lines = call.output.split("\n")
        waiting = self._unplaced[call.end.agent, call.request.id] if call.end else []
        if not waiting or len(plain(call.output).split("\n")) != len(lines):
            return escape(plain(call.output))
        shown = [escape(printable(line.removesuffix("\r"))) for line in lines]
        for source in list(waiting):
            row = (source.line_number or 0) - 1
            if 0 <= row < len(lines) and source.line in lines[row]:
                shown[row] = Markup('<span class="source" id="{}">{}</span>').format(
                    self._ids[source], shown[row]
                )
                waiting.remove(source)
        return Markup("\n").join(shown)

    def lead_into(self, agent: Transcript) -> bool:
        """Whether a link leads to this agent or below it, so that it must not be folded away."""
        paths = {each.path for each in agent.walk()}
        return any(source.agent in paths for source in self._ids)

    def unplaced(self) -> list[tuple[str, Source]]:
        """The sources that are linked to and that no result on the page has shown, each with its id."""
        return [(self._ids[source], source) for sources in self._unplaced.values() for source in sources]
