"""Reading and editing a sandbox's text files, whatever their encoding and line ends."""

import re
from typing import BinaryIO

from roundpen.core.encodings import Encoding, encoding_of
from roundpen.core.errors import ToolError
from roundpen.guest.archive import search_non_ascii
from roundpen.sandbox.files.systems import SandboxFiles

SAMPLE = 256 * 1024
#: How far into a file a sample that is not ASCII is looked for.
SEARCHED = 32 * 1024**2
_LINE_END = re.compile(r"\r\n?|\n")


async def read_start(files: SandboxFiles, path: str) -> tuple[str, Encoding]:
    """The text of a file's first `SAMPLE` bytes, and the file's encoding."""
    sample = start = await files.excerpt(path, size=SAMPLE)
    if len(start) == SAMPLE and start.isascii():  # which reads the same in every encoding
        async with files.client.call(
            "files.first_non_ascii", path=path, size=SAMPLE, within=SEARCHED
        ) as call:
            sample = await call.receive_all(SAMPLE)
    return _decoded(start, sample)


def read_start_on_host(file: BinaryIO) -> tuple[str, Encoding]:
    """The same for a file of the host. This blocks."""
    file.seek(0)
    sample = start = file.read(SAMPLE)
    if len(start) == SAMPLE and start.isascii():
        file.seek(0)
        sample = b"".join(search_non_ascii(file, SAMPLE, SEARCHED))
    return _decoded(start, sample)


def _decoded(start: bytes, sample: bytes) -> tuple[str, Encoding]:
    if len(sample) == SAMPLE:
        # Half a character would rule out the right encoding. In every candidate, one ends at such a place.
        sample = sample[: next((end for end in range(SAMPLE, 0, -4) if sample[end - 1] < ord("0")), SAMPLE)]
    encoding = encoding_of(sample)
    return start.decode(encoding.name, errors="replace"), encoding


async def read_from_line(files: SandboxFiles, path: str, encoding: Encoding, line: int, size: int) -> bytes:
    """Up to `size` bytes of a file's text, converted to UTF-8, from the start of a line."""
    async with files.client.call(
        "files.excerpt", path=path, size=size, skip=line - 1, encoding=encoding.codec
    ) as call:
        return await call.receive_all(size)


def replace_once(data: bytes, encoding: Encoding, old: str, new: str, path: str) -> bytes:
    """Replace the one occurrence of `old`, in the file's encoding, and leave every other byte as it is."""
    text = data.decode(encoding.codec, "surrogateescape")
    if "\r" in old + new:  # the model has spelled out the line ends that it means
        start = _find_once(text, old, path)
        end = start + len(old)
    else:
        found = _find_once(text.replace("\r\n", "\n").replace("\r", "\n"), old, path)
        start, end = _with_line_ends(text, found), _with_line_ends(text, found + len(old))
        if line_end := _LINE_END.search(text, start) or _LINE_END.search(text):
            new = new.replace("\n", line_end[0])
    try:
        replacement = new.encode(encoding.codec)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"The encoding of {path} is {encoding}, which has no {new[error.start]!r}, so nothing was changed. "
            "Use other characters, or convert the file with python."
        ) from None
    start, end = (len(text[:index].encode(encoding.codec, "surrogateescape")) for index in (start, end))
    return data[:start] + replacement + data[end:]


def _find_once(text: str, old: str, path: str) -> int:
    start = text.find(old)
    if start < 0:
        count, advice = 0, "Read the file and copy the text exactly."
    elif text.find(old, start + 1) >= 0:  # `count` misses occurrences that overlap
        count, advice = max(text.count(old), 2), "Add lines around it until it is unique."
    else:
        return start
    raise ToolError(f"`old` is in {path} {count} times, so nothing was changed. {advice}")


def _with_line_ends(text: str, index: int) -> int:
    """Convert an index that counts each CRLF as one character to an index into `text`."""
    for line_end in re.finditer("\r\n", text):
        if line_end.start() >= index:
            break
        index += 1
    return index
