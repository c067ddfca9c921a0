"""Skills: folders of instructions and scripts, which a model reads only when it needs them."""

import glob
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from roundpen.core.documents import parse_table, read_text
from roundpen.core.errors import SetupError, ToolError
from roundpen.core.record import Record
from roundpen.core.text import printable
from roundpen.tools.base import Tool, ToolContext, ToolProvider, ToolResult
from roundpen.tools.long_results import UncutResult

MAX_SKILL_BYTES = 2**17
MAX_DESCRIPTION = 1024
SKILL_FILE = "[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"
_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*(\n.*?\n)---[ \t]*(?:\n|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    body: str
    folder: Path


class Choice(Record):
    name: str


class Skills(ToolProvider):
    """Instructions and scripts that the model reads only when it needs them.

    The system prompt gets each skill's name and description, and the tool `read_skill` gives the rest. The folders
    are uploaded beside the workspace, so they are never among the outputs.

    Args:
        *paths: Each is a folder with a SKILL.md, or a folder of such folders.

    Raises:
        SetupError: A skill cannot be read, or two have the same name.
    """

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        self._skills: dict[str, Skill] = {}
        for file in (
            file for path in paths for file in _find(Path(os.path.abspath(os.path.expanduser(path))))
        ):
            try:
                skill = parse_skill(read_text(file, "skill", MAX_SKILL_BYTES), file.parent)
            except SetupError as error:
                raise SetupError(f"{file}: {error}") from error
            if (other := self._skills.setdefault(skill.name, skill)) != skill:
                raise SetupError(
                    f"{other.folder} and {skill.folder} are both named {skill.name!r}. Rename one."
                )
        if not self._skills:
            raise SetupError("Skills needs at least one folder.")

    def instructions(self) -> str:
        index = (f"- {skill.name}: {skill.description}" for skill in self._skills.values())
        return "\n".join(
            ["Skills. Before work that one of them covers, call read_skill with its name.", *index]
        )

    @asynccontextmanager
    async def open_tools(self, context: ToolContext) -> AsyncIterator[Sequence[Tool]]:
        texts = {name: skill.body for name, skill in self._skills.items()}
        if sandbox := context.sandbox:
            for number, skill in enumerate(self._skills.values(), 1):
                parent = f"{sandbox.scratch}/skills/{number}"
                try:
                    await sandbox.upload_files(skill.folder, dest_dir=parent)
                except OSError as error:
                    raise SetupError(f"Cannot copy {error.filename} of a skill: {error.strerror}.") from error
                texts[skill.name] = f"This skill's files are in {parent}/{skill.folder.name}\n\n{skill.body}"

        async def read_skill(choice: Choice) -> ToolResult:
            if choice.name not in texts:
                raise ToolError(
                    f"There is no skill {choice.name[:64]!r}. The skills are: {', '.join(texts)}."
                )
            return UncutResult(texts[choice.name])

        yield [Tool("read_skill", "Get a skill's instructions.", Choice, read_skill)]


def _find(path: Path) -> list[Path]:
    if path.is_file() and path.match(SKILL_FILE):
        return [path]
    if not path.is_dir():
        raise SetupError(f"{path} is not a folder. Give a folder with a SKILL.md, or a folder of those.")
    found = glob.glob(SKILL_FILE, root_dir=path) or glob.glob(f"*/{SKILL_FILE}", root_dir=path)
    if not found:
        raise SetupError(f"There is no SKILL.md in {path}, or in the folders directly inside it.")
    return [path / name for name in sorted(found)]


def parse_skill(text: str, folder: Path) -> Skill:
    """Read the text of the SKILL.md in `folder`."""
    if (front := _FRONT_MATTER.match(text)) is None:
        raise SetupError("It must start with its name: and description:, between two lines of ---.")
    facts = parse_table(front[1] + front[2], "YAML", "front matter")
    name, description = facts.get("name") or folder.name, facts.get("description")
    if not isinstance(description, str) or not description.strip():
        raise SetupError("Its front matter needs a description, which tells the model when to use the skill.")
    if not re.fullmatch(r"\w[\w .:-]{0,63}", str(name)):
        raise SetupError("A skill's name has at most 64 letters, digits, spaces, '.', ':', '_' and '-'.")
    if len(description := " ".join(description.split())) > MAX_DESCRIPTION:
        raise SetupError(
            f"A description can have {MAX_DESCRIPTION:,} characters. Move the rest into the body."
        )
    return Skill(str(name), printable(description), text[front.end() :].strip(), folder)
