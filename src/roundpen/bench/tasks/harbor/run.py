"""One attempt at a Harbor task: start its container, run the solver, and then run its tests."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio

from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.bench.base import Grade, SolverResult, TaskEnvironment, TrialContext, TrialError
from roundpen.bench.tasks.harbor.config import (
    Artifact,
    Environment,
    Healthcheck,
    Network,
    TaskConfig,
    resolve_env,
)
from roundpen.bench.tasks.harbor.files import ROOT, as_root, copy_artifacts, save_artifacts, upload_folder
from roundpen.bench.tasks.harbor.leaks import leaked_history
from roundpen.bench.tasks.harbor.verifier import RunnerFiles, reset_test_folders, run_tests
from roundpen.sandbox.sandbox import Sandbox

MAX_PROCESSES = 8192
CALL_TIMEOUT = 600.0
SOLUTION = "/solution/solve.sh"
SET_UP = (
    "mkdir -pm 777 /logs/agent /logs/verifier /logs/artifacts"
    ' && for path in /tests .git; do [ ! -e "$path" ] || echo "$path"; done'
)


@dataclass(frozen=True)
class Container:
    """A running container. `from_image` lists which of /tests and .git were there when it started."""

    sandbox: Sandbox
    image: ContainerImage
    from_image: list[str]


@dataclass(frozen=True)
class TaskRun:
    folder: Path
    config: TaskConfig
    context: TrialContext

    async def run(self, prompt: str) -> Grade:
        config, context = self.config, self.context
        image = await self._image(config.environment, "environment")
        own_image = await self._verifier_image()
        network = config.environment.network()
        async with self._start(config.environment, image, network, config.agent.user) as main:
            sandbox = main.sandbox
            await self._set_up(sandbox, config.environment)
            if ".git" in main.from_image and (leak := await leaked_history(sandbox)):
                context.warnings.append(leak)
            runner_files = None if config.verifier.is_separate else await self._save_runner_files(sandbox)
            solution = partial(self._run_solution, sandbox)
            await context.solve(TaskEnvironment(prompt, sandbox, solution, timeout=config.agent.timeout_sec))
            await self._collect(main)
            if config.verifier.is_separate:
                return await self._verify_separately(sandbox, own_image or image, has_tests=bool(own_image))
            return await self._verify(main, runner_files, "strict" if self._is_strict else "shared")

    @property
    def _is_strict(self) -> bool:
        return self.context.options.strict or self.config.metadata.get("grading") == "strict"

    @property
    def _artifacts(self) -> list[Artifact]:
        return [Artifact(source="/logs/artifacts"), *self.config.artifacts]

    def _resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        return resolve_env(env, self.context.options.allow_env)

    async def _image(self, environment: Environment, folder_name: str) -> ContainerImage:
        source = environment.docker_image or self.folder / folder_name
        return await self.context.image(source, environment.build_timeout_sec)

    async def _verifier_image(self) -> ContainerImage | None:
        """Get a separate verifier's own image, if it has one. This comes first, so a failed build costs no tokens."""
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

    async def _set_up(self, sandbox: Sandbox, environment: Environment) -> None:
        files = anyio.Path(self.folder / "environment")
        if await files.is_dir() and not await (files / "Dockerfile").exists():
            await upload_folder(sandbox, Path(files), sandbox.workspace)
        if environment.healthcheck:
            await _wait_until_healthy(sandbox, environment.healthcheck)

    async def _save_runner_files(self, sandbox: Sandbox) -> RunnerFiles | None:
        return await RunnerFiles.save(sandbox) if self._is_strict else None

    async def _upload(self, sandbox: Sandbox, name: str) -> None:
        ignore_file = self.folder / ".harborignore"
        await upload_folder(sandbox, self.folder / name, f"/{name}", ignore_file=ignore_file)

    async def _run_solution(self, sandbox: Sandbox, timeout: float) -> SolverResult:
        if not await anyio.Path(self.folder / "solution/solve.sh").is_file():
            raise TrialError("The task has no solution/solve.sh for the oracle.", final=True)
        env = self._resolve(self.config.solution.env)
        await self._upload(sandbox, "solution")
        result = await sandbox.run_command(SOLUTION, timeout=timeout, env=env)
        return SolverResult.from_command(SOLUTION, result)

    async def _collect(self, main: Container) -> None:
        """Run the task's collect hooks while the agent's services are still up, and then save the artifacts."""
        sandbox = main.sandbox
        for hook in self.config.verifier.collect:
            user = hook.user or main.image.user or ROOT
            result = await sandbox.run_command(hook.command, timeout=hook.timeout_sec, user=user)
            if code := result.exit_code:
                self.context.warnings.append(f"The collect hook `{hook.command}` exited with {code}.")
        if self._is_strict or self.config.verifier.is_separate:
            await sandbox.end_processes()
        artifacts = [Artifact(source="/logs/agent"), *self._artifacts]
        await save_artifacts(sandbox, artifacts, self.context.folder / "collected")

    async def _verify_separately(self, origin: Sandbox, image: ContainerImage, *, has_tests: bool) -> Grade:
        environment, verifier = self.config.verifier_environment, self.config.verifier
        async with self._start(environment, image, verifier.network(environment.network()), None) as separate:
            if not has_tests:
                await self._set_up(separate.sandbox, environment)
            elif verifier.environment and verifier.environment.healthcheck:
                await _wait_until_healthy(separate.sandbox, verifier.environment.healthcheck)
            runner_files = await self._save_runner_files(separate.sandbox)
            await copy_artifacts(origin, self._artifacts, separate.sandbox)
            return await self._verify(separate, runner_files, "separate", has_tests=has_tests)

    async def _verify(
        self, container: Container, runner_files: RunnerFiles | None, grading: str, has_tests: bool = False
    ) -> Grade:
        sandbox, verifier = container.sandbox, self.config.verifier
        user = verifier.user or container.image.user or ROOT
        if runner_files and (changed := await runner_files.restore()):
            listed = ", ".join(changed[:5])
            self.context.warnings.append(f"The agent's changes to {listed} were undone for the tests.")
        await reset_test_folders(
            sandbox, keep_tests="/tests" in container.from_image, owner=user if runner_files else None
        )
        if not has_tests:
            await self._upload(sandbox, "tests")
        env, folder = self._resolve(verifier.env), self.context.folder
        return await run_tests(
            sandbox, user=user, env=env, timeout=verifier.timeout_sec, folder=folder, grading=grading
        )


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck) -> None:
    """Repeat the health check until it passes. As in Docker, failures in the start period do not count."""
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
