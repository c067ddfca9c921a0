"""What a Dockerfile asks of its builder, so that an engine which would build it wrongly is refused instead."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from roundpen.core.errors import SetupError
from roundpen.core.text import printable

if TYPE_CHECKING:
    from docker import APIClient

#: The space between two words of an instruction, which may go on in the next line.
GAP = r"(?:[ \t]|\\[ \t]*\n\n*)+"
FLAGS = rf"^[ \t]*(?:ONBUILD{GAP})?(?:RUN|COPY|ADD|HEALTHCHECK){GAP}(?:--[^\s\\]+{GAP})*"
DIRECTIVES = re.compile(r"(?:[ \t]*#[ \t]*(?:syntax|escape|check)[ \t]*=.*\n)+", re.IGNORECASE)
STABLE_SYNTAX = re.compile(
    r"(?i).*syntax[ \t]*=[ \t]*(docker\.io/)?docker/dockerfile(:[\d.]+|:latest)?\s*?\n"
)
#: A COPY or ADD that may take any file at the top of the build context: from ".", "/", a wildcard or a variable.
COPIES_ALL = (
    rf"^[ \t]*(?:COPY|ADD)(?!(?:{GAP}--\S+)*{GAP}--from=)(?:.|\\[ \t]*\n)*?"
    r"""[\s"](?:\.?/?\.?(?<=[./])|(?:\./)?[^\s/"]*[*?$][^\s/"]*)"?[ \t,]+\S"""
)


@dataclass(frozen=True)
class Feature:
    """Syntax that the classic builder lacks, and the first Docker whose BuildKit has it, with its API version."""

    pattern: str
    docker: str = "20.10"
    api: str = "1.41"


FEATURES = (
    Feature(r"""<<-?[ \t]*["']?([\w.-]+)(?s:.*?)\n\t*\1$""", "23", "1.42"),
    Feature(rf"{FLAGS}--(?:link|network)\b", "23", "1.42"),
    Feature(rf"{FLAGS}--(?:checksum|keep-git-dir|start-interval)\b", "25", "1.44"),
    Feature(rf"""{FLAGS}--chmod=(?!["']?[0-7])""", "28", "1.48"),  # an older one may ignore the flag
    Feature(rf"{FLAGS}--(?:exclude|parents)\b", "29", "1.52"),
    Feature(rf"{FLAGS}--(?:mount|chmod)\b"),
    Feature(r"^[ \t]*(?:ARG|FROM)\b.*\b(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)\b"),
)


@dataclass(frozen=True)
class Dockerfile:
    """A Dockerfile's text. It `is_hidden` if it is no part of its build context, so that no COPY may take it."""

    path: str
    text: str
    is_hidden: bool = False

    def for_engine(self) -> bytes:
        """The text without a `# syntax` line for Docker's stable frontend. The engine's own needs no registry."""
        head = self._directives()
        kept, dropped = STABLE_SYNTAX.subn("", head)
        return (kept + "#\n" * dropped + self.text[len(head) :]).encode(errors="surrogateescape")

    def needs_classic_builder(self) -> bool:
        """BuildKit takes an uploaded context whole, so it would copy a hidden Dockerfile into the image."""
        return self.is_hidden and self._line_with(COPIES_ALL) is not None

    def check(self, api: "APIClient") -> None:
        """Raise `SetupError` if this engine cannot build it as `docker build` would. It blocks."""
        from docker.utils import version_lt

        for feature in FEATURES:
            if not (line := self._line_with(feature.pattern)):
                continue
            if self.needs_classic_builder():
                raise SetupError(
                    f"{self.path}, {line} needs BuildKit, with which {self._line_with(COPIES_ALL)} would copy the "
                    "Dockerfile too. Copy files by name, or keep the Dockerfile in the context and out of "
                    ".dockerignore."
                )
            if self._has_own_frontend():
                return
            if version_lt(api.api_version, feature.api) and "Podman" not in str(engine := api.version()):
                raise SetupError(
                    f"{self.path}, {line} needs Docker {feature.docker} or later, and this engine is "
                    f"{engine['Version']}. Upgrade it, rewrite the line, or build the image elsewhere and name it."
                )

    def _has_own_frontend(self) -> bool:
        return "syntax" in STABLE_SYNTAX.sub("", self._directives()).lower()

    def _directives(self) -> str:
        return found[0] if (found := DIRECTIVES.match(self.text)) else ""

    def _line_with(self, pattern: str) -> str | None:
        code = re.sub(r"(?m)^[ \t]*#.*|\r", "", self.text)
        if not (found := re.search(pattern, code, re.MULTILINE | re.IGNORECASE)):
            return None
        index = code.count("\n", 0, found.start())
        line = code.split("\n")[index].strip()
        return f"line {index + 1} (`{printable(line[:80])}`)"
