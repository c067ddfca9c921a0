"""Reads a Harbor task's folder, and refuses what Roundpen cannot run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from roundpen.backends.docker.provider import DockerCodeExecToolProvider
from roundpen.bench.base import Grade, JobOptions, Task, TrialContext
from roundpen.bench.digests import FileDigests, digest_of
from roundpen.bench.tasks.harbor.config import TaskConfig, check_env, read_task_file
from roundpen.bench.tasks.harbor.leaks import leaks_in_folder
from roundpen.bench.tasks.harbor.run import TaskRun
from roundpen.core.errors import SetupError

PARTS = ("task.toml", "instruction.md", "environment", "tests", "solution", ".harborignore")
CANARY = re.compile(r"\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)(?:\n|\Z))+\s*", re.IGNORECASE)
OWN_SANDBOX = (
    "A Harbor task runs in Docker as its task.toml says, so it takes no other sandbox, image or network."
)
UNSUPPORTED_FILES = {
    "environment/docker-compose.yaml": "compose sidecars",
    "tests/docker-compose.yaml": "compose sidecars",
    "trajectory.json": "a trajectory to start from",
}


@dataclass(frozen=True)
class HarborTask(Task):
    """A task that runs in Docker as its task.toml says, and is graded by its own tests."""

    id: str
    folder: Path
    prompt: str
    config: TaskConfig
    metadata: Mapping[str, Any]

    exact_copy = True
    needs_docker = True

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a task's folder. Unsupported features are refused later, by `check`, so the task can be skipped."""
        folder = folder.resolve()
        config = TaskConfig.read(folder / "task.toml")
        prompt = "" if config.steps else CANARY.sub("", read_task_file(folder / "instruction.md"))
        return cls(config.task.name if config.task else folder.name, folder, prompt, config, config.metadata)

    async def run(self, context: TrialContext) -> Grade:
        return await TaskRun(self.folder, self.config, context).run(self.prompt)

    async def digest(self, files: FileDigests) -> str:
        return digest_of({path.name: await files.of(path, exact=True) for path in self.sources()})

    def sources(self) -> Sequence[Path]:
        return [path for name in PARTS if (path := self.folder / name).exists()]

    def moved(self, places: Mapping[Path, Path]) -> Self:
        return replace(self, folder=places[self.folder / "task.toml"].parent)

    def check(self, options: JobOptions) -> None:
        config, folder = self.config, self.folder
        files = [f"{what} ({name})" for name, what in UNSUPPORTED_FILES.items() if (folder / name).exists()]
        if unsupported := [*config.unsupported(), *files]:
            raise SetupError(
                f"Roundpen does not support {' or '.join(unsupported)}. Leave it out with --skip."
            )
        if options.sandbox not in (None, DockerCodeExecToolProvider()):
            raise SetupError(OWN_SANDBOX)
        # Making a provider checks the image's name, the allowed hosts and the working directory.
        for each, phase in (
            (config.environment, config.agent),
            (config.verifier_environment, config.verifier),
        ):
            DockerCodeExecToolProvider(
                each.docker_image, network=phase.network(each.network()), workdir=each.workdir
            )
        if not self.prompt.strip():
            raise SetupError("Its instruction.md is empty.")
        if not (config.environment.docker_image or (folder / "environment/Dockerfile").is_file()):
            raise SetupError("It has no environment/Dockerfile and no docker_image.")
        own_image = (config.verifier.environment and config.verifier.environment.docker_image) or (
            config.verifier.is_separate and (folder / "tests/Dockerfile").is_file()
        )
        if not (own_image or (folder / "tests/test.sh").is_file()):
            raise SetupError("It has no tests/test.sh.")
        for script in filter(Path.is_file, (folder / "tests/test.sh", folder / "solution/solve.sh")):
            if re.match(rb"\xef\xbb\xbf|.*\r\n", script.read_bytes()):
                raise SetupError(f"{script} has CRLF line ends or a byte-order mark. Save it without.")
        for env in (config.environment.env, config.verifier_environment.env, config.verifier.env):
            check_env(env, options.allow_env)

    def warnings(self) -> Sequence[str]:
        storage = "Docker puts no limit on a container's disk, so storage_mb is not enforced."
        leaks = [f"{self.id}: {leak}" for leak in leaks_in_folder(self.folder)]
        return [*leaks, *([storage] if self.config.environment.storage_mb else [])]
