"""A Roundpen sandbox behind Inspect's `SandboxEnvironment`."""

import errno
import shlex
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from roundpen.backends.profiles import load_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.concurrency import in_own_task
from roundpen.core.errors import SandboxLostError, SetupError
from roundpen.sandbox.sandbox import Sandbox

#: For Inspect, a command without a timeout may run for as long as its sample does.
NO_TIMEOUT = 7 * 24 * 3600.0
COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]


class RoundpenEnvironment(SandboxEnvironment):  # type: ignore[misc]
    """The config is a backend's name, a profile's name or file, or a Dockerfile."""

    def __init__(self, sandbox: Sandbox, stack: AsyncExitStack) -> None:
        super().__init__()
        self._sandbox, self._stack = sandbox, stack

    @classmethod
    def config_files(cls) -> list[str]:
        """A task's compose file is listed so that it is refused. The task would otherwise run without its services."""
        return ["roundpen.toml", *COMPOSE_FILES, "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        await (await _provider(config)).prepare()

    @classmethod
    async def sample_init(cls, task_name: str, config: object, metadata: object) -> dict[str, Self]:
        stack, provider = AsyncExitStack(), await _provider(config)
        return {"default": cls(await stack.enter_async_context(in_own_task(provider.open())), stack)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: object, environments: dict[str, Any], interrupted: bool
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls)._stack.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _as_inspect_errors(user):
            result = await self._sandbox.run_command(
                f"exec {shlex.join(cmd)}",
                timeout=timeout or NO_TIMEOUT,
                cwd=cwd or ".",
                env=env,
                input=input,
                user=user,
            )
        if result.timed_out:
            raise SandboxTimeoutError(
                f"The command timed out after {timeout} s.", result.stdout, reason="command"
            )
        if result.truncated:
            raise OutputLimitExceededError("10 MiB", result.stdout)
        if result.exit_code == 126 and f"{cmd[0]}: Permission denied" in result.stderr:
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_errors(user):
            data = contents.encode() if isinstance(contents, str) else contents
            await self._sandbox.write_file_bytes(file, data, user=user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with _as_inspect_errors(user):
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
            data = await self._sandbox.read_file_bytes(file, max_bytes=limit, user=user)
        return data.decode() if text else data


async def _provider(config: object) -> CodeExecToolProvider:
    if not isinstance(config, str | None) or Path(config or "").suffix in (".yaml", ".yml"):
        raise SetupError(
            "Roundpen's sandbox does not read a compose file. Name a backend, a profile or a Dockerfile, as in "
            'sandbox=("roundpen", "docker"), or put a roundpen.toml beside the task.'
        )
    is_dockerfile = config and "dockerfile" in Path(config).name.lower()
    return await anyio.to_thread.run_sync(
        load_sandbox, {"dockerfile": config} if is_dockerfile else config or {}
    )


@contextmanager
def _as_inspect_errors(user: str | None) -> Iterator[None]:
    try:
        yield
    except SandboxLostError as error:
        raise SandboxUnavailableError(str(error)) from error
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
        if user and error.errno in (errno.EINVAL, errno.EPERM) and " user " in str(error):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise
