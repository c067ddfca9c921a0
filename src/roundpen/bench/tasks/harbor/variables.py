"""A task's variables. One that is `${NAME}` or `${NAME:-default}` reads the host only if the user allows it."""

import os
import re
from collections.abc import Collection, Mapping

from roundpen.core.errors import SetupError

REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)


def check_allowed(env: Mapping[str, str], allowed: Collection[str]) -> None:
    for reference in filter(None, map(REFERENCE.fullmatch, env.values())):
        if reference[2] is None and (name := reference[1]) not in allowed:
            raise SetupError(f"It reads the host's variable {name}. To let it, pass --allow-env {name}.")


def resolve(env: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    def value_of(text: str) -> str:
        if not (reference := REFERENCE.fullmatch(text)):
            return text
        name, default = reference.groups()
        if (value := os.environ.get(name, default) if name in allowed else default) is None:
            raise SetupError(f"The task needs the variable {name}, which this machine does not set.")
        return value

    check_allowed(env, allowed)
    return {name: value_of(text) for name, text in env.items()}
