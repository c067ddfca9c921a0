"""JSON and JSON Lines."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any, Iterator

from ..tables import Note, Source, Table, Unreadable

MAX_DEPTH = 3
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]')


def tables(source: Source, budget: int, shows_values: bool) -> Iterator[Table]:
    with source.open() as file:
        data = file.read(budget + 1)
    is_sampled = len(data) > budget
    opener = source.opener or f"open({source.path!r}, 'rb')"
    text = data.decode(json.detect_encoding(data), "ignore" if is_sampled else "strict")
    try:
        if source.suffix != ".json" or re.match(r"\s*\{.*\}\s*\n\{", text):
            text = text[: text.rfind("\n")] if is_sampled else text
            document = [json.loads(line) for line in text.split("\n") if line.strip()]
            code = f"[json.loads(line) for line in {opener} if line.strip()]"
        else:
            text = _closed(text) if is_sampled else text
            document, code = json.loads(text), f"json.load({opener})"
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON: {error.msg}") from None
    for table, count in _find(document, code, "", shows_values):
        if is_sampled:
            table.is_sampled, table.sample, table.stand_ins = True, document, {code: "sample"}
            if table.part:
                table.notes.append(Note("CHECK: the rest of the file may have other keys"))
            elif source.size:
                table.rows, table.is_estimate = count * source.size // len(text.encode()), True
        yield table


def _closed(text: str) -> str:
    """The start of a document, cut after a whole item of its outermost unfinished list, and closed."""
    closers: list[str] = []
    ends: list[int] = []  # for each open bracket, where its last whole item ends
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            closers.append("]" if token[0] == "[" else "}")
            ends.append(0)
        elif token[0] in ("]", "}") and len(ends) > 1:
            closers.pop()
            ends.pop()
            ends[-1] = token.end()
    depths = [depth for depth, end in enumerate(ends) if end]
    if not depths:
        raise Unreadable("it is large, and does not start with a list of records")
    depth = next((depth for depth in depths if closers[depth] == "]"), depths[-1])
    return text[: ends[depth]] + "".join(reversed(closers[: depth + 1]))


def _find(node: Any, code: str, part: str, shows_values: bool, depth: int = 0) -> Iterator[tuple[Table, int]]:
    """Each table in a document, with its number of rows. A key may itself be a value, such as a person's name."""
    if isinstance(node, list) and _all_are(dict, node):
        keys = Counter(key for record in node for key in record)
        is_sure = len(node) > 1 and min(keys.values(), default=0) > min(len(node) // 20, 10) + (len(node) > 1)
        reader = "pd.json_normalize" if shows_values else "pd.DataFrame"
        yield Table(f"{reader}({code}", part=part, has_sure_names=is_sure), len(node)
    elif not isinstance(node, dict):
        return
    elif isinstance(node.get("columns"), list) and _all_are(list, node.get("data")):
        call = f"(lambda d: pd.DataFrame(d['data'], columns=d['columns']))({code}"
        yield Table(call, part=part), len(node["data"])
    elif _is_columns(list(node.values())):
        yield Table(f"pd.DataFrame({code}", part=part, has_sure_names=False), len(next(iter(node.values())))
    elif _is_keyed_records(list(node.values())):
        options = {"orient": "'index'"}
        call, trim = f"pd.DataFrame.from_dict({code}", ".reset_index()"
        yield Table(call, options, trim=trim, part=part, has_sure_names=False), len(node)
    elif depth < MAX_DEPTH:
        for number, (key, child) in enumerate(node.items()):
            inner = f"{code}[{key!r}]" if shows_values else f"list({code}.values())[{number}]"
            name = key if shows_values else f"key {number + 1}"
            yield from _find(child, inner, f"{part}.{name}" if part else name, shows_values, depth + 1)


def _all_are(kind: type, items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _is_columns(items: list[Any]) -> bool:
    """Whether they are lists of one length, or objects keyed by row number, as pandas writes them."""
    if _all_are(dict, items):
        return all(item and all(map(str.isdigit, item)) for item in items)
    is_flat = _all_are(list, items) and not any(_all_are(dict, item) for item in items)
    return is_flat and len(items) > 1 and len(set(map(len, items))) == 1


def _is_keyed_records(items: list[Any]) -> bool:
    return len(items) > 1 and _all_are(dict, items) and all(item.keys() == items[0].keys() for item in items)
