"""Finding the source of each figure in an answer, and in the files that the model typed."""

import csv
import html
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from roundpen.core.claims import Claim, Source
from roundpen.runs.evidence import Entry, Shown, Typed
from roundpen.runs.figures import Figure, figures_in
from roundpen.runs.numbers import Number, NumberIndex, has_csv_header, leading_digits, numbers_in
from roundpen.runs.typed import Echoes, TypedText

#: Only so many figures are looked for. No model types more.
MAX_FIGURES = 2000
MAX_LINE = 200
#: A long result is read in pieces of about this many characters, which bounds the memory for its numbers.
PIECE = 64 * 1024

_PIECE = re.compile(rf"(?s:.{{1,{PIECE}}})(?:[^\n]{{0,1000}}\n|[\d.,]{{0,100}})")
#: Roundpen's notes on a result, the numbers that a cut has split, and the places in a traceback.
_NO_DATA = re.compile(
    r"\n\[\.\.\. [^\n]{1,300} \.\.\.\](?:\n[\d.,]*)?|\n\[(?:Figures .*|[A-Z][a-z]+:? .*\.)\]$|, line \d+",
    re.MULTILINE,
)
_BEFORE_CUT = re.compile(r"[\d.,]{1,40}(?=\n\[\.\.\. [\d,]+ \w+ left out)")


def find_claims(
    answer: str, files: Mapping[str, bytes], entries: Sequence[Entry], hide: Callable[[str], str] = str
) -> list[Claim]:
    """The claims of an answer, and then of some files, which are given by name. This blocks.

    `hide` takes API keys out of a text. It is applied first, since a claim quotes only a part of a line.
    """
    calls = [(position, entry.call) for position, entry in enumerate(entries) if isinstance(entry, Typed)]
    typed = TypedText([call for _, call in calls])
    stated: list[tuple[str | None, Figure]] = [(None, each) for each in figures_in(hide(answer), MAX_FIGURES)]
    for name, data in files.items():
        text = _as_prose(name, hide(data.decode("utf-8-sig", errors="replace")))
        stated += [(name, figure) for figure in typed.figures_in(name, text)]
    del stated[MAX_FIGURES:]
    wanted = [each for _, figure in stated for each in (figure, figure.rough) if each]
    sources = _find_sources(wanted, entries, Echoes(calls), hide) if wanted else {}
    claims = []
    for file, figure in stated:
        found = figure.rough if figure.rough and figure not in sources else figure
        source = sources.get(found)
        claims.append(
            Claim(text=figure.text, source=source, is_weak=bool(source and found.is_weak), file=file)
        )
    return claims


def _find_sources(
    figures: list[Figure], entries: Sequence[Entry], echoes: Echoes, hide: Callable[[str], str]
) -> dict[Figure, Source]:
    sources: dict[Figure, Source] = {}
    for position, entry, text, is_cut in _in_order_of_search(entries):
        # The user's own words are no echo, even if they repeat the model's.
        position = 0 if entry.kind == "task" else position
        text = hide(text)
        for start, index in _indexes(text, leading_digits(figures), echoes, position):
            for figure in figures:
                if number := index.find(figure):
                    sources[figure] = _source(entry, text, start + number.start, is_cut)
            if not (figures := [figure for figure in figures if figure not in sources]):
                return sources
    return sources


def _in_order_of_search(entries: Sequence[Entry]) -> Iterator[tuple[int, Shown, str, bool]]:
    """An answer most likely quotes the last results. What was cut from long ones, no model has read."""
    shown = [(position, entry) for position, entry in enumerate(entries) if isinstance(entry, Shown)][::-1]
    for kind in ("output", "task", "input"):
        yield from ((position, entry, entry.text, False) for position, entry in shown if entry.kind == kind)
    yield from ((position, entry, uncut, True) for position, entry in shown if (uncut := entry.uncut))


def _indexes(
    text: str, wanted: re.Pattern[str], echoes: Echoes, position: int
) -> Iterator[tuple[int, NumberIndex]]:
    """The numbers of a text that can be sources, piece by piece, each piece with its start."""
    data = _BEFORE_CUT.sub(_blank, text) if " left out" in text else text
    is_csv = has_csv_header(text)
    for piece in _PIECE.finditer(_NO_DATA.sub(_blank, f"\n{data}")[1:]):
        lines = [
            line if wanted.search(line) and not echoes.has_line(line, position) else " " * len(line)
            for line in piece[0].split("\n")
        ]
        numbers = numbers_in("\n".join(lines), is_csv=is_csv)
        yield piece.start(), NumberIndex(_without_echoes(numbers, echoes, position))


def _without_echoes(numbers: Iterator[Number], echoes: Echoes, position: int) -> list[Number]:
    """If one reading of a number is an echo, as 0.973 is for "97.3%", then so are the others."""
    read = list(numbers)
    echoed = {number.start for number in read if echoes.has_number(number, position)}
    return [number for number in read if number.start not in echoed]


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"\d", " ", match[0])


def _source(entry: Shown, text: str, offset: int, is_cut: bool) -> Source:
    start = max(text.rfind("\n", 0, offset) + 1, offset - MAX_LINE)
    line = text[start : offset + MAX_LINE].partition("\n")[0]
    return Source(
        kind=entry.kind,
        line=line.strip(),
        line_number=None if is_cut else text.count("\n", 0, offset) + 1,
        agent=entry.agent,
        **(entry.place._asdict() if entry.place else {}),
    )


def _as_prose(name: str, text: str) -> str:
    """What a reader sees of a file: a page without its markup, and a table as one in Markdown."""
    suffix = name.rpartition(".")[2].lower()
    if suffix in ("html", "htm"):
        return html.unescape(re.sub(r"(?is)<(style|script|svg)\b.*?(?:</\1>|\Z)|<[^<>]*>", "  ", text))
    if suffix in ("csv", "tsv"):
        with suppress(csv.Error):
            delimiter = max(",;\t", key=text.partition("\n")[0].count)
            rows = [" | ".join(["", *row, ""]) for row in csv.reader(text.splitlines(), delimiter=delimiter)]
            return "\n".join([*rows[:1], "|-|", *rows[1:]])
    return text
