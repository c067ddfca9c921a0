"""What an engine is, and what a sandbox on it finds, for `roundpen doctor`."""

from dataclasses import replace

from roundpen.backends.docker.engine import is_rootless, open_engine, starting
from roundpen.backends.docker.images import SHIPPED_IMAGES
from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SetupError

#: Less than any machine has, so that only a cgroup can hold it.
TRIAL_CPUS = 0.9


async def describe_engine() -> str:
    """Name the engine, and try the limits in a sandbox if that takes no pull or build."""
    async with open_engine() as api:
        with starting("describe itself"):
            info = await in_own_thread(api.info)
            tags = [tag for each in await in_own_thread(api.images) for tag in each.get("RepoTags") or ()]
    name = "Podman" if "BuildahVersion" in info else "Docker"
    engine = (
        f"{name} {info['ServerVersion']}, {'rootless' if is_rootless(info) else 'as root'}, "
        f"with the runtime {info['DefaultRuntime']}."
    )
    ours = [tag for name in SHIPPED_IMAGES for tag in tags if tag.rpartition("/")[2].startswith(f"{name}:")]
    if not ours:
        return f"{engine} Limits: not tried, as it has no image of Roundpen's until the first Docker sandbox."
    return f"{engine} Limits: {await _try_limits(DockerCodeExecToolProvider(ours[0]))}."


async def _try_limits(provider: DockerCodeExecToolProvider) -> str:
    try:
        async with replace(provider, cpus=TRIAL_CPUS).open() as sandbox:
            return sandbox.details["limits"]
    except SetupError:  # if `cpus` was not the cause, this fails too
        async with provider.open() as sandbox:
            return f"{sandbox.details['limits']}, cpus: not available"
