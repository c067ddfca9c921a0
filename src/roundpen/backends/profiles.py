"""Sandbox settings by name: a backend, a shipped profile, a TOML file or a table of a config file."""

import dataclasses
import inspect
import os
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from roundpen.backends.default import say_why_docker
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.backends.shipped import shipped
from roundpen.core.documents import parse_table, read_text
from roundpen.core.errors import SetupError
from roundpen.core.plugins import find_plugins, load_plugin
from roundpen.core.validation import StrPath

FORMAT_VERSION = 1
MAX_PROFILE_BYTES = 2**20
PLUGIN_GROUP = "roundpen.sandboxes"
BACKENDS = {
    "local": "roundpen:LocalCodeExecToolProvider",
    "docker": "roundpen:DockerCodeExecToolProvider",
    "e2b": "roundpen:E2BCodeExecToolProvider",
    "kubernetes": "roundpen:KubernetesCodeExecToolProvider",
    "apptainer": "roundpen:ApptainerCodeExecToolProvider",
}
IMPLIED_BACKENDS = {"image": "docker", "dockerfile": "docker", "template": "e2b"}
LIMITS = ("memory_mb", "cpus", "max_processes")

Settings = dict[str, Any]
Backend = Callable[..., CodeExecToolProvider]


def load_sandbox(name_or_path: StrPath | Mapping[str, Any], /, **overrides: Any) -> CodeExecToolProvider:
    """Make a sandbox provider from a name or a profile.

    Args:
        name_or_path: A backend's name, a shipped profile's name, a profile's TOML file or a mapping.
        **overrides: `backend`, and that backend's settings. One that is None counts as not given.

    Returns:
        The provider.

    Raises:
        SetupError: There is no such sandbox, or a setting is wrong.

    Example:
        ```python
        from roundpen import load_sandbox

        sandbox = load_sandbox("local", timeout=300)
        ```
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if isinstance(name_or_path, Mapping):
        return _build(dict(name_or_path), overrides, Path())
    name = os.fspath(name_or_path)
    if isinstance(name_or_path, os.PathLike) or os.sep in name or name.lower().endswith(".toml"):
        path = Path(name).expanduser()
    elif name in BACKENDS:
        return _build({"backend": name}, overrides, Path())
    elif name in profile_names():
        path = shipped("sandboxes") / f"{name}.toml"
    elif name in find_plugins(PLUGIN_GROUP):
        return _build({"backend": name}, overrides, Path())
    else:
        choices = _suggest(name, [*_backend_names(), *profile_names()])
        raise SetupError(f"There is no sandbox {name!r}. {choices} A profile's path ends in .toml.")
    try:
        return _build(_read(path), overrides, path.absolute().parent)
    except SetupError as error:
        raise SetupError(f"{name}: {error}") from error


def default_sandbox(**overrides: Any) -> CodeExecToolProvider:
    """Local isolation where this machine has it, or else Docker. Never anything weaker."""
    return load_sandbox({}, **overrides)


def profile_names() -> list[str]:
    return sorted(path.stem for path in shipped("sandboxes").glob("*.toml"))


def _read(path: Path) -> Settings:
    return parse_table(read_text(path, "profile", MAX_PROFILE_BYTES), "TOML", "profile")


def _build(profile: Settings, overrides: Settings, folder: Path) -> CodeExecToolProvider:
    if (version := profile.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise SetupError(
            f"format_version is {version!r}, and this Roundpen reads only the number {FORMAT_VERSION}."
        )
    named = overrides.pop("backend", profile.pop("backend", None))
    name = _choose_backend({*profile, *overrides}) if named is None else str(named)
    backend = _backend(name)
    settings = _for_backend(profile, name)
    if {"image", "dockerfile"} & overrides.keys():  # either replaces the other
        settings = {key: settings[key] for key in settings.keys() - {"image", "dockerfile", "build_args"}}
    settings |= overrides
    settings |= {limit: None for limit in LIMITS if settings.get(limit) == "unlimited"}
    _check(settings, backend, name)
    paths = {"dockerfile", "mounts", *(["image"] if name == "apptainer" else [])}
    for key in paths & (settings.keys() - overrides.keys()):
        settings[key] = _anchor(settings[key], folder)
    if not isinstance(provider := backend(**settings), CodeExecToolProvider):
        raise SetupError(
            f"The plug-in {name!r} gave a {type(provider).__name__}, not a CodeExecToolProvider."
        )
    return provider


def _choose_backend(settings: set[str]) -> str:
    for setting, backend in IMPLIED_BACKENDS.items():
        if setting in settings:
            return backend
    from roundpen.backends.docker.engine import docker_problem
    from roundpen.backends.local.bubblewrap import local_problem

    if not (no_local := local_problem()):
        return "local"
    if not (no_docker := docker_problem()):
        if sys.platform != "linux":
            say_why_docker()
        return "docker"
    raise SetupError(
        f"This machine has no sandbox. Mend either of these.\nLocal: {no_local}\nDocker: {no_docker}"
    )


def _backend(name: str) -> Backend:
    if name in BACKENDS:
        return typing.cast(Backend, resolve_name(BACKENDS[name]))
    if plugin := find_plugins(PLUGIN_GROUP).get(name):
        return typing.cast(Backend, load_plugin(plugin))
    raise SetupError(f"There is no backend {name!r}. {_suggest(name, _backend_names())}")


def _backend_names() -> list[str]:
    return [*BACKENDS, *find_plugins(PLUGIN_GROUP)]


def _for_backend(profile: Settings, backend: str) -> Settings:
    """The shared settings, under those of this backend's own table."""
    own = profile.get(backend, {})
    if not isinstance(own, Mapping):
        raise SetupError(f"{backend} must be a table of settings, [{backend}]. To choose it, set backend.")
    known = {*BACKENDS, "env", "mounts"}
    unknown_tables = any(isinstance(value, Mapping) and key not in known for key, value in profile.items())
    tables = _backend_names() if unknown_tables else BACKENDS  # looking for plug-ins is slow
    return {key: value for key, value in profile.items() if key not in tables} | dict(own)


