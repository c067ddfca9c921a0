"""The host's side of `guest/loose_files.py`: files that are still open, and files outside the workspace."""

import re

from pydantic import ValidationError

from roundpen.guest.tree import database_of
from roundpen.sandbox.files.output_folder import DATABASES
from roundpen.sandbox.files.systems import SandboxFiles
from roundpen.sandbox.replies import OPEN_FILES, PATHS

FLUSH_TIME = 30.0
MAX_MENTIONS = 1000
#: A file in one of these formats gets its index or its ending only when its writer is closed.
COMPLETED_BY_CLOSING = re.compile(
    r"\.(xls[xmb]?|docx|pptx|od[stp]|zip|npz|tar|t?gz|bz2|xz|zst|pdf|parquet|feather|arrow|orc|avro|h5|hdf5?|nc"
    r"|mp4|avi|gif|tiff?|wav)$",
    re.IGNORECASE,
)
#: A server may keep these open for as long as it runs, and they can be read at any moment.
NEVER_COMPLETE = re.compile(r"[/._-](logs?|out|err|pid|lock|shm)(\.txt)?$|/logs?/", re.IGNORECASE)
#: An absolute path in quotes, where it may have spaces, or else one that ends at a space or at punctuation.
MENTIONS = (
    re.compile(r"""[`"'(<](?:sandbox:|file://)?(~?/[^`"')>\n]{1,500})[`"')>]"""),
    re.compile(r"""(?:(?<![\w./~-])|(?<=file://))(~?/[^\s`"'()<>\[\]*,;，。、]{1,500})"""),  # noqa: RUF001
)


async def flush_open_files(files: SandboxFiles) -> dict[str, str]:
    """Flush the kernel's files, and return those that are incomplete even so, by full path, with the reason.

    The kernel is asked only if it has a file open, so none is started for this.
    """
    async with files.client.call("loose_files.list_open") as call:
        found = await call.receive_message(OPEN_FILES)
    reasons = {
        path: "still open in Python, and incomplete until it is closed"
        for path in found.in_kernel
        if COMPLETED_BY_CLOSING.search(path)
    }
    if not files.client.number:  # in a shared sandbox, the other processes may be other agents'
        reasons |= {
            path: "a background process is still writing it"
            for path in found.in_background
            if not (NEVER_COMPLETE.search(path) or path.endswith(DATABASES) or database_of(path))
        }
    if found.needs_flush:
        reply = await files.client.ask_between_cells("loose_files.flush", FLUSH_TIME)
        try:
            unsaved = PATHS.validate_python(reply.data)
        except ValidationError:
            unsaved = found.in_kernel
        reasons |= dict.fromkeys(unsaved, "its latest changes are not committed, or could not be written")
    return reasons


async def files_outside(files: SandboxFiles, text: str) -> list[str]:
    """The files outside the workspace that the text names, and that were written in this sandbox."""
    mentions = {match[1].rstrip(".:!?"): None for pattern in MENTIONS for match in pattern.finditer(text)}
    if not mentions or files.client.number:  # the parent of a shared sandbox reaches such a file where it is
        return []
    async with files.client.call("loose_files.keep_written", paths=list(mentions)[:MAX_MENTIONS]) as call:
        return list(dict.fromkeys(await call.receive_message(PATHS)))
