"""Reads text files, and parses settings in YAML, JSON and TOML. The caller says which file an error is about."""

import gzip
import json
import re
import tomllib
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from roundpen.core.errors import SetupError
from roundpen.core.text import format_size

MAX_EXPANDED = 2**20
MAX_DEPTH = 64
#: Common mistakes that the parsers report badly. Each has a pattern, the languages it breaks, and advice.
_SLIPS = (
    (r"^```", "YAML JSON TOML", "has a Markdown fence. Remove it"),
    ("\u00a0", "YAML JSON TOML", "has a no-break space. Type a plain one"),
    (r"[:=] *[\u201c\u2018]", "JSON TOML", "has curly quotes. Type straight ones"),
    (r"^[ \t]*(//|#)", "JSON", "has a comment, which JSON does not allow"),
    (r",\s*[}\]]", "JSON", "has a comma after the last item. Remove it"),
)


def read_text(path: Path, what: str, limit: int) -> str:
    """Read a UTF-8 file of at most `limit` bytes, unpacked if it is a .gz. Errors call it "the `what`"."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise SetupError(f"The {what} can be {format_size(limit).replace('.0', '')} at most.")
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"The {what} is not a whole gzip file.") from error
    except OSError as error:
        raise SetupError(f"Cannot read the {what}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"The {what} is not UTF-8 text, at line {line}. Save it as UTF-8.") from error


def parse_table(text: str, language: str, what: str) -> dict[str, Any]:
    """Parse "YAML", "JSON" or "TOML" text into keys and values. A key that is given twice is an error."""
    parsers: dict[str, Callable[[str], Any]] = {"YAML": _yaml, "JSON": _json, "TOML": tomllib.loads}
    try:
        table = text.strip() and parsers[language](text)
    except RecursionError:
        raise SetupError(f"The {what} is not valid {language}: it is nested too deep.") from None
    except ValueError as error:
        raise SetupError(f"The {what} is not valid {language}: {error}.{_hint(text, language)}") from None
    if not table:
        raise SetupError(f"The {what} is empty.")
    if not isinstance(table, dict):
        raise SetupError(f"The {what} must be keys with values, not a list or a single value.")
    return table


def _hint(text: str, language: str) -> str:
    for pattern, languages, advice in _SLIPS:
        if language in languages and (found := re.search(pattern, text, re.MULTILINE)):
            line = text.count("\n", 0, found.start()) + 1
            return f" Line {line} {advice}."
    return ""


def _json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            raise ValueError(
                f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice"
            )
        return table

    return json.loads(text, object_pairs_hook=unique)


def _yaml(text: str) -> Any:
    """Parse YAML 1.2, in which `no` and `22:30` are text. Errors quote no value, since it may be a secret."""
    from ruamel.yaml import YAML
    from ruamel.yaml.composer import MaxDepthExceededError
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _check_nodes(root)
        return yaml.constructor.construct_document(root)
    except MaxDepthExceededError:
        raise RecursionError from None
    except MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}"
        advice = ". Indent with spaces" if "'\\t'" in error.problem else ""
        raise ValueError(f"{error.problem} (at {where}){advice}") from None
    except (YAMLError, TypeError, KeyError, AssertionError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _check_nodes(root: Any) -> None:
    """Refuse repeated keys, and aliases that expand too far. This runs before any value is built."""
    pending, size = [root], 0
    while pending:
        node = pending.pop()
        size += len(node.value) + 4
        if size > MAX_EXPANDED:
            raise ValueError("its aliases expand to more than 1 MiB")
        if node.id == "sequence":
            pending += node.value
        elif node.id == "mapping":
            seen = set()
            for key, value in node.value:
                if key.id != "scalar" or key.value in seen:
                    fault = (
                        f"the key {key.value!r} is given twice" if key.id == "scalar" else "a key is not text"
                    )
                    raise ValueError(f"{fault} (at line {key.start_mark.line + 1})")
                seen.add(key.value)
                pending += (key, value)
