"""Interpreters other than the one that runs the tests."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@functools.cache
def find_python(minor):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [*pyenv.glob(f"versions/3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")]
    working = (
        each
        for each in filter(None, candidates)
        if not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    return next(working, None)


def other_python():
    """The oldest that the guest supports, of those that are here."""
    others = (find_python(minor) for minor in range(8, 16) if minor != sys.version_info.minor)
    return next(filter(None, others), None) or pytest.skip("This needs a second version of Python.")
