"""A sandbox's settings as data, for the record and for a replay."""

from dataclasses import MISSING, fields
from typing import Any

from pydantic_core import to_jsonable_python

from roundpen.backends.profiles import BACKENDS
from roundpen.backends.provider import CodeExecToolProvider


def backend_of(provider: CodeExecToolProvider) -> str:
    kind = type(provider).__name__
    return next((name for name, target in BACKENDS.items() if target.endswith(f":{kind}")), kind)


def settings_of(provider: CodeExecToolProvider) -> dict[str, Any]:
    """Those that differ from the defaults. Of variables, which may be secrets, only the names are given."""
    settings = {}
    for field in fields(provider):
        value = getattr(provider, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.repr and field.init and value != default:
            settings[field.name] = list(value) if field.name in ("env", "build_args") else value
    return dict(to_jsonable_python(settings, fallback=lambda value: type(value).__name__))
