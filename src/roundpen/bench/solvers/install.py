"""Installing an outside agent in the sandboxes that it will run in."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import anyio

from roundpen.backends.description import backend_of
from roundpen.backends.docker.engine import open_engine
from roundpen.backends.docker.images import Images
from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.digests import digest_of
from roundpen.core.errors import SetupError

#: Runs its argument as a command is run, with bash if there is one. The first step that fails ends it, even in a pipe.
RUN_SCRIPT = [
    "/bin/sh",
    "-c",
    'command -v bash >/dev/null && exec bash -o pipefail -ec "$0"; exec sh -ec "$0"',
]


async def with_agent(
    provider: CodeExecToolProvider, packages: Collection[str], setup: str | None
) -> CodeExecToolProvider:
    """Return a provider whose sandboxes have `packages`, and whatever the script `setup` installs after them.

    The script is a step of an image's build. So it runs once for each image, and has a network that the
    sandboxes do not get.
    """
    if packages:
        provider = replace(provider, packages=(*provider.packages, *packages))
    if setup is None:
        return provider
    if not isinstance(provider, DockerCodeExecToolProvider):
        raise SetupError(
            f"An agent's set-up step makes a Docker image, and this sandbox is {backend_of(provider)}. "
            "Use Docker, or install the agent as Python packages."
        )
    base_id = await provider.prepare()
    async with open_engine() as api:
        images = Images(api, provider.build_timeout)
        base = await images.named(base_id)

        async def write_context(folder: Path) -> dict[str, str]:
            run = json.dumps([*RUN_SCRIPT, setup], ensure_ascii=False)
            steps = [f"FROM {base.id}", "USER 0", f"RUN {run}", f"USER {base.user or 0}"]
            await anyio.Path(folder, "Dockerfile").write_text("\n".join(steps), encoding="utf-8")
            return {}

        tag = f"roundpen-agent:{digest_of([base.id, setup])}"
        await images.generated(tag, "run the agent's set-up step", write_context)
    return replace(provider, image=tag, dockerfile=None, build_args={}, packages=())
