"""The first program in a container. It checks the isolation, gives pip a place to write, and becomes the guest.

Where a site's apptainer.conf forbids an option, Apptainer at most warns, and goes on without it. This file runs on
the image's Python, 3.8 or later, with a `Request` as JSON and then the guest's options as its arguments.
"""

from __future__ import annotations

import json
import os
import re
import site
import sys
import venv
from pathlib import Path
from typing import TypedDict

PACKAGES = Path("/tmp/.packages")
PYTHON = f"{PACKAGES}/bin/python3"
#: What Apptainer sets for itself, with paths of the host.
OWN_VARIABLES = ("APPTAINER_", "SINGULARITY_", "PS1", "PROMPT_COMMAND")


class Request(TypedDict):
    #: The host's namespaces, by kind, which the container must not be in.
    namespaces: dict[str, str]
    #: The inode of what has to be mounted at each path.
    inodes: dict[str, int]
    read_only: list[str]


def check(request: Request) -> None:
    for kind, hosts in request["namespaces"].items():
        if os.readlink(f"/proc/self/ns/{kind}") == hosts:
            sys.exit(f"Apptainer gave the container no {kind} namespace. Ask for it in apptainer.conf.")
    for path, inode in request["inodes"].items():
        if not os.path.exists(path) or os.stat(path).st_ino != inode:
            sys.exit(f"Apptainer did not mount {path}. It needs 'user bind control = yes' in apptainer.conf.")
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        path = os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), line.split()[4]))
        is_covered = any(f"{path}/".startswith(f"{top}/") for top in request["read_only"])
        if is_covered and os.path.exists(path) and not os.statvfs(path).f_flag & os.ST_RDONLY:
            sys.exit(f"Apptainer left {path} writable. If it is a file system of its own, add it to mounts.")


def add_environment() -> None:
    """Put a virtual environment in front of the image's packages, which are read-only."""
    venv.create(PACKAGES, symlinks=True)
    own = next(PACKAGES.glob("lib/*/site-packages"))
    (own / "image.pth").write_text(f"import site; list(map(site.addsitedir, {site.getsitepackages()!a}))\n")
    for name in ("pip", "pip3"):
        (PACKAGES / "bin" / name).write_text(f'#!/bin/sh\nexec {PYTHON} -m pip "$@"\n')
        (PACKAGES / "bin" / name).chmod(0o755)


def main() -> None:
    check(json.loads(sys.argv[1]))
    add_environment()
    env = {name: value for name, value in os.environ.items() if not name.startswith(OWN_VARIABLES)}
    env.update(HOME="/tmp", PATH=f"{PACKAGES}/bin:{env['PATH']}")
    if env.get("LANG") == "C":  # Apptainer's default, where the image has none
        del env["LANG"]
    os.execve(PYTHON, [PYTHON, *sys.argv[2:]], env)


if __name__ == "__main__":
    main()
