"""Adding `packages` to an image, as another image on top of it. The build uses no network."""

import hashlib
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from roundpen.backends.docker.container import run_container
from roundpen.backends.docker.images import ContainerImage, Images
from roundpen.backends.packages.sandbox_pip import RUN_PIP
from roundpen.backends.packages.wheels import PROBE, Environment, Installation, download

LABEL = "roundpen.packages"
WHEELS = "/tmp/roundpen-wheels"
# A copy that comes earlier on the user's sys.path would hide the new one.
CHECK = """\
import sys; from importlib.metadata import version
for name, wanted in (pin.split("==") for pin in sys.argv[1:]):
    if version(name) != wanted:
        sys.exit(f"The image has {name} {version(name)} in a folder that hides {name} {wanted}.")
"""


async def with_packages(
    images: Images, base: ContainerImage, packages: Collection[str], entrypoint: Sequence[str]
) -> tuple[ContainerImage, Installation]:
    """Return `base` with `packages` installed, for the Python that is found after `entrypoint` has run."""
    request = json.dumps([base.id, sorted(packages), list(entrypoint)])
    tag = f"roundpen-packages:{hashlib.sha256(request.encode()).hexdigest()[:16]}"

    async def write_context(folder: Path) -> dict[str, str]:
        environment = await _probe(images, base, entrypoint)
        installation = await download(packages, environment, folder / "wheels")
        steps = _steps(base, environment, installation.pins) if installation.pins else []
        (folder / "Dockerfile").write_text("\n".join([f"FROM {base.id}", *steps]), encoding="utf-8")
        return {LABEL: installation.model_dump_json()}

    image = await images.generated(tag, f"add packages to {base.name}", write_context)
    installation = Installation.model_validate_json(image.labels[LABEL])
    installation.warn()
    return replace(image, name=base.name, user=base.user), installation


async def _probe(images: Images, image: ContainerImage, entrypoint: Sequence[str]) -> Environment:
    config = {
        "Image": image.id,
        "Entrypoint": [*entrypoint, "/bin/sh", "-c", 'cd / && exec python3 "$@"', "sh", *PROBE],
        "HostConfig": {"NetworkMode": "none", "Mounts": [], "SecurityOpt": ["no-new-privileges"]},
    }
    async with run_container(images.api, config) as container:
        return Environment.read(b"".join([chunk async for chunk in container.stream]), image.name)


def _steps(base: ContainerImage, environment: Environment, pins: list[str]) -> list[str]:
    """The owner of site-packages installs, so that whoever could upgrade a package there still can."""
    script = f'PIP_BREAK_SYSTEM_PACKAGES=1 "$@" {WHEELS}/*.whl && rm -r {WHEELS}'
    pip = [environment.executable, "-c", RUN_PIP]
    install = [*pip, "install", "--no-index", "--no-deps", "--no-cache-dir", "--no-user"]
    return [
        f"COPY --chown={environment.owner} wheels {WHEELS}",
        f"USER {environment.owner}",
        f"RUN {json.dumps(['/bin/sh', '-c', script, 'sh', *install])}",
        f"USER {base.user or 0}",
        f"RUN {json.dumps([environment.executable, '-c', CHECK, *pins])}",
    ]