def _check(settings: Settings, backend: Backend, name: str) -> None:
    parameters = inspect.signature(backend).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    types = typing.get_type_hints(backend) if dataclasses.is_dataclass(backend) else {}
    for key, value in settings.items():
        if key not in parameters:
            raise SetupError(f"The {name} backend has no setting {key!r}. {_suggest(key, parameters)}")
        _check_type(key, value, types.get(key, Any))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in settings:
            raise SetupError(f"The {name} backend needs the setting {key!r}.")


def _check_type(key: str, value: object, expected: Any) -> None:
    """Refuse a value such as "false", which Python would take for true."""
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    if isinstance(value, Mapping) and key in ("env", "build_args"):  # a number is as good as its text
        value = {name: str(text) if type(text) in (int, float) else text for name, text in value.items()}
    elif isinstance(value, str | os.PathLike) and key in ("env", "mounts", "preload", "packages"):
        value = [value]
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    try:
        TypeAdapter(expected | None, config=config).validate_python(value)
    except ValidationError as error:
        shown = "what is given" if key in ("env", "api_key") else repr(value)
        reason = error.errors()[0]["msg"].replace("Input", "it", 1)
        raise SetupError(f"{key} cannot be {shown}: {reason}.") from None


def _anchor(paths: Any, folder: Path) -> Any:
    """A profile's relative paths start at its own folder."""
    if isinstance(paths, str) and "://" in paths:  # no path, and refused as it was typed
        return paths
    if isinstance(paths, str | os.PathLike):
        return folder / Path(paths).expanduser()
    if isinstance(paths, Mapping):
        return {_anchor(host, folder): inside for host, inside in paths.items()}
    return paths and [_anchor(path, folder) for path in paths]


def _suggest(given: object, known: Iterable[str]) -> str:
    if close := get_close_matches(str(given).lower(), known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from {', '.join(known)}."
