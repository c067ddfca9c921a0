"""Runs in the sandbox after a trial, and prints the Python version and the packages that the script needs, as JSON.

Its arguments are the script, and a file with the top-level modules that the script's processes loaded. A package
is listed if the script imports it, or if it was loaded and no other package requires it, as pandas loads openpyxl.
"""

from __future__ import annotations

import ast
import json
import re
import sys
from importlib import metadata
from pathlib import Path


def main(script: str, loaded_modules: str) -> None:
    imported = imports_of(Path(script).read_text(encoding="utf-8"))
    used = imported | set(Path(loaded_modules).read_text(encoding="utf-8").split())
    used -= {*getattr(sys, "stdlib_module_names", ()), "sitecustomize"}
    packages: dict[str, str] = {}
    direct: set[str] = set()
    required: set[str] = set()
    for package in metadata.distributions() if used else ():
        modules = modules_of(package) & used
        if modules and (name := normalised(package.metadata["Name"])) not in packages:
            packages[name] = package.version.partition("+")[0]  # no index has a local version
            direct.update([name] if modules & imported else [])
            required.update(normalised(each) for each in package.requires or () if "extra ==" not in each)
    pins = [
        f"{name}=={version}" for name, version in packages.items() if name in direct or name not in required
    ]
    print(json.dumps({"python": "{}.{}".format(*sys.version_info), "packages": sorted(pins)}))


def imports_of(source: str) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names}


def modules_of(package: metadata.Distribution) -> set[str]:
    """Reading `package.files` would take seconds in a large environment."""
    record = re.findall(
        r"^(\w+)(?:/[^,]*\.(?:py|so)|\.py|\.[^/,]*so),", package.read_text("RECORD") or "", re.M
    )
    return {*record} or {*(package.read_text("top_level.txt") or "").split()}


def normalised(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


if __name__ == "__main__":
    main(*sys.argv[1:])
