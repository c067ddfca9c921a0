import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from roundpen import SandboxStartError, SetupError
from tests.support.docker import base_image

EXAMPLE = Path(__file__).parents[2] / "examples/custom_backend.py"


def run_example(*prefix):
    return subprocess.check_output([sys.executable, EXAMPLE, *prefix], text=True)


@pytest.fixture(scope="module")
def backend():
    return runpy.run_path(EXAMPLE)["CommandBackend"]


def test_a_command_that_joins_its_arguments_and_prints_a_banner_works_as_ssh_does(tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text('#!/bin/sh\necho "Welcome to $1"; shift; exec sh -c "$*"')
    ssh.chmod(0o755)
    assert run_example(ssh, "build-box") == "3 lines\nsum: 12\n"


@pytest.mark.docker
def test_a_command_that_passes_its_arguments_on_works():
    prefix = [
        "docker",
        "run",
        "--rm",
        "-i",
        "--pull=never",
        "--network=none",
        "--log-driver=none",
        base_image(),
    ]
    assert run_example(*prefix) == "3 lines\nsum: 12\n"


def test_what_the_command_cannot_enforce_is_refused(backend):
    with pytest.raises(SetupError, match="cannot enforce network='none'"):
        backend(prefix=["env"], network="none")


async def test_a_command_that_fails_is_quoted_in_the_error(backend):
    with pytest.raises(SandboxStartError, match=r"no such pod \(exit status 1\)"):
        async with backend(prefix=["sh", "-c", "echo no such pod >&2; exit 1"]).open():
            pass
