"""Making text of unknown origin fit to be sent, stored and shown."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")
# Control characters but newline and tab, and the marks that reorder what a terminal shows.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Terminal codes that colour text, erase it or hide the cursor, and those that move to another line or its start.
_STYLE = re.compile(r"\x1b\[[0-9;?]{0,40}[mKhl]")
_MOVE = re.compile(r"(\r|\n|\x1b\[[0-9]{0,4}A)")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which no UTF-8 encoder accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey instead of showing."""
    text = well_formed(text).replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_displayed(output: str) -> str:
    """A program's output without its colours, and with only the last state of each line that it redrew."""
    if "\x1b" not in output and output.count("\r") == output.count("\r\n"):
        return output
    lines, row = [""], 0
    for piece in _MOVE.split(_STYLE.sub("", output)):
        if piece == "\n":
            row += 1
            if row == len(lines):
                lines.append("")
        elif piece != "\r" and _MOVE.fullmatch(piece):  # up, as nested progress bars go
            row = max(0, row - int(piece[2:-1] or 1))
        elif piece.strip("\r\b"):
            lines[row] = piece.rstrip("\b")
    return "\n".join(lines)


def clip(text: str, limit: int, *, note: str = "") -> str:
    """Keep `limit` characters, half from each end, and say how much is missing between them."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out{note} ...]\n{text[len(text) - half :]}"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
