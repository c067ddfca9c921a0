"""Reads a Harbor task's folder, and refuses what Roundpen cannot run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.bench.base import Grade, JobOptions, Task, TrialContext
from roundpen.bench.digests import FileDigests, digest_of
from roundpen.bench.tasks.harbor.config import MAIN, TaskConfig, check_env
from roundpen.bench.tasks.harbor.environment import EnvironmentSpec
from roundpen.bench.tasks.harbor.leaks import leaks_in_folder
from roundpen.bench.tasks.harbor.run import TaskRun
from roundpen.bench.tasks.harbor.steps import Step, read_steps
from roundpen.core.errors import SetupError

PARTS = ("task.toml", "instruction.md", "environment", "tests", "solution", ".harborignore")
SCRIPTS = (("tests", "test.sh"), ("solution", "solve.sh"), ("workdir", "setup.sh"))
OWN_SANDBOX = (
    "A Harbor task runs in Docker or on Kubernetes as its task.toml says, so it takes no other sandbox, image "
    "or network."
)


@dataclass(frozen=True)
class HarborTask(Task):
    """A task that runs in Docker or on Kubernetes as its task.toml says, and is graded by its own tests."""

    id: str
    folder: Path
    steps: Sequence[Step]
    config: TaskConfig
    metadata: Mapping[str, Any]

    exact_copy = True

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a task's folder. Unsupported features are refused later, by `check`, so the task can be skipped."""
        folder = folder.resolve()
        config = TaskConfig.read(folder / "task.toml")
        name = config.task.name if config.task else folder.name
        return cls(name, folder, read_steps(folder, config), config, config.metadata)

    @property
    def prompt(self) -> str:
        """The instruction, or those of all the steps, each under its name."""
        return "\n\n".join(
            (f"[Step {step.name}]\n" if step.name else "") + step.prompt for step in self.steps
        )

    async def run(self, context: TrialContext) -> Grade:
        return await TaskRun(self.folder, self.config, self.steps, context).run()

    async def digest(self, files: FileDigests) -> str:
        return digest_of({path.name: await files.of(path, exact=True) for path in self.sources()})

    def sources(self) -> Sequence[Path]:
        parts = (*PARTS, "steps") if self.config.steps else PARTS
        return [path for name in parts if (path := self.folder / name).exists()]

    def moved(self, places: Mapping[Path, Path]) -> Self:
        return replace(self, folder=places[self.folder / "task.toml"].parent.resolve())

    def check(self, options: JobOptions) -> None:
        if unsupported := dict.fromkeys(self._unsupported()):
            raise SetupError(
                f"Roundpen does not support {' or '.join(unsupported)}. Leave it out with --skip."
            )
        pods = [each.as_pod(options) for each in self._environments()]
        if not any(pods) and options.sandbox not in (None, DockerCodeExecToolProvider()):
            raise SetupError(OWN_SANDBOX)
        for each in self._environments():
            # Making a provider checks the image's name, the allowed hosts and the working directory.
            DockerCodeExecToolProvider(
                each.config.docker_image, network=each.network, workdir=each.config.workdir
            )
            if not (each.config.docker_image or each.uses_compose or (each.folder / "Dockerfile").is_file()):
                raise SetupError("It has no environment/Dockerfile and no docker_image.")
            check_env(each.config.env, options.allow_env)
        if not self._environments()[0].uses_compose:
            self._check_services({MAIN})
        for step in self.steps:
            self._check_step(step, options)

    def check_machine(self, options: JobOptions) -> None:
        services, *_ = [each.check_machine(options) for each in self._environments()]
        self._check_services(services)

    def warnings(self) -> Sequence[str]:
        environment = self.config.environment
        has_sidecars = self._environments()[0].uses_compose
        limits = {
            "Docker puts no limit on a container's disk, so storage_mb is not enforced.": environment.storage_mb,
            "A task's MCP servers are named in the prompt, and the agent has to call them from its shell.": (
                environment.mcp_servers
            ),
            "With Compose, only the service main reaches a task's allowed_hosts.": (
                has_sidecars and environment.allowed_hosts
            ),
        }
        leaks = [f"{self.id}: {leak}" for leak in leaks_in_folder(self.folder)]
        return [*leaks, *(text for text, applies in limits.items() if applies)]

    def _environments(self) -> list[EnvironmentSpec]:
        """The agent's environment, and then that of each separate verifier."""
        separate = [step for step in self.steps if step.verifier.is_separate]
        return [
            EnvironmentSpec.of_agent(self.folder, self.config, self.steps[0]),
            *(EnvironmentSpec.of_verifier(self.folder, self.config, step) for step in separate),
        ]

    def _unsupported(self) -> Iterator[str]:
        for each in self._environments():
            yield from each.config.unsupported()
        network = self.config.environment.network()
        for step in self.steps:
            if step.agent.network(network) != network:
                yield "a network for the agent alone (agent.network_mode)"
            if not step.verifier.is_separate and step.verifier.network(network) != network:
                yield "a network for a shared verifier alone (verifier.network_mode)"
            if (self.folder / step.folder / "trajectory.json").exists():
                yield "a trajectory to start from (trajectory.json)"

    def _check_step(self, step: Step, options: JobOptions) -> None:
        if not step.prompt.strip():
            raise SetupError(f"Its {step.folder / 'instruction.md'} is empty.")
        is_separate = step.verifier.is_separate
        has_tests = is_separate and EnvironmentSpec.of_verifier(self.folder, self.config, step).has_tests
        if not (has_tests or step.has(self.folder, "tests", "test.sh")):
            raise SetupError(f"It has no {step.folder / 'tests/test.sh'}.")
        for script in (each / file for name, file in SCRIPTS for each in step.layers(self.folder, name)):
            if script.is_file() and re.match(rb"\xef\xbb\xbf|.*\r\n", script.read_bytes()):
                raise SetupError(f"{script} has CRLF line ends or a byte-order mark. Save it without.")
        check_env(step.verifier.env, options.allow_env)

    def _check_services(self, services: set[str]) -> None:
        named = {each.service for step in self.steps for each in step.artifacts}
        named |= {each.service for step in self.steps for each in step.verifier.collect}
        if unknown := named - services:
            raise SetupError(
                f"It collects from the service {min(unknown)}, which no Compose file of its own has."
            )
