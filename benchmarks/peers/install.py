"""The peers' own environment and image, made once and kept in the user's cache."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PINS = HERE / "requirements.txt"  # from `uv pip compile --python-version 3.12 requirements.in`
IMAGE = "roundpen-peers"


def output_of(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout.strip()


def environment(pins):
    """The Python of an environment that has just these packages."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    venv = cache / "roundpen" / f"peers-{hashlib.sha256(pins.read_bytes()).hexdigest()[:12]}" / "venv"
    if not (venv / "complete").exists():
        print(f"Installing the peers in {venv}", file=sys.stderr)
        output_of(find_python(), "-m", "venv", "--clear", venv)
        output_of(venv / "bin/python", "-m", "pip", "install", "--no-deps", "--requirement", pins)
        (venv / "complete").touch()
    return venv / "bin/python"


def install():
    """Build `IMAGE`, and return the Python that has the peers."""
    output_of("docker", "image", "inspect", "roundpen-data")  # or the build would try to pull it
    python = environment(PINS)
    context = python.parents[2] / "image"
    if not (context / "Dockerfile").exists():
        version = output_of("docker", "run", "--rm", "--network=none", "roundpen-data", "python", "-V")
        for_the_image = ["--only-binary=:all:", "--python-version", version.split()[1], "--constraint", PINS]
        output_of(python, "-m", "pip", "download", *for_the_image, "--dest", context / "wheels", "swe-rex")
    shutil.copy(HERE / "Dockerfile", context)
    output_of("docker", "build", "--quiet", "--network=none", "--tag", IMAGE, context)
    return python


def find_python():
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for python in filter(None, [shutil.which("python3.12"), *pyenv.glob("versions/3.12*/bin/python")]):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:  # a shim may lead nowhere
            return python
    raise SystemExit("The peers need Python 3.12. Put python3.12 on the PATH.")
