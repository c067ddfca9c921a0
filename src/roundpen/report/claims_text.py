"""What a terminal says about the figures of an answer."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from roundpen.core.claims import Claim, unverified
from roundpen.core.text import printable

FIGURES_NAMED = 20


def describe_claims(claims: Sequence[Claim]) -> Iterator[Text]:
    """A line for the figures with no source, one for those with a source, and one for weak matches."""
    if missing := unverified(claims):
        advice = ". The model typed {0}, and no result shows {0}.".format("them" if missing[1:] else "it")
        yield Text.assemble("No source for ", _listed(missing, "bold reverse"), advice, style="yellow")
    if sourced := [claim for claim in claims if claim.source and not claim.is_weak]:
        advice = ". A source shows where a figure came from, not that it is right."
        yield Text.assemble("Found in the run: ", _listed(sourced), advice, style="dim")
    if weak := [claim for claim in claims if claim.is_weak]:
        yield Text.assemble("Weak matches, which may be chance: ", _listed(weak), ".", style="dim")


def _listed(claims: Sequence[Claim], style: str = "") -> Text:
    names = list(dict.fromkeys(map(str, claims)))
    listing = Text(", ").join(Text(printable(name), style) for name in names[:FIGURES_NAMED])
    return listing + (f" and {len(names) - FIGURES_NAMED:,} more" if names[FIGURES_NAMED:] else "")
