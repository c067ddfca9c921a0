"""The settings that sandboxes of every backend have."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from roundpen.core.errors import SetupError
from roundpen.core.validation import Positive, StrPath, WholeNumber, check_fields
from roundpen.sandbox.network.allow_list import AllowList

#: What pip takes for a file, although it may be a valid name too.
FILE = re.compile(r"[/\\]|\.(whl|zip|tar|tgz|tbz|txz|tlz|tar\.\w+)\s*(\[.*\])?\s*(;|$)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SandboxSettings:
    """The fields of `CodeExecToolProvider`, which describes them."""

    network: Literal["none", "open"] | Collection[str] | None = None
    memory_mb: WholeNumber | None = None
    cpus: Positive | None = None
    max_processes: WholeNumber | None = None
    env: Mapping[str, str] | Collection[str] = ()
    mounts: Mapping[StrPath, str] | Collection[StrPath] = ()
    timeout: Positive = 120.0
    preload: Collection[str] = ()
    packages: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("env", "mounts", "preload", "packages"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [value])
        check_fields(self, SandboxSettings, skip=["network"])
        object.__setattr__(self, "packages", _checked_packages(self.packages))
        if isinstance(self.network, Collection) and not isinstance(self.network, str):
            AllowList(self.network)  # which refuses a malformed entry
        elif self.network not in (None, "none", "open"):
            raise SetupError(f"network must be 'none', 'open' or a list of hosts. It is {self.network!r}.")

    def resolved_env(self) -> dict[str, str]:
        """Return `env` as names and values."""
        if isinstance(self.env, Mapping):
            return {name: str(value) for name, value in self.env.items()}
        if unset := [name for name in self.env if name not in os.environ]:
            raise SetupError(f"env names {', '.join(unset)}, which this machine does not set.")
        return {name: os.environ[name] for name in self.env}

    def resolved_mounts(self) -> dict[str, Path]:
        """Return `mounts` as absolute paths: from the one inside the sandbox to the one on the host."""
        resolved: dict[str, Path] = {}
        for given in self.mounts:
            host = Path(os.path.abspath(os.path.expanduser(given)))
            inside = self.mounts[given] if isinstance(self.mounts, Mapping) else f"/mnt/{host.name}"
            inside = str(PurePosixPath("/workspace", inside))
            if not host.exists():
                raise SetupError(
                    f"Cannot mount {host}: it does not exist. mounts is {{host path: sandbox path}}."
                )
            if inside in resolved:
                raise SetupError(f"{host} and {resolved[inside]} would both be mounted at {inside}.")
            resolved[inside] = host
        return resolved


def _checked_packages(packages: Collection[str]) -> tuple[str, ...]:
    """Refuse all but names with versions, since pip would run the code that a URL or a path leads to."""
    if isinstance(packages, Mapping):
        raise SetupError("packages must be a list, such as ['duckdb', 'scikit-learn==1.5'].")
    for text in packages:
        if not _is_a_name(text):
            raise SetupError(
                f"packages takes names such as 'duckdb' or 'scikit-learn==1.5', and no URLs, paths or options. "
                f"It has {text!r}."
            )
    return tuple(packages)


def _is_a_name(text: object) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return (
            isinstance(text, str)
            and text.isprintable()
            and not Requirement(text).url
            and not FILE.search(text)
        )
    except InvalidRequirement:
        return False
