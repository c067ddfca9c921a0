"""A config is stored with its runs, so it names the variables that hold secrets, never the secrets."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from roundpen.core.errors import SetupError

_REFERENCE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"(^|[_-])((api)?key|token|secret|password|authorization|cookie)$", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")


def refuse_secrets(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        passwords = _USER_AND_PASSWORD.findall(str(value))
        if _SECRET_NAME.search(name) and value != "":
            passwords.append(str(value))
        if not all(map(_REFERENCE.search, passwords)):
            raise SetupError(
                f"{name} looks like a secret, which a config never holds. "
                "Put it in an environment variable, and write ${VARIABLE} in its place."
            )


def refuse_secrets_in_url(url: str) -> None:
    refuse_secrets({"The URL's password": url, **dict(parse_qsl(urlsplit(url).query))})


def comes_from_variables(text: str) -> bool:
    """Whether text names variables, and has no default that could be the secret itself."""
    references = list(_REFERENCE.finditer(text))
    return bool(references) and not any(reference[2] for reference in references)


def expand(value: Any) -> Any:
    """Replace `${NAME}` and `${NAME:-default}` in text, and in the text that a list or a table holds."""
    if isinstance(value, dict):
        return {key: expand(each) for key, each in value.items()}
    if isinstance(value, list):
        return [expand(each) for each in value]
    return _REFERENCE.sub(_look_up, value) if isinstance(value, str) else value


def _look_up(reference: re.Match[str]) -> str:
    name, default = reference.groups()
    if (value := os.environ.get(name) or default) is None:
        raise SetupError(f"The variable {name} is not set. Set it, or write ${{{name}:-default}}.")
    return str(value)
