"""Choosing and downloading the wheels that add some packages to a sandbox's Python environment."""

import json
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, STDOUT

import anyio
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from roundpen.backends.packages import host_pip, probe
from roundpen.core.errors import RoundpenWarning, SetupError
from roundpen.core.record import Record
from roundpen.core.text import printable

#: The command that prints an `Environment`, after the name of a Python.
PROBE = ("-c", Path(probe.__file__).read_text())
NEEDS_A_URL = "One of the packages depends on a URL, and packages installs only wheels from pip's index."

log = logging.getLogger("roundpen")


class Distribution(Record):
    """A package, as pip installs it."""

    name: str
    version: str
    requires: list[str]
    extras: list[str]
    modules: list[str]

    @property
    def key(self) -> str:
        return canonicalize_name(self.name)

    def requirements(self) -> Iterator[Requirement]:
        for line in self.requires:
            with suppress(InvalidRequirement):
                yield Requirement(line)


class Environment(Record):
    """A sandbox's Python, as the probe describes it."""

    executable: str
    #: The "uid:gid" that owns its site-packages.
    owner: str
    markers: dict[str, str]
    platforms: list[str]
    abi: str
    distributions: list[Distribution]

    @classmethod
    def read(cls, output: bytes, where: str) -> "Environment":
        try:
            return cls.model_validate_json(output.rstrip().rpartition(b"\n")[2])
        except ValueError:
            raise SetupError(f"packages needs a working python3, 3.8 or later, in {where}.") from None

    @cached_property
    def installed(self) -> dict[str, Distribution]:
        """The packages by their normalized names. Of two with one name, Python finds the first."""
        found: dict[str, Distribution] = {}
        for each in self.distributions:
            with suppress(InvalidVersion):  # which pip ignores too
                Version(each.version)
                found.setdefault(each.key, each)
        return found


class Installation(Record):
    """What was added to an environment. It is stored with the packages."""

    #: Each wheel that was installed, as "name==version".
    pins: list[str]
    #: The names to import the requested packages by.
    modules: list[str]
    #: A phrase on each of the environment's own packages that the sandbox no longer sees.
    replaced: list[str]

    def warn(self) -> None:
        if self.replaced:
            text = f"In the sandbox, packages replaces {', and '.join(self.replaced)}."
            warnings.warn(text, RoundpenWarning, stacklevel=2)

    def details(self) -> dict[str, str]:
        """Facts for `Connection.details`."""
        return {"packages": " ".join(self.pins), "modules": " ".join(self.modules)}


async def download(packages: Collection[str], environment: Environment, folder: Path) -> Installation:
    """Put in `folder` the wheels that `environment` lacks in order to have `packages`."""
    log.info("Installing %s. Later runs reuse that.", ", ".join(packages))
    versions = await _resolve(packages, environment)
    if pins := [f"{name}=={version}" for name, version in versions.items()]:
        await run_pip(environment, "download", "--no-deps", "--dest", str(folder), *pins)
    added = [Distribution(**each) for each in probe.distributions([str(path) for path in wheels_in(folder)])]
    present = environment.installed | {each.key: each for each in added}
    asked = [
        present[key] for each in packages if (key := canonicalize_name(Requirement(each).name)) in present
    ]
    return Installation(
        pins=[f"{each.key}=={each.version}" for each in added],
        modules=[name for each in asked for name in each.modules if not name.startswith("_")],
        replaced=[
            f"{old.name} {old.version} with {new.name} {new.version}"
            for new in added
            for old in environment.installed.values()
            if old.key == new.key or (old.key not in versions and {*old.modules} & {*new.modules} - {"tests"})
        ],
    )


def wheels_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.whl"))


async def run_pip(environment: Environment, command: str, *arguments: str) -> None:
    """Run a command of the host's pip for the sandbox's Python, with wheels only."""
    markers = environment.markers
    options = [
        *(
            "--only-binary=:all:",
            "--no-input",
            "--disable-pip-version-check",
            "--no-color",
            "--progress-bar=off",
        ),
        f"--python-version={re.split('[a-z]', markers['python_full_version'])[0]}",
        f"--implementation={'pp' if markers['implementation_name'] == 'pypy' else 'cp'}",
        f"--abi={environment.abi}",
        *(f"--platform={name}" for name in environment.platforms),
    ]
    with tempfile.TemporaryDirectory(prefix="roundpen-") as scratch:
        installed = Path(scratch, "installed")
        await anyio.to_thread.run_sync(_write_metadata, environment, installed)
        pip = [sys.executable, "-E", "-P", host_pip.__file__, json.dumps(markers), str(installed)]
        result = await anyio.run_process(
            [*pip, command, *options, *arguments],
            stdin=DEVNULL,
            stderr=STDOUT,
            check=False,
            env={**os.environ, "TMPDIR": scratch},  # so that a cancelled pip leaves nothing behind
        )
    if result.returncode:
        raise _failure(printable(result.stdout.decode(errors="replace")), environment)


