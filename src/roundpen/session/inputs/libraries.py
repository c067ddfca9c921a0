"""The versions of the sandbox's libraries."""

import re

from roundpen.sandbox.sandbox import Sandbox

#: The distribution of each module whose own name is different.
DISTRIBUTIONS = {"sklearn": "scikit_learn", "PIL": "pillow", "docx": "python_docx", "pptx": "python_pptx"}
TIMEOUT = 10.0
# Listing the folders spares every session the import of `importlib.metadata`.
_PROGRAM = """import os, sys
for folder in filter(os.path.isdir, sys.path[1:]):
    print(*(name for name in os.listdir(folder) if name.endswith(".dist-info")))
"""


async def installed_versions(sandbox: Sandbox) -> dict[str, str]:
    """The major and minor version of each distribution, by its name in lower case."""
    try:
        result = await sandbox.run_command("python3 -B -", input=_PROGRAM, cwd="/", timeout=TIMEOUT)
    except OSError:  # the prompt can do without them
        return {}
    found = re.findall(r"(\w+)-(\d{1,8}(?:\.\d{1,8})?)\S*\.dist-info", result.stdout)
    return {name.lower(): version for name, version in reversed(found)}  # the first on the path is imported


def with_version(module: str, versions: dict[str, str]) -> str:
    return f"{module} {versions.get(DISTRIBUTIONS.get(module, module.lower()), '')}".strip()
