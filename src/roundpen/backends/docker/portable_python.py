"""Runs in an image that has Python, and copies it to where any Linux image can run it from.

The copy brings its own C library and loader, so it asks nothing of the other image but `/bin/sh`.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

LEFT_OUT = ("site-packages", "dist-packages", "test", "idlelib", "config-*", "sitecustomize.py")
WRAPPER = """#!/bin/sh
exec {home}/lib/{loader} --inhibit-cache --library-path {home}/lib \\
    --argv0 {home}/bin/python3 {home}/bin/real "$@"
"""


def make_portable(home: Path) -> None:
    draft = Path(tempfile.mkdtemp(dir=home.parent))
    draft.chmod(0o755)
    stdlib = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(stdlib, draft / "lib" / stdlib.name, ignore=shutil.ignore_patterns(*LEFT_OUT))
    python = os.path.realpath(sys.executable)
    linked = subprocess.run(["ldd", python, *stdlib.glob("lib-dynload/*.so")], capture_output=True, text=True)
    libraries = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked.stdout)}
    for library in libraries:
        shutil.copy(library, draft / "lib")
    loader = next(library.name for library in libraries if library.name.startswith("ld"))
    (draft / "bin").mkdir()
    shutil.copy(python, draft / "bin/real")
    (draft / "bin/python3").write_text(WRAPPER.format(home=home, loader=loader))
    (draft / "bin/python3").chmod(0o755)
    try:
        draft.rename(home)  # so that no sandbox sees half of it
    except OSError:  # another machine that uses this engine came first
        shutil.rmtree(draft)
    subprocess.run([home / "bin/python3", "-I", "-c", "import ctypes, select"], check=True)
    print("lent")


if __name__ == "__main__":
    make_portable(Path(sys.argv[1]))
