"""Finding the parts of a Python environment that a sandbox has to see, and no more of the host than those."""

import json
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath

# A prefix may be a project's folder or a home, so it is never shown whole.
PARTS = ("bin", "lib", "lib64", "include", "pyvenv.cfg")
CONDA_PARTS = ("etc", "share", "ssl")
PROBE = (
    "import json,os,site,sys;print(json.dumps([sys.version_info[:2],sys.executable,os.path.dirname(os.__file__),"
    "site.getsitepackages(),sys.prefix,sys.base_prefix]))"
)


@dataclass(frozen=True)
class Interpreter:
    executable: str
    prefixes: tuple[str, ...]
    #: As in lib/python3.12.
    lib_name: str
    sites: tuple[str, ...]
    user_site: str | None = None

    @classmethod
    def find(cls, python: StrPath | None) -> "Interpreter":
        """Our own Python, or the one that a name, a path or an environment's folder stands for."""
        if python is None:
            user_site = site.getusersitepackages()
            return cls(
                sys.executable,
                (sys.prefix, sys.base_prefix),
                os.path.basename(os.path.dirname(os.__file__)),
                tuple(site.getsitepackages()),
                user_site if user_site in sys.path else None,
            )
        path = os.path.expanduser(python)
        program = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
        if program is None:
            raise SetupError(f"python={os.fspath(python)!r} is neither a program nor a virtual environment.")
        try:
            answer = subprocess.run([program, "-I", "-c", PROBE], capture_output=True, check=True, timeout=60)
            version, executable, stdlib, sites, *prefixes = json.loads(answer.stdout)
        except (subprocess.SubprocessError, OSError, ValueError):
            version = [0]
        if version < [3, 8]:
            raise SetupError(f"{program} is not a working Python 3.8 or later.")
        return cls(executable, tuple(prefixes), os.path.basename(stdlib), tuple(sites))

    def paths(self) -> list[str]:
        """The files and folders to show."""
        real = {os.path.realpath(prefix) for prefix in self.prefixes}
        homes = (os.path.dirname(os.path.dirname(link)) for link in self.links())
        aliases = {home for home in homes if os.path.realpath(home) in real}
        paths = [self.user_site] if self.user_site else []
        for prefix in sorted({*self.prefixes, *real, *aliases}):
            is_conda = os.path.isdir(os.path.join(prefix, "conda-meta"))
            paths += [os.path.join(prefix, part) for part in PARTS + CONDA_PARTS * is_conda]
        return [path for path in paths if os.path.exists(path)]

    def links(self) -> Iterator[str]:
        """The executable, and each step from it to the real file."""
        path = self.executable
        yield path
        while os.path.islink(path):
            yield (path := os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path))))
