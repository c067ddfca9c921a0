"""Runs in a sandbox's Python, 3.8 or later, and prints what decides which wheels suit it.

Its arguments are more folders in which to look for installed packages.
"""

from __future__ import annotations

import json
import os
import platform
import sys
import sysconfig
from importlib import metadata
from typing import Any


def distributions(path: list[str]) -> list[dict[str, Any]]:
    """Describe the packages in some folders or wheels, in the order in which Python finds them."""
    found = []
    for each in metadata.distributions(path=path):
        try:
            fields: Any = each.metadata
        except (OSError, ValueError, TypeError):  # what a failed install left behind
            continue
        if fields and fields.get("Name") and fields.get("Version"):
            found.append(
                {
                    "name": fields["Name"],
                    "version": fields["Version"],
                    "requires": each.requires or [],
                    "extras": fields.get_all("Provides-Extra") or [],
                    "modules": _modules(each),
                }
            )
    return found


def _modules(distribution: metadata.Distribution) -> list[str]:
    """The names to import. A namespace package, which several distributions share, is given with its next part."""
    modules = set()
    for line in (distribution.read_text("RECORD") or "").splitlines():
        parts = line.partition(",")[0].split("/")
        if len(parts) == 1 and parts[0].endswith((".py", ".so")):
            modules.add(parts[0].partition(".")[0])
        elif len(parts) <= 3 and parts[-1] == "__init__.py" and all(map(str.isidentifier, parts[:-1])):
            modules.add(".".join(parts[:-1]))
    return sorted(name for name in modules if name.rpartition(".")[0] not in modules)


def _markers() -> dict[str, str]:
    """The values that a requirement's environment markers (PEP 508) are compared with."""
    return {
        "implementation_name": sys.implementation.name,
        "implementation_version": ".".join(map(str, sys.implementation.version[:3])),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_system": platform.system(),
        "python_full_version": platform.python_version().rstrip("+"),
        "python_version": ".".join(map(str, sys.version_info[:2])),
        "sys_platform": sys.platform,
    }


def _platforms() -> list[str]:
    """The platform tags of the wheels that run here, best first."""
    machine = platform.machine()
    if sys.platform == "darwin":  # pip adds the older versions itself
        return ["_".join(["macosx", *platform.mac_ver()[0].split(".")[:2], machine])]
    library, version = platform.libc_ver()
    if library != "glibc":
        return [f"musllinux_1_2_{machine}", f"musllinux_1_1_{machine}", f"linux_{machine}"]
    names = [f"manylinux_2_{minor}" for minor in range(int(version.split(".")[1]), 4, -1)]
    return [f"{name}_{machine}" for name in (*names, "manylinux2014", "linux")]


def _abi() -> str:
    name, version, *more = sysconfig.get_config_var("SOABI").split("-")
    return f"cp{version}" if name == "cpython" else "_".join([name, version, *more[:1]])


if __name__ == "__main__":
    site = sysconfig.get_path("purelib")
    owner = os.stat(site if os.path.exists(site) else sys.prefix)
    facts = {
        "executable": sys.executable,
        "owner": f"{owner.st_uid}:{owner.st_gid}",
        "markers": _markers(),
        "platforms": _platforms(),
        "abi": _abi(),
        "distributions": distributions([*sys.argv[1:], *filter(None, sys.path)]),
    }
    print("\n" + json.dumps(facts))