async def _resolve(packages: Collection[str], environment: Environment) -> dict[str, str]:
    """The versions to install, by name. No package of the environment loses a version that it needs."""
    kept: dict[str, str] = {}
    while True:
        try:
            versions = await _ask_pip([*packages, *kept], environment)
        except _ConflictError as error:
            if not kept:
                raise
            raise SetupError(
                f"Installing {', '.join(packages)} would break the sandbox's Python, where "
                f"{' and '.join(kept.values())}. Ask for other versions, or add a version of that package that fits."
            ) from error
        if not (broken := dict(_broken_by(versions, environment))).keys() - kept.keys():
            return versions
        kept |= broken


async def _ask_pip(requirements: Collection[str], environment: Environment) -> dict[str, str]:
    with tempfile.NamedTemporaryFile(prefix="roundpen-") as report:
        await run_pip(
            environment, "install", "--no-user", "--dry-run", "--report", report.name, *requirements
        )
        chosen = json.load(report)["install"]
    if any(each["is_direct"] for each in chosen):
        raise SetupError(NEEDS_A_URL)
    return {canonicalize_name(each["metadata"]["name"]): each["metadata"]["version"] for each in chosen}


def _broken_by(versions: Mapping[str, str], environment: Environment) -> Iterator[tuple[str, str]]:
    """Each requirement that holds in the environment but not with `versions`, and a phrase on whose it is."""
    for owner in environment.installed.values():
        for need in owner.requirements() if owner.key not in versions else ():
            key = canonicalize_name(need.name)
            if (
                key in versions
                and key in environment.installed
                and (not need.marker or need.marker.evaluate({**environment.markers, "extra": ""}))
                and need.specifier.contains(environment.installed[key].version, prereleases=True)
                and not need.specifier.contains(versions[key], prereleases=True)
            ):
                yield f"{key}{need.specifier}", f"{owner.name} {owner.version} needs {key}{need.specifier}"


def _write_metadata(environment: Environment, folder: Path) -> None:
    """Write as much of the installed packages as pip needs in order to count them as installed."""
    for key, each in environment.installed.items():
        lines = [
            *("Metadata-Version: 2.1", f"Name: {each.name}", f"Version: {each.version}"),
            *(f"Provides-Extra: {extra}" for extra in each.extras),
            *(f"Requires-Dist: {need}" for need in each.requirements() if not need.url),
        ]
        # An image chooses these names, so none of them may be taken for a path.
        info = folder / f"{re.sub(r'[^a-z0-9]', '_', key)}-{Version(each.version)}.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("\n".join(lines), encoding="utf-8")


class _ConflictError(SetupError):
    """No set of versions meets all the requirements."""


def _failure(output: str, environment: Environment) -> SetupError:
    """Say in one sentence why pip failed."""
    markers = environment.markers
    python = (
        f"Python {markers['python_version']} on {markers['platform_system']} {markers['platform_machine']}"
    )
    if host_pip.REFUSAL in output:
        return SetupError(NEEDS_A_URL)
    if causes := re.search(r"The conflict is caused by:\n((?: +.*\n)+)", output):
        reasons = "; ".join(line.strip() for line in causes[1].splitlines()[:6])
        return _ConflictError(f"These packages cannot be installed together for {python}: {reasons}.")
    if missing := re.search(r"No matching distribution found for (.+)", output):
        if "Retrying (" in output or "Could not fetch URL" in output:
            return SetupError(f"Cannot install {missing[1]}, because pip cannot reach its package index.")
        return SetupError(
            f"pip found no wheel of {missing[1]} for {python}, so check the name and the version."
        )
    reason = re.findall(r"(?im)^error: (.+)", output) or output.strip().splitlines()[-1:]
    return SetupError(f"pip could not install the sandbox's packages: {' '.join(reason)[:500]}")
