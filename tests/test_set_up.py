"""What `make` does before it installs anything, and how the tests stop where they cannot work."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Real but for `-m venv`, which would take seconds to install pip.
FIT = f"""#!/bin/sh
[ "$1" = -m ] || exec {sys.executable} "$@"
mkdir -p "$3/bin"; ln -s "$0" "$3/bin/python"; : >"$3/bin/pip3"; echo "$0" >"$3/pyvenv.cfg"
"""
TOO_OLD = f"""#!/bin/sh
exec {sys.executable} -c "import sys; sys.version_info = (3, 9); exec(sys.argv[1])" "$2"
"""


@pytest.fixture
def make_venv(tmp_path):
    (path := tmp_path / "bin").mkdir()
    for name in ("mkdir", "ln", "ls", "rm"):
        (path / name).symlink_to(shutil.which(name))

    def run(pythons, folder=".venv", **env):
        for name, script in pythons.items():
            (path / name).write_text(script)
            (path / name).chmod(0o755)
        command = [ROOT / "scripts/make-venv", folder]
        return subprocess.run(
            command, cwd=tmp_path, env={"PATH": path, **env}, capture_output=True, text=True
        )

    return run


def test_a_fit_python_is_found_and_its_environment_kept(make_venv, tmp_path):
    assert make_venv({"python3": TOO_OLD, "python3.12": FIT}).returncode == 0
    assert make_venv({"python3": FIT}).stderr == ""
    assert (tmp_path / ".venv/pyvenv.cfg").read_text() == f"{tmp_path}/bin/python3.12\n"


def test_without_a_fit_python_one_is_asked_for(make_venv, tmp_path):
    assert "needs Python 3.11 or later" in make_venv({"python3": TOO_OLD}).stderr
    assert "PYTHON=python3 is not" in make_venv({"python3.12": FIT}, PYTHON="python3").stderr
    assert not (tmp_path / ".venv").exists()


def test_a_folder_that_is_no_environment_is_left_alone(make_venv, tmp_path):
    (tmp_path / ".venv/mine").mkdir(parents=True)
    assert "is not a virtual environment" in make_venv({"python3": FIT}).stderr
    assert (tmp_path / ".venv/mine").exists()


def test_a_stale_environment_is_replaced(make_venv, tmp_path):
    make_venv({"python3": FIT})
    (tmp_path / ".venv/.dev").touch()
    assert "Replacing" in make_venv({"python3": TOO_OLD, "python3.12": FIT}).stderr
    assert not (tmp_path / ".venv/.dev").exists()


def test_an_environment_of_the_users_own_is_never_replaced(make_venv, tmp_path):
    make_venv({"python3": FIT}, "mine")
    (tmp_path / "mine/work").touch()
    assert "Remove it" in make_venv({"python3": TOO_OLD, "python3.12": FIT}, "mine").stderr
    assert (tmp_path / "mine/work").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="Starting an engine needs root.")
@pytest.mark.parametrize(("owner", "words"), [(0, "did not make"), (65534, "another user")])
def test_an_engine_starts_in_no_folder_of_someone_elses(tmp_path, owner, words):
    (mine := tmp_path / "local-user/mine").mkdir(parents=True)
    os.chown(tmp_path, owner, -1)
    env = os.environ | {"PLATFORM_STATE": str(tmp_path), "PLATFORM_TOOLS": str(tmp_path / "tools")}
    command = [ROOT / "scripts/platforms/run", "with", "local-user", "true"]
    assert words in subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert mine.exists()


def test_without_bubblewrap_the_tests_stop_at_once_with_the_reason(tmp_path):
    command = [sys.executable, "-m", "pytest", "tests/backends/test_local.py"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    ended = subprocess.run(
        command, cwd=ROOT, env=env | {"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (pytest.ExitCode.USAGE_ERROR, "")
    assert "needs bubblewrap" in ended.stderr
