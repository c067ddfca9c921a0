"""Running a script in a fresh sandbox, on the recorded inputs, and comparing its outputs with the record."""

import json
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Annotated

import anyio
from pydantic import StringConstraints

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SandboxError
from roundpen.core.record import Record
from roundpen.core.text import clip
from roundpen.core.validation import StrPath
from roundpen.recording.comparison import Verdict, compare_outputs
from roundpen.recording.inputs import SameInputs
from roundpen.runs.bundle import RunBundle
from roundpen.sandbox.sandbox import Sandbox

FOLDER = "roundpen-script-trial"
#: Each Python process that the script starts imports this, and so tells of the modules that it has loaded.
SITE_CUSTOMIZE = """\
import atexit, os, sys

def note(before=set(sys.modules), path=os.path.join(os.path.dirname(__file__), "modules.txt")):
    with open(path, "a") as file:
        print(*{name.partition(".")[0] for name in set(sys.modules) - before}, file=file)

atexit.register(note)
"""


class Requirements(Record):
    """What a script needs. A sandbox says this, and it goes in the script's header, so its form is checked."""

    python: Annotated[str, StringConstraints(pattern=r"^\d+\.\d+$")]
    packages: tuple[Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]+==[\w.!-]+$")], ...]


@dataclass(frozen=True)
class Trial:
    """What came of one run of a script. `error` is the end of what it printed, if it failed."""

    error: str | None
    printed: str
    outputs: dict[str, Verdict]
    requirements: Requirements


@dataclass(frozen=True)
class Trials:
    """Runs scripts as their reader would: from another folder, with the inputs as arguments.

    `stored` are the files that go beside a script, and `installs` the pip commands that the run made.
    """

    bundle: RunBundle
    provider: CodeExecToolProvider
    input_files: StrPath | Iterable[StrPath] | None
    inputs: Mapping[str, str]
    stored: Mapping[str, bytes]
    installs: Sequence[str]
    timeout: float

    async def run(self, script: str) -> Trial:
        with tempfile.TemporaryDirectory(prefix="roundpen-script-") as outputs:
            io = SameInputs(self.provider, self.bundle, self.input_files, outputs)
            async with io.open() as opened:
                assert opened.sandbox
                for turns in sorted(io.by_turn):
                    await io.upload_later(turns, opened.sandbox)
                return await self._run_in(opened.sandbox, script, outputs)

    async def _run_in(self, sandbox: Sandbox, script: str, outputs: str) -> Trial:
        folder = f"{sandbox.workspace}/{FOLDER}"
        paths = {name: f"in/{number}/{given}" for number, (name, given) in enumerate(self.inputs.items())}
        python = await self._prepare(sandbox, script, paths)
        arguments = shlex.join(paths.values())
        watched = 'PYTHONPATH="$PWD/site${PYTHONPATH:+:$PYTHONPATH}"'
        ran = await sandbox.run_command(
            f"{watched} {python} script.py {arguments} -o out", cwd=folder, timeout=self.timeout
        )
        error = f"It did not end within {self.timeout:.0f} s." if ran.timed_out else None
        if ran.exit_code and not error:
            error = clip(ran.stderr.strip().rpartition("\n")[2], 500) or f"Exit code {ran.exit_code}."
        listed = await sandbox.run_command(
            f"{python} list_packages.py script.py site/modules.txt", cwd=folder
        )
        try:
            requirements = Requirements.model_validate(json.loads(listed.stdout))
        except ValueError:
            raise SandboxError(f"The script's packages could not be listed. {listed.stderr[-500:]}") from None
        saved = await sandbox.save_output_files(f"{FOLDER}/out", outputs)
        made = {file.source.removeprefix(f"{folder}/out/"): file.path for file in saved.files}
        verdicts = await anyio.to_thread.run_sync(compare_outputs, self.bundle, made)
        return Trial(error, ran.stdout, verdicts, requirements)

    async def _prepare(self, sandbox: Sandbox, script: str, inputs: Mapping[str, str]) -> str:
        """Lay the files out, move the inputs to these paths, and return the command for the kernel's Python."""
        for command in self.installs:
            await sandbox.run_command(command, timeout=self.timeout)
        contents = {
            "script.py": script.encode(),
            "list_packages.py": files(__package__).joinpath("list_packages.py").read_bytes(),
            "site/sitecustomize.py": SITE_CUSTOMIZE.encode(),
            "site/modules.txt": b"",
            **self.stored,
        }
        for name, content in contents.items():
            await sandbox.write_file_bytes(f"{FOLDER}/{name}", content)
        # Code that still looks for an input in the sandbox's workspace must fail here, as it would anywhere else.
        moves = {name: f"{FOLDER}/{path}" for name, path in inputs.items()}
        cell = await sandbox.run_python(
            f"import os, sys\nos.mkdir('{FOLDER}/out')\n"
            f"for move in {moves!r}.items():\n    os.renames(*move)\n"
            "print(sys.executable)"
        )
        if cell.error:
            raise SandboxError(f"The script's inputs could not be put in place. {cell.error[-500:]}")
        return shlex.quote(cell.stdout.strip())
