"""What is particular to Apptainer: SIF files, the user's variables and the site's configuration."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from roundpen import SandboxStartError
from roundpen.testing import SandboxConformance
from tests.platforms.apptainer import FOLDER, SIF, provider
from tests.support.waiting import until


class TestConformanceFromASifFile(SandboxConformance):
    isolated = True

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return provider(image=SIF)


@pytest.fixture
def configure_site(tmp_path, monkeypatch):
    """Put an `apptainer` first on the PATH whose apptainer.conf has other lines."""
    real = Path(shutil.which("apptainer"))

    def configure(*lines):
        text = (real.parent.parent / "etc/apptainer/apptainer.conf").read_text()
        for line in lines:
            text = re.sub(rf"(?m)^{line.partition('=')[0]}=.*", "", text) + f"\n{line}\n"
        (tmp_path / "apptainer.conf").write_text(text)
        (tmp_path / "apptainer").write_text(f'#!/bin/sh\nexec {real} --config {tmp_path}/apptainer.conf "$@"')
        (tmp_path / "apptainer").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return configure


async def test_neither_variables_nor_the_site_bring_in_anything(tmp_path, monkeypatch, configure_site):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/of-the-host").touch()
    monkeypatch.chdir(tmp_path / "shared")
    configure_site(f"bind path = {tmp_path}/shared:/srv", "mount hostfs = yes")
    for prefix in ("APPTAINER", "SINGULARITY"):
        monkeypatch.setenv(f"{prefix}_BIND", f"{tmp_path}/shared:/media")
        monkeypatch.setenv(f"{prefix}ENV_TOKEN", "of-the-host")
    monkeypatch.setenv("https_proxy", "of-the-host")
    async with provider().open() as sandbox:
        found = await sandbox.run_command(
            "find / -name of-the-host -not -path '/proc/*'; cat /etc/resolv.conf"
        )
        variables = (await sandbox.run_command("env")).stdout
    assert found.stdout == ""
    assert "/opt/venv/bin" in variables  # the image's own
    assert not re.search(f"of-the-host|APPTAINER|SINGULARITY|{FOLDER}", variables)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("allow pid ns = no", "no pid namespace"),
        ("allow ipc ns = no", "no ipc namespace"),
        ("user bind control = no", "did not mount /workspace"),
    ],
)
async def test_a_site_that_withholds_isolation_is_refused(configure_site, line, message):
    configure_site(line)
    with pytest.raises(SandboxStartError, match=message):
        async with provider().open():
            pass


async def test_a_mount_may_have_any_name_and_be_in_the_workspace(tmp_path):
    (file := tmp_path / 'a, "b":$c').write_text("rows")
    async with provider(mounts={file: "in/x,y:z"}).open() as sandbox:
        result = await sandbox.run_command("cat in/*; echo >in/x,y:z")
    assert result.stdout == "rows"
    assert "Read-only" in result.stderr


async def test_a_file_that_is_no_image_is_named(tmp_path):
    (tmp_path / "page.sif").write_text("<html>" * 1000)
    with pytest.raises(SandboxStartError, match=r"page\.sif.*format not recognized"):
        async with provider(image=tmp_path / "page.sif").open():
            pass


OWNER = """
import anyio, sys
from roundpen import ApptainerCodeExecToolProvider

async def main():
    async with ApptainerCodeExecToolProvider(sys.argv[1]).open() as sandbox:
        await sandbox.run_command("mkdir -p a/b; chmod 0 a; setsid sleep 300 &")
        print(flush=True)
        input()
anyio.run(main)
"""


@pytest.mark.parametrize("image", [FOLDER, SIF], ids=["folder", "sif"])
async def test_nothing_is_left_after_a_sigkill(tmp_path, image):
    import psutil

    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", OWNER, image], stdin=-1, stdout=-1, env=env) as owner:
        assert owner.stdout.readline()
        started = psutil.Process(owner.pid).children(recursive=True)
        assert any(tmp_path.iterdir())
        owner.kill()
    await until(lambda: not any(tmp_path.iterdir()), seconds=60)
    await until(lambda: not any(each.is_running() for each in started), seconds=60)
