"""The metadata by which a job's scores are grouped. A label is a short value, such as a task's level."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from roundpen.core.errors import SetupError
from roundpen.core.text import well_formed

LONGEST_LABEL = 100
#: The group of the tasks that have no value for a key.
UNLABELLED = "(none)"

#: A task's values for each key. A key such as "tags" has several.
Labels = dict[str, tuple[str, ...]]


def labels_of(metadata: Mapping[str, Any]) -> Labels:
    """Keep the short values. The rest, such as a worked solution, would only bloat the job's files."""
    labels = {}
    for key, value in metadata.items():
        values = value if isinstance(value, list | tuple) else [value]
        texts = (str(each).strip() for each in values if not isinstance(each, Mapping | list | None))
        if short := [well_formed(text) for text in texts if 0 < len(text) <= LONGEST_LABEL]:
            labels[well_formed(str(key))] = tuple(dict.fromkeys(short))
    return labels


def keys_in(labels: Iterable[Labels]) -> list[str]:
    return list(dict.fromkeys(key for each in labels for key in each))


def find_key(name: str, labels: Iterable[Labels]) -> str:
    """Return the key as the tasks spell it."""
    keys = keys_in(labels)
    if found := [key for key in keys if key.casefold() == name.strip().casefold()]:
        return found[0]
    known = f"They have {', '.join(keys[:20])}" if keys else "They have none"
    raise SetupError(f"No task has the metadata {name!r} to group by. {known}.")


def group_tasks(labels: Mapping[str, Labels], key: str) -> dict[str, list[str]]:
    """Return the tasks that have each value of a key, with the values in order: 2 comes before 10."""
    groups: dict[str, list[str]] = {}
    for task, each in labels.items():
        for value in each.get(key, [UNLABELLED]):
            groups.setdefault(value, []).append(task)

    def place(value: str) -> tuple[bool, str]:
        return value == UNLABELLED, re.sub(r"\d+", lambda number: number[0].zfill(20), value.casefold())

    return {value: groups[value] for value in sorted(groups, key=place)}
