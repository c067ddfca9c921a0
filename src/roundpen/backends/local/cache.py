"""The cache of installed `packages`. It has a folder for each request and Python environment."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import anyio

from roundpen.backends.local.interpreter import Interpreter
from roundpen.backends.locks import one_at_a_time
from roundpen.backends.packages.host_pip import PYTHON
from roundpen.backends.packages.wheels import PROBE, Environment, Installation, download, run_pip, wheels_in
from roundpen.core.errors import SetupError

SITE = "site-packages"
RECORD = "installation.json"


async def install(packages: Collection[str], python: Interpreter) -> tuple[Path, Installation]:
    """Install `packages` for `python` unless they are in the cache. Return their folder, and what it holds."""
    probe = [python.executable, "-I", *PROBE, *filter(None, [python.user_site])]
    environment = Environment.read((await anyio.run_process(probe, check=False)).stdout, python.prefixes[0])
    entry = _entry_for(packages, environment)
    try:
        async with one_at_a_time(str(entry)):
            if not entry.exists():
                await _fill(entry, packages, environment)
        installation = Installation.model_validate_json((entry / RECORD).read_bytes())
    except OSError as error:
        raise SetupError(
            f"Cannot use {entry} for packages: {error.strerror}. Remove it, or set XDG_CACHE_HOME."
        ) from error
    installation.warn()
    return entry / SITE, installation


def _entry_for(packages: Collection[str], environment: Environment) -> Path:
    contents = {key: each.version for key, each in environment.installed.items()}
    request = [sorted(packages), contents, environment.markers, environment.platforms, environment.abi]
    key = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return cache / "roundpen" / "packages" / key


async def _fill(entry: Path, packages: Collection[str], environment: Environment) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=entry.parent) as scratch:
        wheels, draft = Path(scratch, "wheels"), Path(scratch, "entry")
        (draft / SITE).mkdir(parents=True)
        installation = await download(packages, environment, wheels)
        if installation.pins:
            is_our_python = environment.markers["python_version"] == "{}.{}".format(*sys.version_info)
            await run_pip(
                environment,
                *("install", "--no-user", "--no-index", "--no-deps", "--target", str(draft / SITE)),
                "--compile" if is_our_python else "--no-compile",
                *map(str, wheels_in(wheels)),
            )
        _publish(draft, entry, installation)


def _publish(draft: Path, entry: Path, installation: Installation) -> None:
    """Complete a draft and rename it, so that the entry appears whole or not at all."""
    for script in (draft / SITE).glob("bin/*"):
        if script.is_file():
            script.write_bytes(
                script.read_bytes().replace(f"#!{PYTHON}".encode(), b"#!/usr/bin/env python", 1)
            )
    (draft / RECORD).write_text(installation.model_dump_json(), encoding="utf-8")
    try:
        draft.rename(entry)
    except OSError:
        if not entry.exists():  # or else another machine that shares the cache came first
            raise
