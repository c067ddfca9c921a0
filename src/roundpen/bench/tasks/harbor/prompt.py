"""Tells the agent of a task's skills and MCP servers, in its prompt, so that any agent with a shell can use them."""

import glob
import posixpath
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from roundpen.bench.tasks.harbor.config import Environment, McpServer
from roundpen.core.errors import SetupError
from roundpen.core.text import printable
from roundpen.sandbox.sandbox import Sandbox
from roundpen.tools.skills import MAX_SKILL_BYTES, SKILL_FILE, parse_skill

SKILLS = "Skills. Before work that one of them covers, read its file. Its scripts are in the same folder."
SERVERS = "MCP servers. You can call their tools from the sandbox, over the Model Context Protocol."


async def full_prompt(
    instruction: str, environment: Environment, sandbox: Sandbox, warnings: list[str]
) -> str:
    sections = [instruction]
    if environment.skills_dir and (skills := await _list_skills(sandbox, environment.skills_dir, warnings)):
        sections.append("\n".join([SKILLS, *skills]))
    if environment.mcp_servers:
        sections.append("\n".join([SERVERS, *_list_servers(environment.mcp_servers)]))
    return "\n\n".join(sections)


async def _list_skills(sandbox: Sandbox, folder: str, warnings: list[str]) -> list[str]:
    try:
        listing = await sandbox.files.scan([posixpath.join(glob.escape(folder), "*", SKILL_FILE)])
    except FileNotFoundError:
        warnings.append(f"The task's skills_dir, {folder}, holds no NAME/SKILL.md.")
        return []
    lines = []
    for path, _ in listing:
        try:
            text = (await sandbox.read_file_bytes(path, max_bytes=MAX_SKILL_BYTES)).decode("utf-8-sig")
            skill = parse_skill(text.replace("\r\n", "\n"), Path(path).parent)
            lines.append(f"- {skill.name} ({path}): {skill.description}")
        except (SetupError, OSError, UnicodeDecodeError) as error:
            warnings.append(printable(f"The skill {path} is listed with no description. {error}"))
            lines.append(f"- {Path(path).parent.name} ({path})")
    return lines


def _list_servers(servers: Sequence[McpServer]) -> Iterator[str]:
    for server in servers:
        if server.transport == "stdio":
            yield f"- {server.name}: stdio, started by `{shlex.join([server.command or '', *server.args])}`"
        else:
            yield f"- {server.name}: {server.transport}, at {server.url}"
