import json
import subprocess
import sys

import pytest

from tests.support.docker import base_image


@pytest.fixture
def questions(tmp_path):
    """Writes a question set, one object to a line."""

    def write(*rows, name="set.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def harbor_task(tmp_path):
    """Writes a task's folder. Unless `image` says otherwise it runs on the base image, offline."""

    def write(name="task", *, toml="", environment="", test="pass", solve=None, image=base_image, files=()):
        environment = (f'docker_image = "{image()}"\n' if image else "") + environment
        if "network_mode" not in environment and "allow_internet" not in environment:
            environment = 'network_mode = "no-network"\n' + environment
        helpers = (
            "pass() { echo 1 >/logs/verifier/reward.txt; }; fail() { echo 0 >/logs/verifier/reward.txt; }"
        )
        contents = {
            "task.toml": f'{toml}\n[environment]\nworkdir = "/app"\n{environment}\n',
            "instruction.md": f"Do {name}.\n",
            "tests/test.sh": f"#!/bin/bash\n{helpers}\n{test}\n",
            **({"solution/solve.sh": f"#!/bin/bash\n{solve}\n"} if solve else {}),
            **dict(files),
        }
        for path, text in contents.items():
            (file := tmp_path / "tasks" / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        return tmp_path / "tasks" / name

    return write


@pytest.fixture
def roundpen(tmp_path):
    """Runs the command line. With `start=True` it gives the process instead of waiting for it."""

    def run(*arguments, start=False):
        command = [sys.executable, "-c", "from roundpen.cli import main; main()", *map(str, arguments)]
        if start:
            return subprocess.Popen(
                command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run
