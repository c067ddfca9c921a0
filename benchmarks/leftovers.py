"""What this process has left behind, told apart from whatever else runs on the machine."""

import asyncio
import gc
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import anyio
import psutil

LABEL = "roundpen.benchmark"
SETTLING = 15


def docker_cli(*arguments, check=True):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True, check=check).stdout.split()


class Leftovers(ExitStack):
    """Ours is what has `name` in its label, command line or environment, or lies in our own TMPDIR."""

    def __init__(self, name, *, on_docker):
        super().__init__()
        self.name, self.on_docker, self.cgroups = name, on_docker, set()

    def __enter__(self):
        self.temporary = self.enter_context(tempfile.TemporaryDirectory(prefix=self.name))
        os.chmod(self.temporary, 0o1777)
        self.enter_context(patch.dict(os.environ, TMPDIR=self.temporary))
        self.enter_context(patch.object(tempfile, "tempdir", self.temporary))
        self.warnings = self.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", ResourceWarning)
        self.threads = set(threading.enumerate())
        sys.addaudithook(self._note_cgroup)
        return self

    def _note_cgroup(self, event, arguments):
        if event == "os.mkdir" and str(arguments[0]).startswith("/sys/fs/cgroup/"):
            self.cgroups.add(str(arguments[0]))

    def start(self):
        self.descriptors = _descriptors()

    async def while_the_loop_runs(self):
        """The end of the loop would tidy some of these away, and a server's loop never ends."""
        for _ in range(SETTLING):
            if not (left := list(self._find())):
                break
            await anyio.sleep(1)
        return left

    def after_the_loop(self):
        """Only now are the idle threads of its pools let go."""
        gc.collect()
        for thread in set(threading.enumerate()) - self.threads:
            thread.join(SETTLING)
            if thread.is_alive():
                yield f"thread left: {thread}"
        yield from (f"warning: {each.message}" for each in self.warnings)

    def _find(self):
        found = {
            "task": asyncio.all_tasks() - {asyncio.current_task()},
            "descriptor": _descriptors() - self.descriptors,
            "process": self._processes(),
            "cgroup": filter(os.path.exists, self.cgroups),
            "temporary file": os.listdir(self.temporary),
        }
        if self.on_docker:
            ours = "--quiet", f"--filter=label={LABEL}={self.name}"
            found["container"] = docker_cli("ps", "--all", *ours)
            found["volume"] = docker_cli("volume", "ls", *ours)
        return (f"{kind} left: {each}" for kind, left in found.items() for each in left)

    def _processes(self):
        marked = {
            process
            for process in psutil.process_iter(["cmdline", "environ"])
            if self.name in str(process.info)
        }
        return (marked | set(psutil.Process().children(recursive=True))) - {psutil.Process()}


def _descriptors():
    return {
        (path.name, os.readlink(path)) for path in list(Path("/proc/self/fd").iterdir()) if path.is_symlink()
    }
