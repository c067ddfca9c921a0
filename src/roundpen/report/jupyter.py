"""A run's result as Jupyter shows it."""

from collections.abc import Sequence
from pathlib import Path

from roundpen.core.claims import Claim, unverified
from roundpen.report.pages import render_page
from roundpen.report.previews import Previews

FILES_SHOWN = 12


def render_result(
    status: str, answer: str | None, error: str | None, files: Sequence[Path], claims: Sequence[Claim]
) -> str:
    """A piece of HTML with no script, no link and no style, so that it takes the notebook's look."""
    previews, named = Previews.of_files(files)
    shown = list(named)[:FILES_SHOWN]
    return render_page(
        "result.html",
        status=status,
        answer=answer,
        unverified=unverified(claims),
        sourced=list(dict.fromkeys(claim for claim in claims if claim.source)),
        error=error,
        files=[named[name] for name in shown],
        names=shown,
        more=len(named) - len(shown),
        previews=previews.of(shown),
        find_picture=previews.picture,
    )
