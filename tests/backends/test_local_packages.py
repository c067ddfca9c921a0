"""Installing packages. The only index is a folder that is served on loopback."""

import sys
import venv
import zipfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import roundpen
from roundpen import DockerCodeExecToolProvider, LocalCodeExecToolProvider, RoundpenWarning
from roundpen.testing.conformance.support import output_of, value_of
from tests.support.docker import base_image
from tests.support.web import fake_resolver, serving
from tests.support.wheels import make_wheel

# From 3.15 on, Python complains of an editable install whose source it cannot see.
SOURCE = str(Path(roundpen.__file__).parents[1])
EDITABLE = {SOURCE: SOURCE}


@pytest.fixture
def host(tmp_path):
    """An environment with no pip, which has version 1 of `old` and of `base`."""
    folder = tmp_path / "my env"
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    for name in ("old", "base"):
        with zipfile.ZipFile(make_wheel(tmp_path, name, "1")) as wheel:
            wheel.extractall(site)
    (site / "sitecustomize.py").write_text("whose = 'host'")
    return folder


def contents(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.lstat().st_mtime_ns for path in paths if not path.is_dir()}


async def test_a_wheel_is_installed_for_the_running_kernel_and_the_shell_and_only_there(tmp_path):
    provider = LocalCodeExecToolProvider(env={"PYTHONPATH": "/workspace/src"}, mounts=EDITABLE)
    async with provider.open() as sandbox, provider.open() as other:
        assert "ModuleNotFoundError" in (await sandbox.run_python("import fresh")).error
        await sandbox.upload_files(make_wheel(tmp_path, "fresh", "1", requires=["anyio"]))
        await output_of(sandbox, "pip install --no-index *.whl")
        assert await value_of(sandbox, "import fresh; fresh.version") == "'1'"
        assert (
            await output_of(sandbox, "fresh; PYTHONPATH=. python -c 'import fresh; fresh.main()'") == "1\n1\n"
        )
        assert "ModuleNotFoundError" in (await other.run_python("import fresh")).error
        await sandbox.run_python("import os, site, sys")
        code = "sys.prefix, any(os.access(p, os.W_OK) for p in (sys.prefix, *site.getsitepackages()))"
        assert await value_of(sandbox, code) == repr((sys.prefix, False))


@pytest.mark.parametrize("isolation", ["bubblewrap", "none"])
async def test_an_upgrade_hides_the_hosts_version_and_leaves_it_alone(host, tmp_path, isolation, recwarn):
    before = contents(host)
    async with LocalCodeExecToolProvider(python=host, isolation=isolation).open() as sandbox:
        await sandbox.upload_files(make_wheel(tmp_path, "old", "2", requires=["base"]))
        install = "[sys.executable, '-m', 'pip', 'install', '--no-index', 'old-2-py3-none-any.whl']"
        await value_of(sandbox, f"import subprocess, sys; subprocess.run({install}, check=True)")
        code = "import old, base, sitecustomize; old.version, base.version, sitecustomize.whose"
        assert await value_of(sandbox, code) == "('2', '1', 'host')"
        own = "python -m venv --without-pip own && own/bin/python -c 'import old'"
        assert "No module named 'old'" in (await sandbox.run_command(own)).stderr
    assert contents(host) == before
    assert [each.category for each in recwarn] == [RoundpenWarning] * (isolation == "none")


@pytest.mark.parametrize("backend", ["local", "no venv", pytest.param("docker", marks=pytest.mark.docker)])
async def test_pip_installs_from_an_allowed_index(backend, tmp_path, monkeypatch):
    class Index(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

    make_wheel(tmp_path / "top", "top", "1", requires=["under"])
    make_wheel(tmp_path / "under", "under", "3")
    fake_resolver(monkeypatch, {"index.test": ["127.0.0.2"]})
    network = ["index.test", "127.0.0.2"]
    if backend == "docker":
        base_image()
        provider = DockerCodeExecToolProvider("roundpen-minimal", network=network)
    else:
        python = f"{sys.base_prefix}/bin/python3" if backend == "no venv" else None
        provider = LocalCodeExecToolProvider(network=network, python=python, mounts=EDITABLE)
    with serving(Index, "127.0.0.2") as index:
        async with provider.open() as sandbox:
            await sandbox.run_python("import json")
            url = f"http://index.test:{index.server_port}/"
            install = f"python -m pip install --trusted-host index.test -i {url} top"
            await output_of(sandbox, install, timeout=300)
            assert await value_of(sandbox, "import top, under; under.version") == "'3'"
