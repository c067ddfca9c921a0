"""Running the `roundpen` command as a user does: in a process of its own."""

import os
import subprocess
import sys


def start(*arguments, cwd, env=None, **options):
    clean = {
        name: value
        for name, value in os.environ.items()
        if not name.endswith(("_API_KEY", "_MODEL", "_BASE_URL"))
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "roundpen", *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=clean | (env or {}), text=True, **pipes | options)


def roundpen(*arguments, **options):
    with start(*arguments, **options) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
