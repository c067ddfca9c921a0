"""The containers in which an agent works or tests run: getting their images, and starting them."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

import anyio

from roundpen.backends.docker.compose.config import image_sources
from roundpen.backends.docker.compose.confine import host_names
from roundpen.backends.docker.compose.consent import Consent
from roundpen.backends.docker.compose.program import Config
from roundpen.backends.docker.compose.project import Command, Project, check_mounts, run_project
from roundpen.backends.docker.context import Build
from roundpen.backends.docker.engine import connect
from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.backends.kubernetes.provider import KubernetesCodeExecToolProvider
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import JobOptions, TrialContext, TrialError
from roundpen.bench.tasks.harbor.compose import COMPOSE_FILE, as_configured, read_compose
from roundpen.bench.tasks.harbor.config import (
    FOLDERS,
    MAIN,
    MAX_PROCESSES,
    Environment,
    Healthcheck,
    Network,
    TaskConfig,
    resolve_env,
)
from roundpen.bench.tasks.harbor.files import as_root, upload_folder
from roundpen.bench.tasks.harbor.pods import pod_for
from roundpen.bench.tasks.harbor.steps import Step
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SetupError
from roundpen.sandbox.network.allow_list import AllowList
from roundpen.sandbox.network.proxy import LOOPBACK
from roundpen.sandbox.sandbox import Sandbox

CALL_TIMEOUT = 600.0
LOGS = "/logs/agent /logs/verifier /logs/artifacts"
SET_UP = (
    f"mkdir -p {LOGS} && chmod 777 {LOGS}"
    ' && for path in /tests .git; do [ ! -e "$path" ] || echo "$path"; done'
)


@dataclass(frozen=True)
class Container:
    """A running container. `from_image` lists which of /tests and .git were there when it started.

    With Compose it is the service `main` of a `project`.
    """

    sandbox: Sandbox
    image: ContainerImage
    from_image: list[str]
    project: Project | None


@dataclass(frozen=True)
class EnvironmentSpec:
    """An environment as a task describes it. `folder` may hold a Dockerfile and a Compose file.

    One that `has_tests` is a separate verifier's own, and its image holds /tests.
    """

    task: Path
    folder: Path
    config: Environment
    network: Network
    user: str | None = None
    has_tests: bool = False

    @classmethod
    def of_agent(cls, task: Path, config: TaskConfig, first: Step) -> Self:
        return cls(
            task, task / "environment", config.environment, config.environment.network(), first.agent.user
        )

    @classmethod
    def of_verifier(cls, task: Path, config: TaskConfig, step: Step) -> Self:
        """A separate verifier has its own image if the task gives one, and otherwise a new copy of the agent's."""
        own, agents = step.verifier.environment, config.environment
        network = step.verifier.network((own or agents).network())
        built = [each for each in step.layers(task, "tests") if _is_built(each)]
        if built or (own and own.docker_image):
            environment = own or agents.model_copy(update={"docker_image": None, "healthcheck": None})
            return cls(task, built[-1] if built else task / "tests", environment, network, has_tests=True)
        image = {"docker_image": agents.docker_image, "build_timeout_sec": agents.build_timeout_sec}
        return cls(task, task / "environment", (own or agents).model_copy(update=image), network)

    @property
    def uses_compose(self) -> bool:
        return (self.folder / COMPOSE_FILE).exists()

    def as_pod(self, options: JobOptions) -> KubernetesCodeExecToolProvider | None:
        """Return its provider if the job runs on Kubernetes. Raises `SetupError` if it cannot run there."""
        if not isinstance(options.sandbox, KubernetesCodeExecToolProvider):
            return None
        if self.uses_compose:
            raise SetupError("A task with a Compose file needs Docker.")
        env = resolve_env(self.config.env, options.allow_env)
        pod = pod_for(options.sandbox, self.config, self.network, self.user, env)
        return replace(pod, timeout=CALL_TIMEOUT)

    def resolve(self, options: JobOptions) -> tuple[Config | None, dict[str, str | Build]]:
        """Return its Compose config, if any, and the source of each service's image. It blocks.

        Raises `SetupError` if the user has not consented to the config, or the engine cannot build a Dockerfile.
        """
        compose, sources = None, {MAIN: self.config.docker_image or Build(self.folder)}
        if self.uses_compose:
            consent = Consent(
                [self.task / each for each in FOLDERS], options.allow_env, options.allow_compose
            )
            env = resolve_env(self.config.env, options.allow_env)
            compose = read_compose(self.folder, self.config, env, self.network, consent)
            sources = image_sources(compose)
        return compose, sources

    def check_machine(self, options: JobOptions) -> set[str]:
        """Raise `SetupError` if it cannot run here, and return the names of its services. It blocks."""
        if self.as_pod(options):
            return {MAIN}
        with closing(connect()) as api:
            compose, sources = self.resolve(options)
            for build in (each for each in sources.values() if isinstance(each, Build)):
                build.read_dockerfile().check(api)
            if compose:
                check_mounts(compose, api)
        return set(sources)

    async def prepare(self, context: TrialContext, *, for_agent: bool = False) -> "PreparedEnvironment":
        """Pull or build all its images."""
        if pod := self.as_pod(context.options):
            await pod.prepare()
            if pod.env:
                context.warnings.append("On Kubernetes, an image's entrypoint does not get the task's env.")
            unseen = ContainerImage(pod.image, id="", user="", workdir="", entrypoint=[], labels={})
            prepared = await context.prepare_sandbox(pod) if for_agent else pod
            return PreparedEnvironment(self, unseen, prepared, None, context.options.timeout_factor)
        compose, sources = await in_own_thread(self.resolve, context.options)
        images = {
            name: await context.image(each, self.config.build_timeout_sec) for name, each in sources.items()
        }
        image, env = images[MAIN], resolve_env(self.config.env, context.options.allow_env)
        if compose:
            image = as_configured(image, compose["services"][MAIN])
            for name, service in compose["services"].items():
                service.pop("build", None)
                service.update(image=images[name].id, pull_policy="never")
            if isinstance(self.network, tuple):  # the proxy is on the host, which does not know the services
                direct = [host for host in LOOPBACK if not AllowList(self.network).lists(host)]
                env["no_proxy"] = ",".join([*direct, *host_names(compose)])
        provider = DockerCodeExecToolProvider(
            image.name,
            network=self.network,
            user=self.user or image.user or None,
            workdir=self.config.workdir or image.workdir if compose else self.config.workdir,
            env=env,
            cpus=self.config.cpus,
            memory_mb=self.config.memory_mb,
            gpus=self.config.gpus or 0,
            max_processes=MAX_PROCESSES,
            timeout=CALL_TIMEOUT,
            root_guest=True,
            use_entrypoint=bool(image.entrypoint) and not compose,
            capabilities="default",
            allow_new_privileges=True,
        )
        if for_agent:
            provider = cast(DockerCodeExecToolProvider, await context.prepare_sandbox(provider))
        return PreparedEnvironment(self, image, provider, compose, context.options.timeout_factor)


