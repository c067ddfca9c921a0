"""Settings for sandboxes in E2B's cloud. The SDK is imported when the first one opens."""

import importlib
import importlib.util
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

import anyio
from pydantic import Field, StrictBool

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SetupError, missing_extra
from roundpen.core.validation import check_fields
from roundpen.sandbox.connection import Connection

LEASE_MARGIN = 60.0
# As PID 1 of a namespace, the guest cannot be killed from inside, and the relay is not even seen there.
AS_PID_1 = 'own="unshare --pid --fork --mount-proc"; $own true 2>/dev/null && exec $own "$@"; exec "$@"'


@dataclass(frozen=True, kw_only=True)
class E2BCodeExecToolProvider(CodeExecToolProvider):
    """Runs the agent's code in a virtual machine at E2B, one for each session.

    It needs the `e2b` extra, and also takes the settings of `CodeExecToolProvider`.

    Args:
        template: The name or id of an E2B template that has Python 3.8 or later as `python3`.
        api_key: The key, by default from `E2B_API_KEY`. It stays on the host.
        user: The template's account that the code runs as.
        allow_new_privileges: Let setuid programs such as sudo work. `max_processes` is then refused.
        lifetime: Seconds that a sandbox lives on after your program is killed or loses its connection. It is
            renewed all through the session, so it does not limit a run.
        queue_timeout: Seconds to wait while your plan's limits refuse a new sandbox.
        sdk_options: Connection options of the `e2b` package, such as `domain` and `proxy`.

    Raises:
        SetupError: A setting is wrong.
    """

    template: str = "base"
    api_key: str | None = field(default=None, repr=False)
    user: str | int = "user"
    allow_new_privileges: StrictBool = False
    lifetime: int = 120
    queue_timeout: Annotated[float, Field(ge=0)] = 600.0
    sdk_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, E2BCodeExecToolProvider, skip=["lifetime"])
        for name in ("lifetime", "cpus", "memory_mb", "max_processes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= 1 and value % 1 == 0):
                raise SetupError(f"On E2B, {name} must be a whole number above 0. It is {value!r}.")

    def enforces(self) -> set[str]:
        # The limit on processes exempts root.
        can_be_root = self.allow_new_privileges or str(self.user).partition(":")[0] in ("root", "0")
        return {"network", "allow_list", "memory_mb", "cpus", *(() if can_be_root else ["max_processes"])}

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        if problem := e2b_problem(self.api_key):
            raise problem
        await anyio.to_thread.run_sync(importlib.import_module, "e2b")  # most of a second
        from roundpen.backends.e2b.machine import rent
        from roundpen.backends.e2b.stream import connect_relay

        async with (
            rent(self._request(), queue_timeout=self.queue_timeout) as machine,
            connect_relay(machine, self._command()) as stream,
        ):
            yield Connection(
                stream,
                workspace="/workspace",
                user=str(self.user),
                lease=self.lifetime + LEASE_MARGIN,
                proxy=True,
                explain_loss=stream.explain_loss,
                details={"backend": "e2b", "template": self.template, "sandbox_id": machine.sandbox_id},
            )

    def _command(self) -> list[str]:
        limit = ["prlimit", f"--nproc={int(self.max_processes)}"] if self.max_processes else []
        privileges = [] if self.allow_new_privileges else ["setpriv", "--no-new-privs"]
        return ["/bin/sh", "-c", AS_PID_1, "sh", *limit, *privileges, *self.guest_command()]

    def _request(self) -> dict[str, Any]:
        """The arguments of the SDK's `create`."""
        return {
            **self.sdk_options,
            "api_key": _key(self.api_key),
            "template": self.template,
            "timeout": int(self.lifetime),
            "metadata": {"started_by": "roundpen"},
            # Left alone, E2B lets the sandbox reach the internet and the internet reach the sandbox's ports.
            # Its own allow-list is not used, since any name in it also opens a public DNS resolver.
            "allow_internet_access": self.network == "open",
            "network": {"allow_public_traffic": False},
            "cpu_count": self.cpus and int(self.cpus),
            "memory_mb": self.memory_mb and int(self.memory_mb),
        }


def e2b_problem(api_key: str | None = None) -> SetupError | None:
    """What keeps E2B from being used, as far as can be told without asking E2B."""
    if importlib.util.find_spec("e2b") is None:
        return missing_extra("The E2B sandbox", "e2b")
    if not _key(api_key):
        return SetupError("The E2B sandbox needs an API key. Set E2B_API_KEY, or pass api_key=.")
    return None


def _key(given: str | None) -> str:
    return (given or os.environ.get("E2B_API_KEY", "")).strip()
