"""Reading the values that a bundle holds for calls from code: small ones in the journal, and others by their hash."""

import hashlib

from roundpen.runs.bundle import VARIABLES, RunBundle
from roundpen.sandbox.values import decode_arguments, small_from_text

#: No small value starts like this, since each is JSON.
BY_HASH = "sha256:"


def load_value(bundle: RunBundle, stored: str | None) -> bytes | None:
    """The encoded value that an event refers to, or None if it is not on record or has been changed. This blocks."""
    if stored is None:
        return None
    if not stored.startswith(BY_HASH):
        return small_from_text(stored)
    digest = stored.removeprefix(BY_HASH)
    data = path.read_bytes() if (path := bundle.file(f"{VARIABLES}/{digest}")) else b""
    return data if data and hashlib.sha256(data).hexdigest() == digest else None


def load_files(bundle: RunBundle, stored: str | None) -> dict[str, bytes] | None:
    """The contents of stored files by their paths in the workspace, or None as for `load_value`. This blocks."""
    try:
        files = decode_arguments(load_value(bundle, stored) or b"")
    except ValueError:
        return None
    return files if all(isinstance(content, bytes) for content in files.values()) else None