@dataclass(frozen=True)
class PreparedEnvironment:
    """An environment whose images are on the engine, or are left for a cluster's nodes to pull."""

    spec: EnvironmentSpec
    image: ContainerImage
    provider: CodeExecToolProvider
    compose: Config | None
    timeout_factor: float

    @asynccontextmanager
    async def start(self) -> AsyncIterator[Container]:
        """Start it, and wait until it is healthy."""
        spec, project = self.spec, None
        async with AsyncExitStack() as stack:
            if self.compose:
                assert isinstance(self.provider, DockerCodeExecToolProvider)
                timeout = spec.config.build_timeout_sec * self.timeout_factor
                running = run_project(self.compose, MAIN, self.provider, Command(self.image), timeout)
                sandbox, project = await stack.enter_async_context(running)
            else:
                sandbox = await stack.enter_async_context(self.provider.open())
                await sandbox.prepare_for_tests()
            from_image = (await as_root(sandbox, SET_UP)).split()
            if not spec.has_tests and spec.folder.is_dir() and not _is_built(spec.folder):
                await upload_folder(sandbox, spec.folder, sandbox.workspace)
            if spec.config.healthcheck:
                await wait_until_healthy(sandbox, spec.config.healthcheck, self.timeout_factor)
            # Only a pod that runs can tell its image's user.
            image = replace(self.image, user=sandbox.details.get("image_user", self.image.user))
            yield Container(sandbox, image, from_image, project)


def _is_built(folder: Path) -> bool:
    return (folder / "Dockerfile").is_file() or (folder / COMPOSE_FILE).exists()


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck, timeout_factor: float) -> None:
    """Repeat the health check until it passes. As in Docker, failures in the start period do not count."""
    counting_from, failures = time.monotonic() + check.start_period_sec * timeout_factor, 0
    while True:
        counts = time.monotonic() >= counting_from
        result = await sandbox.run_command(check.command, timeout=check.timeout_sec * timeout_factor, cwd=".")
        if result.exit_code == 0:
            return
        if counts and (failures := failures + 1) >= check.retries:
            output = (result.stdout + result.stderr).strip()[-400:]
            raise TrialError(f"The health check `{check.command}` failed {failures} times. {output}".strip())
        await anyio.sleep(check.interval_sec if counts else check.start_interval_sec)
