"""A provider's `packages`. pip's only source is a folder of wheels that the tests build."""

import io
import os
import platform
import shutil
import socket
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from functools import partial
from pathlib import Path

import anyio
import pytest

from roundpen import (
    DockerCodeExecToolProvider,
    E2BCodeExecToolProvider,
    LocalCodeExecToolProvider,
    RoundpenWarning,
    SetupError,
    load_run,
    load_sandbox,
)
from roundpen.backends.shipped import shipped
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from roundpen.testing.conformance.support import output_of, value_of
from tests.support.docker import base_image, engine, no_python_image
from tests.support.docker_proxy import proxy  # noqa: F401
from tests.support.pythons import other_python
from tests.support.runs import agent_of, python, results_of
from tests.support.wheels import make_wheel

#: What the environments of these tests have from the start.
INSTALLED = [("base", "1", []), ("user", "1", ["base<3"])]


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """The folder that the user's pip configuration names."""
    folder = tmp_path / "index"
    folder.mkdir()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {folder}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def environment(folder, executable):
    subprocess.run([executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    for each in INSTALLED:
        with zipfile.ZipFile(make_wheel(folder, *each)) as wheel:
            wheel.extractall(site)
    return folder


@pytest.fixture
def local(tmp_path):
    return partial(LocalCodeExecToolProvider, python=environment(tmp_path / "my env", sys.executable))


@pytest.fixture
def docker(tmp_path):
    """Its image is new, so that no earlier test has added packages to it."""
    base_image()
    anyio.run(DockerCodeExecToolProvider("roundpen-minimal").prepare)
    context = tmp_path / "context"
    for each in INSTALLED:
        make_wheel(context, *each)
    (context / "Dockerfile").write_text(
        "FROM roundpen-minimal\nCOPY *.whl /wheels/\nRUN pip install --no-index /wheels/*.whl\n"
        f"LABEL roundpen.test={tmp_path}\n"
    )
    yield partial(DockerCodeExecToolProvider, dockerfile=context)
    with engine() as client:
        for image in client.api.images(filters={"label": f"roundpen.test={tmp_path}"}):
            client.api.remove_image(image["Id"], force=True)


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.docker)])
def backend(request):
    return request.getfixturevalue(request.param)


async def test_packages_are_installed_once_for_sessions_that_start_together(backend, index, caplog):
    make_wheel(index, "top", "1", ["under", "base"], module="summit")
    make_wheel(index, "top", "2")
    make_wheel(index, "under", "3")
    make_wheel(index, "base", "2")
    provider = backend(packages=["top==1", "user"])

    async def use():
        async with provider.open() as sandbox:
            code = "import summit, under, base; summit.version, under.version, base.version"
            assert await value_of(sandbox, code) == "('1', '3', '1')"
            assert await output_of(sandbox, "under; python -c 'import summit; summit.main()'") == "3\n1\n"
            assert (await sandbox.kernel.describe()).packages == ["summit", "user"]
            assert sandbox.details["packages"] == "top==1 under==3"

    with caplog.at_level("INFO", "roundpen"):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(use)
    assert caplog.text.count("Installing top") == 1
    shutil.rmtree(index)
    await use()


async def test_a_sandbox_can_upgrade_or_damage_a_package_only_for_itself(local, index, tmp_path):
    make_wheel(index, "top", "1")
    provider = local(packages="top")
    await provider.prepare()
    shutil.rmtree(index)
    async with provider.open() as sandbox:
        await sandbox.run_python("import top; print('version = 0', file=open(top.__file__, 'a'), flush=True)")
        await sandbox.upload_files(make_wheel(tmp_path, "top", "2"))
        assert await output_of(sandbox, "pip install -q --no-index top-2*.whl && top") == "2\n"
    async with provider.open() as sandbox:
        assert await output_of(sandbox, "top") == "1\n"


async def test_an_environment_that_is_reached_through_a_link_gets_the_packages(local, index, tmp_path):
    make_wheel(index, "top", "1")
    (tmp_path / "link").symlink_to(local().python)
    async with local(python=tmp_path / "link", packages=["top"]).open() as sandbox:
        assert await value_of(sandbox, "import top; top.version") == "'1'"


async def test_a_sandbox_without_isolation_gets_a_copy_of_the_cache(local, index):
    make_wheel(index, "top", "1")
    with pytest.warns(RoundpenWarning, match="isolation"):
        provider = local(packages=["top"], isolation="none")
    for _ in range(2):
        async with provider.open() as sandbox:
            assert await value_of(sandbox, "import os, top; os.remove(top.__file__); top.version") == "'1'"


async def test_a_package_is_replaced_with_a_warning_and_by_a_version_that_suits_its_users(backend, index):
    for version in "23":
        make_wheel(index, "base", version)
        make_wheel(index, "top", version, [f"base>={version}"])
    for _ in range(2):
        with pytest.warns(RoundpenWarning, match="replaces base 1 with base 2"):
            async with backend(packages=["top"]).open() as sandbox:
                assert await output_of(sandbox, "top; python -c 'import base; base.main()'") == "2\n2\n"
    with pytest.raises(SetupError, match=r"top==3 would break .* user 1 needs base<3"):
        await backend(packages=["top==3"]).prepare()


async def test_a_package_that_hides_the_module_of_another_gets_a_warning(local, index):
    make_wheel(index, "fork", "7", module="base")
    with pytest.warns(RoundpenWarning, match="replaces base 1 with fork 7"):
        await local(packages=["fork"]).prepare()


