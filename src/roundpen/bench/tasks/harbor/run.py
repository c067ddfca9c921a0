"""One attempt at a Harbor task: start its environment, and for each step run the solver and then the tests."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from roundpen.backends.docker.engine import engine_failures
from roundpen.bench.base import (
    Blameless,
    Grade,
    InfrastructureError,
    SolverResult,
    TaskEnvironment,
    TrialContext,
    TrialError,
)
from roundpen.bench.results.folder import folder_name
from roundpen.bench.results.trial import STEPS
from roundpen.bench.tasks.harbor.config import MAIN, Artifact, Hook, TaskConfig, resolve_env
from roundpen.bench.tasks.harbor.environment import (
    CALL_TIMEOUT,
    Container,
    EnvironmentSpec,
    PreparedEnvironment,
    wait_until_healthy,
)
from roundpen.bench.tasks.harbor.files import ROOT, copy_artifacts, save_artifacts, upload_folder
from roundpen.bench.tasks.harbor.leaks import leaked_history
from roundpen.bench.tasks.harbor.prompt import full_prompt
from roundpen.bench.tasks.harbor.steps import Rewards, Step, combine
from roundpen.bench.tasks.harbor.verifier import RunnerFiles, reset_test_folders, run_tests
from roundpen.core.errors import RoundpenError, SandboxError
from roundpen.sandbox.sandbox import Sandbox

SOLUTION = "/solution/solve.sh"


@dataclass(frozen=True)
class TaskRun:
    folder: Path
    config: TaskConfig
    steps: Sequence[Step]
    context: TrialContext

    async def run(self) -> Grade:
        graded: list[Rewards] = []
        try:
            await self._run_steps(graded.append)
        except (RoundpenError, OSError) as error:
            if isinstance(error, Blameless) or not graded:
                raise
            cause = "broke_sandbox" if isinstance(error, SandboxError) else "broke_grading"
            return self._grade(graded, cause, str(error), await self._rewards_of_giving_up())
        return self._grade(graded, "failed_tests", "The last of those is below its min_reward.")

    async def _run_steps(self, on_graded: Callable[[Rewards], None]) -> None:
        context = self.context
        spec = EnvironmentSpec.of_agent(self.folder, self.config, self.steps[0])
        # Every variable and image comes first, so that one that is missing costs no tokens.
        for step in self.steps:
            resolve_env(step.verifier.env, context.options.allow_env)
        environment = await spec.prepare(context, for_agent=True)
        runs = [StepRun(self, step, await self._prepare_verifier(step)) for step in self.steps]
        async with environment.start() as main:
            if ".git" in main.from_image and (leak := await leaked_history(main.sandbox)):
                context.warnings.append(leak)
            for run in runs:
                on_graded(rewards := await run.run(main))
                if not run.step.may_go_on(rewards):
                    break

    async def _rewards_of_giving_up(self) -> list[Rewards]:
        graded: list[Rewards] = []
        with self.context.control() as control, suppress(RoundpenError, OSError):
            await replace(self, context=control)._run_steps(graded.append)
        return graded

    @property
    def is_strict(self) -> bool:
        return self.context.options.strict or self.config.metadata.get("grading") == "strict"

    async def _prepare_verifier(self, step: Step) -> PreparedEnvironment | None:
        if not step.verifier.is_separate:
            return None
        return await EnvironmentSpec.of_verifier(self.folder, self.config, step).prepare(self.context)

    def _grade(
        self, graded: Sequence[Rewards], cause: str, why_short: str, control: Sequence[Rewards] = ()
    ) -> Grade:
        """A task's grading is named for its step that is most open to the agent."""
        is_separate = all(step.verifier.is_separate for step in self.steps)
        grading = "separate" if is_separate else "strict" if self.is_strict else "shared"
        if not self.config.steps:
            return Grade(None, grading, graded[0], cause=cause)
        lines = [
            f"Step {step.name}: {', '.join(f'{key} {value:g}' for key, value in rewards.items())}."
            for step, rewards in zip(self.steps, graded, strict=False)
        ]
        if left := [str(step.name) for step in self.steps[len(graded) :]]:
            lines += [why_short, f"Not graded, and counted as failed: {', '.join(left)}."]
        rewards = combine(graded, len(self.steps), self.config.multi_step_reward_strategy, control)
        return Grade(None, grading, rewards, reason="\n".join(lines), cause=cause)


