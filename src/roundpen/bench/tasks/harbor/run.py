"""One attempt at a Harbor task: its container, the agent, and then its tests."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.bench.base import Grade, TaskEnvironment, TrialError
from roundpen.bench.run.attempt import Attempt
from roundpen.bench.solvers.script import SolverResult, run_script
from roundpen.bench.tasks.harbor.config import Artifact, Environment, Healthcheck, Network, TaskConfig
from roundpen.bench.tasks.harbor.files import ROOT, as_root, carry_artifacts, save_artifacts, upload_folder
from roundpen.bench.tasks.harbor.hooks import Hooks
from roundpen.bench.tasks.harbor.leaks import leaked_history
from roundpen.bench.tasks.harbor.variables import resolve
from roundpen.bench.tasks.harbor.verifier import clear_the_way, run_tests
from roundpen.sandbox.sandbox import Sandbox

MAX_PROCESSES = 8192
CALL_TIMEOUT = 600.0
SET_UP = (
    "mkdir -pm 777 /logs/agent /logs/verifier /logs/artifacts"
    ' && for path in /tests .git; do [ ! -e "$path" ] || echo "$path"; done'
)


@dataclass(frozen=True)
class Container:
    """`had` tells which of /tests and .git came with the image."""

    sandbox: Sandbox
    image: ContainerImage
    had: list[str]


@dataclass(frozen=True)
class TaskRun:
    folder: Path
    config: TaskConfig
    attempt: Attempt

    async def run(self, prompt: str) -> Grade:
        config, attempt = self.config, self.attempt
        image = await self._image(config.environment, "environment")
        own_image = await self._verifier_image()
        async with self._start(
            config.environment, image, config.environment.network(), config.agent.user
        ) as main:
            sandbox = main.sandbox
            await self._furnish(sandbox, config.environment)
            if ".git" in main.had and (leak := await leaked_history(sandbox)):
                attempt.warnings.append(leak)
            hooks = None if config.verifier.is_separate else await self._note_hooks(sandbox)
            solve = partial(self._solve, sandbox)
            await attempt.play(
                TaskEnvironment(prompt=prompt, sandbox=sandbox, solve=solve, timeout=config.agent.timeout_sec)
            )
            await self._collect(main)
            if config.verifier.is_separate:
                return await self._verify_apart(sandbox, own_image or image, has_tests=own_image is not None)
            return await self._verify(main, hooks, "strict" if self._is_strict else "shared")

    @property
    def _is_strict(self) -> bool:
        return self.attempt.conditions.strict or self.config.metadata.get("grading") == "strict"

    @property
    def _artifacts(self) -> list[Artifact]:
        return [Artifact(source="/logs/artifacts"), *self.config.artifacts]

    def _resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        return resolve(env, self.attempt.conditions.allow_env)

    async def _image(self, environment: Environment, context: str) -> ContainerImage:
        return await self.attempt.image(
            environment.docker_image or self.folder / context, environment.build_timeout_sec
        )

    async def _verifier_image(self) -> ContainerImage | None:
        """That of a separate verifier, if it has one of its own. It is built before the agent is paid for."""
        verifier = self.config.verifier
        if verifier.environment and verifier.environment.docker_image:
            return await self._image(verifier.environment, "tests")
        if verifier.is_separate and await anyio.Path(self.folder / "tests/Dockerfile").is_file():
            return await self._image(verifier.environment or Environment(), "tests")
        return None

    @asynccontextmanager
    async def _start(
        self, environment: Environment, image: ContainerImage, network: Network, user: str | None
    ) -> AsyncIterator[Container]:
        provider = DockerCodeExecToolProvider(
            image.name,
            network=network,
            user=user,
            workdir=environment.workdir,
            env=self._resolve(environment.env),
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            gpus=environment.gpus or 0,
            max_processes=MAX_PROCESSES,
            timeout=CALL_TIMEOUT,
            root_guest=True,
            use_entrypoint=bool(image.entrypoint),
            capabilities="default",
            allow_new_privileges=True,
        )
        async with provider.open() as sandbox:
            yield Container(sandbox, image, (await as_root(sandbox, SET_UP)).split())

    async def _furnish(self, sandbox: Sandbox, environment: Environment) -> None:
        files = anyio.Path(self.folder / "environment")
        if await files.is_dir() and not await (files / "Dockerfile").exists():
            await upload_folder(sandbox, Path(files), sandbox.workspace)
        if environment.healthcheck:
            await _wait_until_healthy(sandbox, environment.healthcheck)

    async def _note_hooks(self, sandbox: Sandbox) -> Hooks | None:
        return await Hooks.note(sandbox) if self._is_strict else None

    async def _upload(self, sandbox: Sandbox, name: str) -> None:
        await upload_folder(
            sandbox, self.folder / name, f"/{name}", ignore_file=self.folder / ".harborignore"
        )

    async def _solve(self, sandbox: Sandbox, timeout: float) -> SolverResult:
        if not await anyio.Path(self.folder / "solution/solve.sh").is_file():
            raise TrialError("The task has no solution/solve.sh for the oracle.", final=True)
        env = self._resolve(self.config.solution.env)
        await self._upload(sandbox, "solution")
        return await run_script(sandbox, "/solution/solve.sh", timeout, env=env)

    async def _collect(self, main: Container) -> None:
        """Hooks come first, since they may need the agent's services."""
        sandbox = main.sandbox
        for hook in self.config.verifier.collect:
            user = hook.user or main.image.user or ROOT
            result = await sandbox.run_command(hook.command, timeout=hook.timeout_sec, user=user)
            if result.exit_code:
                self.attempt.warnings.append(
                    f"The collect hook `{hook.command}` exited with {result.exit_code}."
                )
        if self._is_strict or self.config.verifier.is_separate:
            await sandbox.end_processes()
        await save_artifacts(
            sandbox, [Artifact(source="/logs/agent"), *self._artifacts], self.attempt.folder / "collected"
        )

    async def _verify_apart(self, origin: Sandbox, image: ContainerImage, *, has_tests: bool) -> Grade:
        environment, verifier = self.config.verifier_environment, self.config.verifier
        async with self._start(environment, image, verifier.network(environment.network()), None) as apart:
            if not has_tests:
                await self._furnish(apart.sandbox, environment)
            elif verifier.environment and verifier.environment.healthcheck:
                await _wait_until_healthy(apart.sandbox, verifier.environment.healthcheck)
            hooks = await self._note_hooks(apart.sandbox)
            await carry_artifacts(origin, self._artifacts, apart.sandbox)
            return await self._verify(apart, hooks, "separate", has_tests=has_tests)

    async def _verify(
        self, container: Container, hooks: Hooks | None, grading: str, has_tests: bool = False
    ) -> Grade:
        sandbox, verifier = container.sandbox, self.config.verifier
        user = verifier.user or container.image.user or ROOT
        if hooks and (changed := await hooks.restore()):
            self.attempt.warnings.append(
                f"The agent's changes to {', '.join(changed[:5])} were undone for the tests."
            )
        await clear_the_way(sandbox, keep_tests="/tests" in container.had, owner=user if hooks else None)
        if not has_tests:
            await self._upload(sandbox, "tests")
        env, folder = self._resolve(verifier.env), self.attempt.folder
        return await run_tests(
            sandbox, user=user, env=env, timeout=verifier.timeout_sec, folder=folder, grading=grading
        )


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck) -> None:
    """As in Docker, failures within the start period do not count."""
    counting_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        counts = time.monotonic() >= counting_from
        result = await sandbox.run_command(check.command, timeout=check.timeout_sec, cwd=".")
        if result.exit_code == 0:
            return
        if counts and (failures := failures + 1) >= check.retries:
            output = (result.stdout + result.stderr).strip()[-400:]
            raise TrialError(f"The health check `{check.command}` failed {failures} times. {output}".strip())
        await anyio.sleep(check.interval_sec if counts else check.start_interval_sec)
