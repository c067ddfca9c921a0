"""The limits that a Compose file sets, which hold or are refused as those of any sandbox."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

from roundpen.backends.docker.compose.confine import limits_of
from roundpen.backends.docker.compose.program import Config
from roundpen.backends.docker.engine import is_rootless, starting
from roundpen.backends.docker.provider import CPU_PERIOD, DockerCodeExecToolProvider
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SandboxStartError

if TYPE_CHECKING:
    from docker import APIClient

TRIAL_MEMORY_MB = 256


def with_limits_of(service: Config, provider: DockerCodeExecToolProvider) -> DockerCodeExecToolProvider:
    """The provider with a service's limits in place of its own."""
    from docker.utils import parse_bytes

    limits = limits_of(deepcopy(service))
    quota = int(service.get("cpu_quota", 0)) / int(service.get("cpu_period") or CPU_PERIOD)
    return replace(
        provider,
        memory_mb=-(-max(parse_bytes(limits.get("memory", 0)), 0) // 2**20) or None,
        cpus=max(float(limits.get("cpus", 0)), quota) or None,
        max_processes=max(int(limits.get("pids", 0)), 0) or None,
    )


async def check_other_services(
    api: "APIClient", config: Config, main: str, provider: DockerCodeExecToolProvider
) -> None:
    """No guest runs in them. So on a rootless engine, their limits are tried in a sandbox."""
    others = {name: with_limits_of(each, provider) for name, each in config["services"].items()}
    if not (
        limited := [name for name, each in others.items() if name != main and (each.memory_mb or each.cpus)]
    ):
        return
    with starting("describe itself"):
        if not is_rootless(await in_own_thread(api.info)):
            return
    for name in limited:
        memory_mb = TRIAL_MEMORY_MB if others[name].memory_mb else None
        async with replace(others[name], network="none", memory_mb=memory_mb).open() as sandbox:
            if "memory_mb: watchdog" in sandbox.details.get("limits", ""):
                raise SandboxStartError(
                    f"This engine cannot enforce the memory limit of the service {name}. Take it out of the "
                    "Compose file, or use an engine that has cgroups."
                )
