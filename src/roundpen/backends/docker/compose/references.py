"""The files that Compose reads on the host while it resolves one of its own."""

import os
from collections.abc import Iterator
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from roundpen.core.documents import MAX_DEPTH, MAX_EXPANDED, read_text
from roundpen.core.errors import SetupError

#: The keys that name a file, and the key under which each one's long form has the path.
PATH_KEYS = {"env_file": "path", "label_file": "path", "extends": "file", "include": "path"}


def referenced_files(file: Path, seen: set[str] | None = None) -> Iterator[tuple[str, str | None]]:
    """Yield each key that names a file, and the path, before that file is opened.

    The path is None if it is a URL, holds a variable, or has options that move the paths within its file.
    Keys are looked for at any depth, so an anchor or a merge hides none.
    """
    seen = set() if seen is None else seen
    seen.add(os.path.realpath(file))
    yield "the file itself", str(file)
    if (variables := file.with_name(".env")).exists():
        yield ".env", str(variables)
    for key, value in _pairs(*_parse(file)):
        if key not in PATH_KEYS or (key in ("extends", "include") and isinstance(value, ScalarNode)):
            continue
        items = value.value if isinstance(value, SequenceNode) else [value]
        inner = list(_pairs(*items))
        if key == "include" and any(
            name != "path" or not isinstance(node, ScalarNode) for name, node in inner
        ):
            yield key, None
        for node in (*items, *(node for name, node in inner if name == PATH_KEYS[key])):
            if not isinstance(node, ScalarNode):
                continue
            path, is_compose_file = file.parent / node.value, key in ("extends", "include")
            if "$" in node.value or node.value.startswith("~") or (is_compose_file and not path.is_file()):
                yield key, None
                continue
            yield key, str(path)
            if is_compose_file and os.path.realpath(path) not in seen:
                yield from referenced_files(Path(os.path.normpath(path)), seen)


def _parse(file: Path) -> list[Node]:
    yaml = YAML(typ="base", pure=True)
    yaml.max_depth, yaml.composer.warn_double_anchors = MAX_DEPTH, False
    try:
        return list(yaml.compose_all(read_text(file, f"file {file}", MAX_EXPANDED)))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise SetupError(f"{file} is not valid YAML{f', at line {mark.line + 1}' if mark else ''}.") from None


def _pairs(*roots: Node) -> Iterator[tuple[str, Node]]:
    """Yield the keys and values of all the tables in or below `roots`."""
    waiting, seen = list(roots), set()
    while waiting:
        if id(node := waiting.pop()) in seen:
            continue
        seen.add(id(node))
        if str(node.tag).endswith(":binary"):
            raise SetupError("Its Compose file has a !!binary value. Write it as text.")
        if isinstance(node, SequenceNode):
            waiting += node.value
        for key, value in node.value if isinstance(node, MappingNode) else ():
            waiting += [key, value]
            if isinstance(key, ScalarNode):
                yield key.value, value
