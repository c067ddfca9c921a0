"""Putting a page or an export on disk."""

from pathlib import Path

PAGE = "report.html"


def write_anew(path: Path, content: bytes) -> Path:
    """The folder may be someone else's, so a link in it is replaced and not followed."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path
