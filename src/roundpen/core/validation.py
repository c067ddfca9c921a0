"""Checking arguments against their annotations, so that a wrong one is named before it fails deep inside."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from roundpen.core.errors import SetupError

PLAIN_WORDS = {"callable": "a function", "integer": "whole number", "Collection": "list", "Mapping": "dict"}


def _plain_number(value: object) -> object:
    """pydantic would pass a `Decimal` or a numpy integer, which fail later, in arithmetic or in JSON."""
    if not isinstance(value, int | float):
        raise ValueError("not a number")
    return value


StrPath = str | os.PathLike[str]
Number = Annotated[float, BeforeValidator(_plain_number)]
Count = Annotated[int, Field(gt=0), "a whole number above 0"]
Positive = Annotated[Number, Field(gt=0, allow_inf_nan=False), "a number above 0"]
if TYPE_CHECKING:
    WholeNumber = int
else:  # programs also write 1e6, or 1.5 * 1024
    WholeNumber = Positive


def check_arguments(
    owner: Callable[..., Any], arguments: Mapping[str, Any], *, secret: Collection[str] = ()
) -> None:
    """Raise `SetupError` for the first argument that does not fit its annotation in `owner`.

    Nothing is converted. A string in an `Annotated` says what is expected, in place of pydantic's words.
    The error quotes the value, unless its name is in `secret`.
    """
    for name, value in arguments.items():
        if _annotations(owner)[name] in (bool, bool | None):  # any other value is plainly true or false
            if isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "0"):
                raise SetupError(f"{name} must be True or False. It is the text {value!r}, which is true.")
            continue
        if _annotations(owner)[name] is type(value):  # tools made at import must not wait for a validator
            continue
        try:
            _adapter(owner, name).validate_python(value, strict=True)
        except ValidationError as error:
            given = "" if name in secret else f" It is {value!r:.200}."
            raise SetupError(
                f"{name} must be {_expected(_annotations(owner)[name], error)}.{given}"
            ) from None


def check_fields(instance: Any, owner: type, *, skip: Collection[str] = ()) -> None:
    """Check the fields that the dataclass `owner` declares. One that is left out of `repr` is not quoted."""
    declared = [
        each for each in fields(owner) if each.name in owner.__annotations__ and each.name not in skip
    ]
    given = {
        each.name: value for each in declared if (value := getattr(instance, each.name)) is not each.default
    }
    check_arguments(owner, given, secret=[each.name for each in declared if not each.repr])


def _expected(annotation: Any, error: ValidationError) -> str:
    notes = (
        note for part in (annotation, *get_args(annotation)) for note in getattr(part, "__metadata__", ())
    )
    rules = (
        re.sub(r"Input should be |valid |(?<=\ba)n instance of", "", each["msg"]) for each in error.errors()
    )
    words = (re.sub(r"\w+$", lambda word: PLAIN_WORDS.get(word[0], word[0]), rule) for rule in rules)
    return next((note for note in notes if isinstance(note, str)), " or ".join(dict.fromkeys(words)))


@cache
def _annotations(owner: Callable[..., Any]) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


@cache
def _adapter(owner: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_annotations(owner)[name], config=ConfigDict(arbitrary_types_allowed=True))
