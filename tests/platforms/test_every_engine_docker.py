"""What has to hold on every engine that speaks Docker's API."""

import os

import pytest

from roundpen import DockerCodeExecToolProvider, SetupError
from roundpen.backends.docker.compose.limits import check_other_services
from roundpen.backends.docker.engine import open_engine
from tests.backends.test_docker_buildkit import HEREDOCS
from tests.support.cli import roundpen

ENGINE = os.environ["ROUNDPEN_PLATFORM"]
IS_ROOTLESS = ENGINE in ("podman", "rootless-docker")


@pytest.fixture(autouse=True)
def speaks_dockers_api(engine):
    if not isinstance(engine.provider(), DockerCodeExecToolProvider):
        pytest.skip("for the Docker backend")


async def test_heredocs_are_built(engine, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM roundpen-base:local\n{HEREDOCS}")
    async with engine.provider(image=None, dockerfile=tmp_path).open() as sandbox:
        assert (await sandbox.run_command("cat /a /b /c")).stdout == "a\nb\nc\n"


def test_the_doctor_names_the_engine_and_what_enforces_each_limit(tmp_path):
    done = roundpen("doctor", cwd=tmp_path, env={"DOCKER_HOST": os.environ["DOCKER_HOST"]})
    said = " ".join(done.stdout.split()).partition("ok Docker ")[2].partition("E2B")[0]
    assert said.startswith("Podman " if ENGINE == "podman" else "Docker ")
    assert (", rootless," if IS_ROOTLESS else ", as root,") in said
    unheld = "Limits: memory_mb: watchdog, max_processes: watchdog, cpus: not available."
    assert unheld in said if IS_ROOTLESS else said.count(": cgroup v") == 3


@pytest.mark.skipif(not IS_ROOTLESS, reason="for rootless engines")
@pytest.mark.parametrize(("limit", "refused"), [("mem_limit", "the memory limit"), ("cpus", "cpus=1")])
async def test_a_limit_on_another_compose_service_is_refused(engine, limit, refused):
    config = {"services": {"main": {}, "db": {limit: 1}}}
    async with open_engine() as api:
        with pytest.raises(SetupError, match=f"cannot enforce {refused}"):
            await check_other_services(api, config, "main", engine.provider())
