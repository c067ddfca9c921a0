"""The engine and the images for tests marked `docker`. Nothing is pulled: images/build.sh makes the base."""

import functools
import hashlib
import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from roundpen import SetupError
from roundpen.backends.docker.compose.program import find_compose
from roundpen.backends.docker.engine import docker_problem

BASE = "roundpen-base:local"

_engine_problem = functools.cache(docker_problem)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and (problem := _engine_problem()):
        unavailable(problem)


def unavailable(reason):
    """Skip the test, or fail it where Docker is required."""
    if os.environ.get("ROUNDPEN_REQUIRE_DOCKER") == "1":
        pytest.fail(f"ROUNDPEN_REQUIRE_DOCKER is set, but: {reason}", pytrace=False)
    pytest.skip(reason)


@contextmanager
def engine():
    import docker

    with closing(docker.from_env()) as client:
        yield client


@functools.cache
def base_image():
    """Debian with Python and bash, as root. Shipped images are built on it from here on."""
    if not _exists(BASE):
        unavailable(f"The image {BASE} is missing. Make it, as root: images/build.sh --no-registry base")
    os.environ["ROUNDPEN_BASE_IMAGE"] = BASE
    return BASE


def needs_compose():
    try:
        find_compose()
    except SetupError as error:
        unavailable(str(error))


def non_root_image():
    """Runs as `app`, who has no way to make /workspace."""
    return derived_image("RUN useradd --create-home --uid 1234 app\nUSER app\nWORKDIR /home/app")


def entrypoint_image():
    """Its entrypoint prints, leaves /tmp/entered, and then runs its arguments."""
    script = 'echo hello; echo noise >&2; touch /tmp/entered; exec \\"$@\\"'
    return derived_image(f'ENTRYPOINT ["sh", "-c", "{script}", "entrypoint"]')


def no_python_image():
    """Nothing but a static busybox."""
    base_image()  # lends its Python
    if not (busybox := shutil.which("busybox")):
        unavailable("The image without Python needs a static busybox: apt-get install busybox-static")

    def build(client, tag):
        applets = subprocess.check_output([busybox, "--list"], text=True).split()
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(os.path.realpath(busybox), "bin/busybox")
            for name in {*applets} - {"busybox"}:
                link = tarfile.TarInfo(f"bin/{name}")
                link.type, link.linkname = tarfile.SYMTYPE, "busybox"
                tar.addfile(link)
        client.api.import_image_from_data(archive.getvalue(), *tag.split(":"))

    return _once("roundpen-test:busybox", build)


def derived_image(instructions):
    """The base with some more lines of Dockerfile."""
    dockerfile = f"FROM {base_image()}\n{instructions}\n".encode()

    def build(client, tag):
        client.images.build(fileobj=io.BytesIO(dockerfile), tag=tag, forcerm=True, network_mode="none")

    return _once(f"roundpen-test:{hashlib.sha256(dockerfile).hexdigest()[:12]}", build)


def data_image():
    """The default image. It takes minutes to build, so no test does that."""
    base_image()
    if not _exists("roundpen-data"):
        unavailable("The image roundpen-data is missing. Make it: images/build.sh --no-registry data")
    return "roundpen-data"


def _exists(tag):
    with engine() as client:
        return bool(client.api.images(tag))


def _once(tag, build):
    """Build an image unless it exists, with one test process at it at a time."""
    import fcntl  # not on Windows, where the host tests import this module too

    if not _exists(tag):
        with Path(tempfile.gettempdir(), f"roundpen-test-images-{os.getuid()}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _exists(tag):
                with engine() as client:
                    build(client, tag)
    return tag
