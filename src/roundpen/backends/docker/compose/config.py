"""Has Compose resolve a file into one plain config, and says where the images of its services come from."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from roundpen.backends.docker.compose.consent import Consent
from roundpen.backends.docker.compose.program import ANSWER_WAIT, Config, find_compose, last_lines
from roundpen.backends.docker.context import Build
from roundpen.core.errors import SetupError

#: How Compose says that it wanted a variable.
UNSET = re.compile(r'The \\?"(\w+)\\?" variable is not set|required variable (\w+)|environment lacks (HOME)')
BUILD_KEYS = {"context", "dockerfile", "dockerfile_inline", "args", "target", "network"}
#: These say where an image is stored or how it is described, and change none of its files.
IGNORED_BUILD_KEYS = {"tags", "labels", "cache_from", "cache_to", "no_cache", "pull", "provenance", "sbom"}


def resolve(file: Path, base: Config, variables: Mapping[str, str], consent: Consent) -> Config:
    """Merge `file` over `base`, and refuse whatever the result lacks consent for. It blocks.

    `${NAME}` sees `variables`, the .env beside the file, and only the host variables that have consent.
    """
    consent.check_files(file)
    # Compose's own environment takes nothing from the task, since a name such as LD_PRELOAD would run code.
    passed = {"DOCKER_CONFIG", *consent.variables} - variables.keys()
    env = {name: value for name, value in os.environ.items() if name in passed}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="roundpen-") as own:
        own.writelines(
            f'{name}="{_escaped(value)}"\n' for name, value in variables.items() if name.isidentifier()
        )
        own.flush()
        env_files = [*filter(Path.is_file, [file.with_name(".env")]), own.name]
        command = [
            *(*find_compose(), "--project-name=roundpen", f"--project-directory={file.parent}"),
            *(f"--env-file={each}" for each in env_files),
            *("--file=-", f"--file={file}", "config", "--format=json"),
        ]
        try:
            result = subprocess.run(
                command, input=as_file(base), env=env, capture_output=True, timeout=ANSWER_WAIT, check=False
            )
        except subprocess.TimeoutExpired:
            raise SetupError(f"Compose did not read {file} in {ANSWER_WAIT:g} s.") from None
    said = result.stderr.decode(errors="replace")
    consent.check_variables("".join(groups) for groups in UNSET.findall(said))
    if result.returncode:
        raise SetupError(f"Compose cannot read {file}: {last_lines(said)}")
    config: Config = json.loads(result.stdout.replace(b"$$", b"$"))
    consent.check_config(config)
    return config


def as_file(config: Config) -> bytes:
    """Write a config so that Compose fills in no variable."""
    return json.dumps(config, ensure_ascii=False).replace("$", "$$").encode()


def image_sources(config: Config) -> dict[str, str | Build]:
    """Return the name or the build of each service's image. A service may name one that another builds."""
    services = config["services"]
    builds = {name: _build_of(name, each["build"]) for name, each in services.items() if "build" in each}
    tagged = {services[name].get("image"): build for name, build in builds.items()}
    return {
        name: builds.get(name) or tagged.get(each["image"]) or each["image"]
        for name, each in services.items()
    }


def _build_of(service: str, build: Config) -> Build:
    if unknown := sorted(build.keys() - BUILD_KEYS - IGNORED_BUILD_KEYS):
        raise SetupError(f"Roundpen does not support build.{unknown[0]}, which the service {service} has.")
    if not os.path.isdir(build["context"]):
        raise SetupError(f"The build context of the service {service}, {build['context']}, is no folder.")
    return Build(
        Path(build["context"]),
        build.get("dockerfile") or "Dockerfile",
        tuple((name, value) for name, value in build.get("args", {}).items() if value is not None),
        build.get("target"),
        build.get("network"),
        build.get("dockerfile_inline"),
    )


def _escaped(value: str) -> str:
    return re.sub(r'[\\"$]', r"\\\g<0>", value)
