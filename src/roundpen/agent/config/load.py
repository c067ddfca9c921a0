"""From a file or a mapping, and the files that it names, to one `AgentConfig`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from roundpen.agent.config.layers import Table, overlay, unpair_keys
from roundpen.agent.config.schema import FORMAT_VERSION, AgentConfig, Defaults, Section
from roundpen.core.documents import parse_table, read_text
from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.tools.base import NAME, ToolProvider

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | AgentConfig

MAX_CONFIG_BYTES = 2**18
MAX_AGENTS = 100
LANGUAGES = {".yaml": "YAML", ".yml": "YAML", ".json": "JSON", ".toml": "TOML"}


class ConfigError(SetupError):
    """A `SetupError` that already says where the fault is."""


@dataclass(frozen=True)
class Place:
    """A key in a config. `files` are the one that holds it and those that led there, outermost first."""

    files: tuple[Path, ...] = ()
    keys: tuple[str | int, ...] = ()
    agents: Iterator[int] = field(default_factory=lambda: count(1))

    def __truediv__(self, key: str | int) -> "Place":
        return replace(self, keys=(*self.keys, key))

    @property
    def folder(self) -> Path:
        return self.files[-1].absolute().parent if self.files else Path()

    def error(self, problem: object) -> ConfigError:
        key = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).lstrip(".")
        return ConfigError(
            printable(": ".join(str(part) for part in (*self.files[-1:], key, problem) if part))
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            if isinstance(error, ConfigError) or not self.files:
                raise
            raise self.error(error) from error


def load_config(source: ConfigSource, /, **overrides: Any) -> AgentConfig:
    """Read and check a config. Nothing is imported, started or connected to.

    Args:
        source: A YAML, JSON or TOML file, a mapping or an `AgentConfig`.
        **overrides: Keys of a config, which win over those of `source`. One that is None counts as not given.

    Returns:
        The config, with the files that it names read and its paths made absolute.

    Raises:
        SetupError: The config cannot be read, or is wrong. The message names the file and the key.
    """
    if isinstance(source, str | os.PathLike):
        settings = _load_file(Path(source).expanduser(), Place(), {})
    else:
        settings = _load(_plain(source), Place(), {})
    merged = overlay(settings, _load(_plain(overrides), Place(), {}))
    unpair_keys(settings, settings.get("model", {}), merged.get("model", {}))
    return AgentConfig.model_validate(merged)


def _plain(source: Mapping[str, Any] | AgentConfig) -> Table:
    def convert(value: Any) -> Any:
        raise SetupError(f"A config holds plain data, and a {type(value).__name__} is not.")

    given = source.given() if isinstance(source, AgentConfig) else dict(source)
    if isinstance(given.get("sandbox"), ToolProvider):  # a dataclass, which would pass for its fields
        convert(given["sandbox"])
    table: Table = to_jsonable_python(given, fallback=convert)
    return table


def _load_file(path: Path, origin: Place, defaults: Table) -> Table:
    if os.path.realpath(path) in map(os.path.realpath, origin.files):
        circle = " > ".join(file.name for file in (*origin.files, path))
        raise origin.error(f"These files name each other in a circle: {circle}. Remove one of the links.")
    place = Place((*origin.files, path), agents=origin.agents)
    with place.blamed():
        if (language := LANGUAGES.get(path.suffix.lower())) is None:
            raise SetupError(f"A config's name ends in one of {', '.join(LANGUAGES)}.")
        table = parse_table(read_text(path, "config", MAX_CONFIG_BYTES), language, "config")
    if origin.files or origin.keys:
        table = {"name": path.stem} | table if NAME.fullmatch(path.stem) else table
    return _load(table, place, defaults) | {"source": str(path.absolute())}


def _load(table: Table, place: Place, defaults: Table) -> Table:
    """One agent's settings, over the defaults that reach it, with its sub-agents'."""
    table = {key: value for key, value in table.items() if value is not None and key != "$schema"}
    if (version := table.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise place.error(
            f"format_version is {version!r}, and this Roundpen reads only the number {FORMAT_VERSION}."
        )
    defaults = overlay(defaults, _checked(Defaults, table.pop("defaults", {}), place / "defaults"))
    entries = table.pop("sub_agents", None)
    settings = overlay(defaults, _checked(AgentConfig, table, place))
    if entries is not None:
        if not isinstance(entries, list):
            raise (place / "sub_agents").error("It should be a list, of tables or of config files.")
        settings["sub_agents"] = [
            _load_child(entry, place / "sub_agents" / index, defaults) for index, entry in enumerate(entries)
        ]
    return settings


def _load_child(entry: Any, place: Place, defaults: Table) -> Table:
    if next(place.agents) > MAX_AGENTS:
        raise place.error(f"A config can have {MAX_AGENTS} sub-agents at most.")
    entry = {"file": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or not isinstance(entry.get("file", ""), str):
        raise place.error("It should be a table of settings, or the path of a config file.")
    own = {key: value for key, value in entry.items() if key != "file"}
    if "file" in entry:
        base = _load_file(place.folder / Path(entry["file"]).expanduser(), place, defaults)
        child = overlay(base, _load(own, place, {}))
    else:
        child = _load(own, place, defaults)
    if "name" not in child:
        raise place.error("A sub-agent needs a name, by which its parent calls it.")
    return child


def _checked(section: type[Section], table: Any, place: Place) -> Table:
    if isinstance(table, dict) and "system_prompt_file" in table:
        table = _with_prompt(table, place)
    try:
        return section.model_validate(table, context={"folder": place.folder}).given()
    except ValidationError as error:
        raise _explain(error.errors()[0], place) from None


def _with_prompt(table: Table, place: Place) -> Table:
    table, place = dict(table), place / "system_prompt_file"
    if not isinstance(name := table.pop("system_prompt_file"), str) or table.get("system_prompt"):
        raise place.error("Give the path of one file, and no system_prompt beside it.")
    try:
        prompt = read_text(place.folder / Path(name).expanduser(), "prompt", MAX_CONFIG_BYTES)
    except SetupError as error:
        raise place.error(f"{name}: {error}") from error
    return table | {"system_prompt": prompt.strip()}


def _explain(fault: ErrorDetails, place: Place) -> ConfigError:
    # A key such as "list[str]" is pydantic's name for a member of a union.
    keys = [key for key in fault["loc"] if not str(key).endswith("]")]
    place = replace(place, keys=(*place.keys, *keys))
    if fault["type"] == "value_error":
        return place.error(fault["ctx"]["error"])
    if fault["type"] in ("model_type", "dict_type"):
        return place.error("It should be a table of keys and values.")
    value = fault["input"]
    may_be_secret = bool({"headers", "database"} & {*keys}) or ("mcpServers" in keys and keys[-1] != "type")
    shown = "" if may_be_secret or isinstance(value, dict | list) else f" It is {repr(value)[:60]}."
    return place.error(f"{fault['msg'].replace('Input', 'It', 1)}.{shown}")