@dataclass(frozen=True)
class StepRun:
    """One step of an attempt. `verifier` is the environment for its tests, if they run apart."""

    task: TaskRun
    step: Step
    verifier: PreparedEnvironment | None

    async def run(self, main: Container) -> Rewards:
        step, sandbox, context = self.step, main.sandbox, self.task.context
        await self._set_up(main)
        runner_files = await self._save_runner_files(sandbox) if self._has_tests_in_main else None
        prompt = await full_prompt(step.prompt, self.task.config.environment, sandbox, context.warnings)
        solution = partial(self._run_solution, sandbox)
        await context.solve(
            TaskEnvironment(prompt, sandbox, solution, timeout=step.agent.timeout_sec, step=step.name)
        )
        await self._collect(main)
        if self.verifier:
            rewards = await self._verify_separately(main, self.verifier)
            await self._restore(runner_files)
            return rewards
        rewards = await self._verify(main, runner_files)
        if not self._is_last:  # the next step's agent sees neither these tests nor their verdict
            uploaded = [each.name for folder in self._layers("tests") for each in folder.iterdir()]
            await reset_test_folders(
                sandbox, only=uploaded if "/tests" in main.from_image else None, owner=None
            )
        return rewards

    @property
    def _is_last(self) -> bool:
        return self.step is self.task.steps[-1]

    @property
    def _has_tests_in_main(self) -> bool:
        return not all(step.verifier.is_separate for step in self.task.steps)

    @property
    def _results(self) -> Path:
        folder = self.task.context.folder
        return folder if self.step.name is None else folder / STEPS / folder_name(self.step.name)

    @property
    def _artifacts(self) -> list[Artifact]:
        return [Artifact(source="/logs/artifacts"), *self.step.artifacts]

    def _layers(self, name: str) -> list[Path]:
        return self.step.layers(self.task.folder, name)

    def _resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        return resolve_env(env, self.task.context.options.allow_env)

    def _scaled(self, seconds: float) -> float:
        return seconds * self.task.context.options.timeout_factor

    async def _set_up(self, main: Container) -> None:
        step, sandbox = self.step, main.sandbox
        if step is not self.task.steps[0]:
            await sandbox.start_over(step.agent.user or main.image.user or ROOT)
        if step.name and (files := self.task.folder / step.folder / "workdir").is_dir():
            await upload_folder(sandbox, files, sandbox.workspace)
            if (files / "setup.sh").is_file():
                result = await sandbox.run_command(
                    "bash setup.sh 2>&1", cwd=".", timeout=self._scaled(CALL_TIMEOUT)
                )
                if result.exit_code:
                    output = result.stdout.strip()[-400:]
                    raise TrialError(
                        f"The setup.sh of {step.name} exited with {result.exit_code}. {output}".strip()
                    )
        if step.healthcheck:
            await wait_until_healthy(sandbox, step.healthcheck, self._scaled(1))

    async def _upload(self, sandbox: Sandbox, name: str) -> None:
        for folder in self._layers(name):
            await upload_folder(sandbox, folder, f"/{name}", task=self.task.folder)

    async def _run_solution(self, sandbox: Sandbox, timeout: float) -> SolverResult:
        if not self.step.has(self.task.folder, "solution", "solve.sh"):
            missing = self.step.folder / "solution/solve.sh"
            raise InfrastructureError(f"The task has no {missing} for the oracle.", final=True)
        env = self._resolve(self.task.config.solution.env)
        await self._upload(sandbox, "solution")
        result = await sandbox.run_command(SOLUTION, timeout=timeout, env=env)
        return SolverResult.from_command(SOLUTION, result)

    async def _collect(self, main: Container) -> None:
        """Run the hooks in `main` while the agent's services are up, and those in sidecars once they are not."""
        hooks = self.step.verifier.collect
        for hook in (each for each in hooks if each.service == MAIN):
            await self._run_hook(main, hook)
        if self.task.is_strict or (self.verifier and self._is_last):
            await main.sandbox.end_processes()
        for hook in (each for each in hooks if each.service != MAIN):
            await self._run_hook(main, hook)
        artifacts = [Artifact(source="/logs/agent"), *self._artifacts]
        await save_artifacts(main.sandbox, main.project, artifacts, self._results / "collected")

    async def _run_hook(self, main: Container, hook: Hook) -> None:
        timeout, code = self._scaled(hook.timeout_sec), None
        problem = f"did not end in {timeout:g} s"
        if main.project and hook.service != MAIN:
            try:
                code = await main.project.run(hook.service, hook.command, user=hook.user, timeout=timeout)
            except engine_failures() as error:
                problem = f"did not run in {hook.service}: {getattr(error, 'explanation', error)}"
        else:
            user = hook.user or main.image.user or ROOT
            code = (await main.sandbox.run_command(hook.command, timeout=timeout, user=user)).exit_code
        if code != 0:
            problem = problem if code is None else f"exited with {code}"
            self.task.context.warnings.append(f"The collect hook `{hook.command}` {problem}.")

    async def _save_runner_files(self, sandbox: Sandbox) -> RunnerFiles | None:
        return await RunnerFiles.save(sandbox) if self.task.is_strict else None

    async def _restore(self, runner_files: RunnerFiles | None) -> None:
        if runner_files and (changed := await runner_files.restore()):
            listed = ", ".join(changed[:5])
            self.task.context.warnings.append(f"The agent's changes to {listed} were undone for the tests.")

    async def _verify_separately(self, main: Container, environment: PreparedEnvironment) -> Rewards:
        async with environment.start() as separate:
            runner_files = await self._save_runner_files(separate.sandbox)
            await copy_artifacts(main.sandbox, main.project, self._artifacts, separate.sandbox)
            return await self._verify(separate, runner_files, has_tests=environment.spec.has_tests)

    async def _verify(
        self, container: Container, runner_files: RunnerFiles | None, has_tests: bool = False
    ) -> Rewards:
        sandbox, verifier = container.sandbox, self.step.verifier
        user = verifier.user or container.image.user or ROOT
        await self._restore(runner_files)
        only = () if "/tests" in container.from_image else None
        await reset_test_folders(sandbox, only=only, owner=user if runner_files else None)
        if not has_tests:
            await self._upload(sandbox, "tests")
        env, timeout = self._resolve(verifier.env), self._scaled(verifier.timeout_sec)
        return await run_tests(sandbox, user=user, env=env, timeout=timeout, folder=self._results)