async def test_a_change_to_the_environment_is_not_answered_from_the_cache(local, index):
    make_wheel(index, "top", "1", ["base"])
    make_wheel(index, "base", "2")
    provider = local(packages=["top"])
    await provider.prepare()
    shutil.rmtree(next(provider.python.glob("lib/*/site-packages/base-1.dist-info")))
    async with provider.open() as sandbox:
        assert await value_of(sandbox, "import base; base.version") == "'2'"


async def test_wheels_and_dependencies_are_chosen_for_the_sandboxs_python(index, tmp_path):
    other = environment(tmp_path / "other", other_python())
    theirs = next(other.glob("lib/python*")).name.removeprefix("python")
    ours = "{}.{}".format(*sys.version_info)
    # pip is among the host's packages, and not among the sandbox's.
    needs = [f"theirs; python_version == '{theirs}'", f"ours; python_version == '{ours}'", "pip"]
    for version, target in (("1", theirs), ("2", ours)):
        abi = f"cp{target.replace('.', '')}"
        make_wheel(index, "top", version, needs, tag=f"{abi}-{abi}-manylinux_2_17_{platform.machine()}")
    make_wheel(index, "top", "3", tag="py3-none-win_amd64")
    for name in ("theirs", "ours", "pip"):
        make_wheel(index, name, "1")
    async with LocalCodeExecToolProvider(python=other, packages=["top"]).open() as sandbox:
        assert sandbox.details["packages"] == "pip==1 theirs==1 top==1"


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        (["absent"], "no wheel of absent for Python 3"),
        (["top==9"], "no wheel of top==9 for"),
        (["source"], "no wheel of source for"),
        (["top==1", "under==1"], "cannot be installed together .* top 1 depends on under>1"),
        (["by_source_url"], "depends on a URL"),
        (["by_wheel_url"], "depends on a URL"),
    ],
)
async def test_what_has_no_wheel_is_refused_in_one_sentence_and_is_never_built(
    local, index, tmp_path, monkeypatch, packages, message
):
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "make"\nbackend-path = ["."]',
        "make.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
    }
    with tarfile.open(source := index / "source-1.tar.gz", "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"source-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    make_wheel(index, "top", "1", ["under>1"])
    make_wheel(index, "under", "2")
    make_wheel(index, "by_wheel_url", "1", [f"under @ {Path(make_wheel(index, 'under', '1')).as_uri()}"])
    make_wheel(index, "by_source_url", "1", [f"source @ {source.as_uri()}"])
    with pytest.raises(SetupError, match=message) as caught:
        await local(packages=packages).prepare()
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()
    assert not list(tmp_path.glob("cache/roundpen/packages/*"))


async def test_an_index_that_does_not_answer_is_not_taken_for_a_wrong_name(local, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {url}\nretries = 1\n")
        with pytest.raises(SetupError, match="cannot reach its package index"):
            await local(packages=["top"]).prepare()


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "./top", "/top", "-e.", "--pre", "top --pre", "top\n", "top under", "top,under", 3),
        *("top @ file:///top", "top@top", "git+file:///top", "top===a/b"),
        *("top-1-py3-none-any.whl", "top.tar.gz", "top.ZIP[extra]", "top.tgz ; os_name == 'posix'"),
    ],
)
def test_only_names_are_taken(text):
    with pytest.raises(SetupError, match="packages"):
        LocalCodeExecToolProvider(packages=[text])


def test_a_profile_takes_packages_and_other_backends_refuse_them(tmp_path):
    names = ("ruamel.yaml", "dask[array] >=2, <3000", "tomli; python_version < '3.11'")
    (tmp_path / "own.toml").write_text(f"packages = {list(names)}")
    assert load_sandbox(tmp_path / "own.toml", backend="docker").packages == names
    assert load_sandbox("local", packages="duckdb").packages == ("duckdb",)
    with pytest.raises(SetupError, match="cannot install packages"):
        E2BCodeExecToolProvider(packages=["duckdb"])


def test_a_replay_gets_the_packages_again_and_a_copy_has_to_be_trusted(index, tmp_path):
    make_wheel(index, "top", "1")
    script = python("import top; top.main()"), call("finish", answer="done")
    agent = agent_of(*script, sandbox=LocalCodeExecToolProvider(packages=["top"]))
    result = agent.run_sync("Go.", runs_dir=tmp_path / "runs")
    assert results_of(result)[0].strip() == "1"
    assert RunBundle.open(result.run_dir).manifest.sandbox["packages"] == "top==1"
    shutil.rmtree(tmp_path / "cache")
    copy = shutil.copytree(result.run_dir, tmp_path / "copy")
    with pytest.raises(SetupError, match=r'sandbox.packages = \["top"\]'):
        load_run(copy).replay_sync()
    assert not (tmp_path / "cache").exists()
    assert load_run(copy).replay_sync(trust=True).is_identical


@pytest.mark.docker
@pytest.mark.usefixtures("proxy")
async def test_a_remote_engine_gets_the_packages(docker, index):
    make_wheel(index, "top", "1")
    async with docker(packages=["top"]).open() as sandbox:
        assert await output_of(sandbox, "top; whoami") == "1\nuser\n"


@pytest.mark.docker
async def test_an_image_needs_a_python_for_packages_but_no_pip(index):
    make_wheel(index, "top", "1")
    async with DockerCodeExecToolProvider(base_image(), packages=["top"]).open() as sandbox:
        assert await output_of(sandbox, "top") == "1\n"
    with engine() as client:
        client.api.remove_image(sandbox.details["image_id"], force=True)
    with pytest.raises(SetupError, match="needs a working python3"):
        await DockerCodeExecToolProvider(no_python_image(), packages=["top"]).prepare()


def test_the_data_image_has_the_packages_of_the_data_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    in_image = (shipped("images") / "data/requirements.txt").read_text().split()
    assert in_image == project["optional-dependencies"]["data"]
