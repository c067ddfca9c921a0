"""Grades the code in an answer by running tests on it, in a sandbox that the agent has never touched."""

import json
import re
import secrets
import shlex
from dataclasses import KW_ONLY, asdict, dataclass
from pathlib import Path

import anyio

from roundpen.backends.profiles import default_sandbox
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.bench.base import Grade, TrialError
from roundpen.bench.scoring import checker
from roundpen.core.errors import SandboxLostError, SetupError
from roundpen.core.validation import Positive, check_fields

COMMAND = f"exec python3 -Xutf8 -c {shlex.quote(Path(checker.__file__).read_text(encoding='utf-8'))}"
FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class CodeTests:
    """A scorer that tests the Python function in an answer, as HumanEval does.

    The answer may be the whole function or only its body, with or without a Markdown fence. It is tested in a fresh
    sandbox, and runs in a process apart from the tests, so it cannot forge their result. The tests therefore
    cannot give it an instance of a class that they or the starter define.

    Args:
        tests: Python code that defines `check(candidate)`, or that calls the function by its name. It raises if
            the function is wrong.
        entry_point: The function's name.
        starter: The code that the agent was asked to complete, with any imports and helpers.
        timeout: The seconds after which the answer has failed.

    Raises:
        SetupError: An argument is wrong.

    Example:
        ```python
        from roundpen.bench import CodeTests, Question

        scorer = CodeTests("assert double(4) == 8", "double")
        question = Question("double", "Write the Python function double(n).", scorer=scorer)
        ```
    """

    tests: str
    entry_point: str
    _: KW_ONLY
    starter: str = ""
    timeout: Positive = 30.0

    def __post_init__(self) -> None:
        check_fields(self, CodeTests)
        if not self.entry_point.isidentifier():
            raise SetupError(f"the entry point {self.entry_point!r:.100} is not the name of a function.")

    async def _grade(
        self, answer: str, provider: CodeExecToolProvider | None, timeout_factor: float
    ) -> Grade:
        password, timeout = secrets.token_hex(16), self.timeout * timeout_factor
        request = json.dumps(asdict(self) | {"code": self._code_in(answer), "password": password})
        if provider is None:
            provider = await anyio.to_thread.run_sync(default_sandbox)
        try:
            async with provider.open() as sandbox:
                result = await sandbox.run_command(COMMAND, input=request, timeout=timeout)
        except SandboxLostError:
            return Grade(0.0, "separate", cause="failed_tests", reason="The answer's code ended its sandbox.")
        lines, reason = result.stdout.splitlines(), result.stderr.strip()
        if password in lines:
            return Grade(1.0, "separate")
        if "ready" not in lines or result.exit_code == checker.TESTS_UNUSABLE:
            raise TrialError(f"The tests cannot be run. {reason[-1000:]}")
        if result.timed_out:
            reason = f"The tests did not end within {timeout:g} s."
        cause = "wrong_form" if result.exit_code == checker.NO_FUNCTION else "failed_tests"
        return Grade(0.0, "separate", cause=cause, reason=reason or f"Exit status {result.exit_code}.")

    def _code_in(self, answer: str) -> str:
        """Return the last fenced block that defines the function, or else the first, or else the whole answer."""
        blocks: list[str] = FENCED.findall(answer.replace("\r\n", "\n")) or [answer]
        defining = [block for block in blocks if checker.defines(block, self.entry_point)]
        return (defining or blocks[:1])[-1].lstrip("\n")
