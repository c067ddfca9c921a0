"""Pulling and building. Pulls go to a stand-in that never passes them on."""

import asyncio
import logging
import os
import secrets
import time

import pytest

from roundpen import DockerCodeExecToolProvider, SandboxStartError, SetupError
from roundpen.backends.docker.context import Build, BuildContext
from tests.support import docker_proxy
from tests.support.docker import base_image, data_image, engine

needs_docker = pytest.mark.docker
proxy = docker_proxy.proxy


@pytest.fixture
def missing():
    return f"roundpen-test:missing-{secrets.token_hex(4)}"


@needs_docker
async def test_a_missing_image_is_pulled_once_for_twenty_sessions_with_progress(proxy, missing, caplog):
    caplog.set_level(logging.INFO, "roundpen")
    ids = await asyncio.gather(*(DockerCodeExecToolProvider(missing).prepare() for _ in range(20)))
    assert proxy.pulled == [missing]
    assert set(ids) == {await DockerCodeExecToolProvider(base_image()).prepare()}
    assert f"Pulling {missing}: 1.0 MiB of 4.0 MiB" in caplog.messages


@needs_docker
async def test_a_failed_pull_gives_the_registrys_reason_as_plain_text(proxy, missing):
    proxy.pull_error = "toomanyrequests\x1b[2J"
    with pytest.raises(SandboxStartError, match=rf"could not pull {missing}: toomanyrequests\\x1b"):
        await DockerCodeExecToolProvider(missing).prepare()


@needs_docker
async def test_a_dockerfile_is_built_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "roundpen")
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image()}\nARG WORD\nENV WORD=$WORD\nCOPY a /a\n")
    (tmp_path / "a").write_text(token := secrets.token_hex(4))
    provider = DockerCodeExecToolProvider(dockerfile=tmp_path, build_args={"WORD": "given"})
    (image,) = set(await asyncio.gather(*(provider.prepare() for _ in range(5))))
    try:
        async with provider.open() as sandbox:
            assert (await sandbox.run_command("echo $WORD $(cat /a)")).stdout == f"given {token}\n"
    finally:
        with engine() as client:
            client.api.remove_image(image)
    assert sum(message.startswith("[2/2] COPY") for message in caplog.messages) == 1


def test_the_cache_key_follows_content_and_nothing_else(tmp_path):
    def digest(**build_args):
        return BuildContext.read(Build(tmp_path, args=tuple(build_args.items()))).digest()

    (tmp_path / "Dockerfile").write_text("FROM scratch\n")
    (tmp_path / ".dockerignore").write_text("*.log\r\n# note\r\nDockerfile\r\n", encoding="utf-8-sig")
    (tmp_path / "a").write_text("1")
    digests = [digest(), digest(A="1")]
    os.utime(tmp_path / "a", (0, 0))
    (tmp_path / "run.log").touch()
    assert digest() == digests[0]
    for change in (
        lambda: (tmp_path / "a").write_text("2"),
        lambda: (tmp_path / "a").chmod(0o755),
        lambda: (tmp_path / "a").rename(tmp_path / "b"),
        lambda: (tmp_path / "Dockerfile").write_text("FROM other\n"),
        lambda: os.mkfifo(tmp_path / "pipe"),
    ):
        change()
        digests.append(digest())
    assert len(set(digests)) == len(digests)


def test_a_missing_dockerfile_is_named(tmp_path):
    with pytest.raises(SetupError, match=f"no Dockerfile at {tmp_path}/Dockerfile"):
        BuildContext.read(Build.of(tmp_path))


@needs_docker
async def test_a_failed_build_shows_its_last_output(tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image()}\nRUN echo $((6 * 7)) missing >&2; false\n")
    with pytest.raises(SandboxStartError, match=r"(?s)could not build.*exit code: 1.*\n  42 missing"):
        await DockerCodeExecToolProvider(dockerfile=tmp_path).prepare()


@needs_docker
async def test_a_build_that_takes_too_long_is_stopped_on_the_engine(tmp_path):
    command = f"sleep 300 {secrets.randbelow(10**6)}e-9"
    (tmp_path / "Dockerfile").write_text(f"FROM {base_image()}\nRUN {command}\n")
    with pytest.raises(SandboxStartError, match=r"in 2 s\. Raise build_timeout"):
        await DockerCodeExecToolProvider(dockerfile=tmp_path, build_timeout=2).prepare()
    deadline = time.monotonic() + 30
    with engine() as client:
        while any(command in container["Command"] for container in client.api.containers(all=True)):
            assert time.monotonic() < deadline
            time.sleep(0.1)


@needs_docker
async def test_the_minimal_image_is_built_on_first_use_for_a_user_who_can_install_packages():
    base_image()
    async with DockerCodeExecToolProvider("roundpen-minimal").open() as sandbox:
        code = "import os, pip, site; os.getuid(), os.access(site.getsitepackages()[0], os.W_OK)"
        assert (await sandbox.run_python(code)).value == "(1000, True)"
        assert (await sandbox.run_command("grep -c '^Uid:.1000' /proc/1/status")).stdout == "1\n"


@needs_docker
async def test_the_default_image_has_the_data_libraries_and_a_font_cache():
    data_image()
    async with DockerCodeExecToolProvider().open() as sandbox:
        assert (await sandbox.run_command("ls ~/.cache/matplotlib/fontlist*")).exit_code == 0
        cell = await sandbox.run_python(
            "import matplotlib, numpy, openpyxl, pandas, pyarrow, scipy, sklearn, statsmodels\n"
            "pandas.Series([1, 2]).plot();"
        )
        assert (cell.error, len(cell.images)) == (None, 1)
