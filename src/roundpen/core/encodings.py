"""Finding the encoding of a text file."""

import codecs
import math
from dataclasses import dataclass

#: The encodings that are considered. The earlier wins where two fit equally well, as many do for a short file.
CANDIDATES = (
    "utf_8",
    "utf_16",
    "utf_32",
    "cp1252",
    "gbk",
    "cp932",
    "big5",
    "cp949",
    "cp1251",
    "cp1253",
    "cp1256",
    "cp1255",
    "euc_jp",
    "koi8_r",
    "gb18030",
)


@dataclass(frozen=True)
class Encoding:
    """`name` is what to pass to `open`. `codec` has the file's byte order, and keeps a byte order mark as text."""

    name: str = "utf-8"
    codec: str = "utf-8"

    def __str__(self) -> str:
        return f"{self.name!r}" if self.name.startswith("utf") else f"{self.name!r} (a guess)"


def encoding_of(data: bytes) -> Encoding:
    """The likeliest encoding of some text. Bytes that fit no candidate count as damaged UTF-8."""
    if data.isascii():
        return Encoding()
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=list(CANDIDATES), threshold=math.inf, preemptive_behaviour=False)
    misfit = {
        name: (match.chaos, -round(match.coherence, 1))
        for match in matches
        for name in match.could_be_from_charset
    }
    # `best()` would rank UTF-8 that is full of symbols below nonsense, and it breaks ties by the alphabet.
    best = min(
        misfit, key=lambda name: (name != "utf_8", misfit[name], CANDIDATES.index(name)), default="utf_8"
    )
    name = codecs.lookup(best).name
    if name in ("utf-16", "utf-32"):
        return Encoding(name, name + ("-le" if data.startswith(codecs.BOM_LE) else "-be"))
    return Encoding("utf-8-sig" if name == "utf-8" and data.startswith(codecs.BOM_UTF8) else name, name)
