"""Most tests open a local sandbox. Where there is none, say why once, before they fail one by one."""

import os
from pathlib import Path

import pytest

from roundpen.backends.local.bubblewrap import local_problem

HOST_TESTS = Path(__file__).parents[1] / "host"


def pytest_configure(config):
    if hasattr(config, "workerinput") or config.option.collectonly or "ROUNDPEN_PLATFORM" in os.environ:
        return
    paths = [Path(each.partition("::")[0]).resolve() for each in config.args]
    if not all(path.is_relative_to(HOST_TESTS) for path in paths) and (problem := local_problem()):
        raise pytest.UsageError(f"{problem}\nOnly the tests in tests/host run without the local sandbox.")
