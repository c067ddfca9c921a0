"""The versions of the sandbox's libraries."""

import re
from collections.abc import Sequence

#: The distribution of each module whose own name is different.
DISTRIBUTIONS = {"sklearn": "scikit_learn", "PIL": "pillow", "docx": "python_docx", "pptx": "python_pptx"}


def versions_in(folders: Sequence[str]) -> dict[str, str]:
    """The major and minor version of each distribution, by its name in lower case, from its `.dist-info` folder."""
    found = re.findall(r"(\w{1,100})-(\d{1,8}(?:\.\d{1,8})?)", " ".join(folders))
    return {name.lower(): version for name, version in reversed(found)}  # the first on the path is imported


def with_version(module: str, versions: dict[str, str]) -> str:
    return f"{module} {versions.get(DISTRIBUTIONS.get(module, module.lower()), '')}".strip()
