"""What a container is given, and what it is denied."""

import os
import sys

import anyio
import pytest

from roundpen import DockerCodeExecToolProvider, SandboxLostError, SandboxStartError, SetupError
from tests.support.docker import (
    base_image,
    derived_image,
    engine,
    entrypoint_image,
    no_python_image,
    non_root_image,
)

needs_docker = pytest.mark.docker
NO_CAPABILITIES = "0000000000000000"


async def output(sandbox, command, **options):
    result = await sandbox.run_command(command, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


async def status(sandbox, field, pid="self"):
    return (await output(sandbox, f"grep ^{field}: /proc/{pid}/status")).split()[1]


def inspect(sandbox):
    with engine() as client:
        return client.api.inspect_container(sandbox.details["container_id"])


@needs_docker
async def test_a_container_is_locked_down_by_default():
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        assert "eth0" not in await output(sandbox, "cat /proc/net/dev")
        assert await status(sandbox, "CapBnd") == NO_CAPABILITIES
        assert await status(sandbox, "NoNewPrivs") == "1"
        assert await status(sandbox, "Name", pid=1) == "python3"
        assert await output(sandbox, "pwd") == "/workspace"
        with pytest.raises(PermissionError):
            await sandbox.run_command("id", user="nobody")
        found = inspect(sandbox)
    host = found["HostConfig"]
    assert (host["Memory"], host["MemorySwap"], host["PidsLimit"]) == (4 * 2**30, 4 * 2**30, 1024)
    assert host["LogConfig"]["Type"] == "none"
    assert found["Config"]["Labels"]["roundpen.owner"].endswith(f":{os.getpid()}")


@needs_docker
@pytest.mark.parametrize("memory_mb", [512, None])
async def test_shared_memory_is_not_held_to_the_engines_64_mb(memory_mb):
    code = """\
from multiprocessing.shared_memory import SharedMemory
memory = SharedMemory(create=True, size=100_000_000)
memory.buf[:] = b"x" * memory.size
memory.buf[-1]"""
    async with DockerCodeExecToolProvider(base_image(), memory_mb=memory_mb).open() as sandbox:
        assert (await sandbox.run_python(code)).value == str(ord("x"))


@needs_docker
async def test_each_restriction_can_be_loosened():
    provider = DockerCodeExecToolProvider(
        base_image(),
        network="open",
        capabilities="default",
        allow_new_privileges=True,
        memory_mb=None,
        max_processes=None,
        cpus=512,
        runtime="runc",
        labels={"team": "data"},
    )
    async with provider.open() as sandbox:
        assert "eth0" in await output(sandbox, "cat /proc/net/dev")
        assert await status(sandbox, "NoNewPrivs") == "0"
        assert await output(sandbox, "id -un", user="nobody") == "nobody"
        found = inspect(sandbox)
    host = found["HostConfig"]
    assert (host["Memory"], host["PidsLimit"], host["CpuQuota"]) == (0, None, 512 * host["CpuPeriod"])
    assert found["Config"]["Labels"]["team"] == "data"


@needs_docker
@pytest.mark.parametrize(
    ("image", "workdir"),
    [(base_image, "/"), (non_root_image, "/a"), (non_root_image, None), (entrypoint_image, "/")],
)
async def test_with_no_network_a_server_is_still_reached_as_localhost(image, workdir):
    provider = DockerCodeExecToolProvider(image(), workdir=workdir, use_entrypoint=image is entrypoint_image)
    async with provider.open() as sandbox:
        cell = await sandbox.run_python(
            "import socket\n"
            "server = socket.create_server(('127.0.0.1', 8000))\n"
            "socket.create_connection(('localhost', 8000)).getpeername(), socket.if_nameindex()"
        )
        assert cell.value == "(('127.0.0.1', 8000), [(1, 'lo')])"


@needs_docker
async def test_a_mounted_hosts_file_is_the_one_in_use(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 mine")
    mounts = {tmp_path / "hosts": "/etc/hosts"}
    async with DockerCodeExecToolProvider(non_root_image(), workdir=None, mounts=mounts).open() as sandbox:
        assert await output(sandbox, "cat /etc/hosts") == "127.0.0.1 mine"


@needs_docker
async def test_named_capabilities_are_the_only_ones_kept():
    async with DockerCodeExecToolProvider(base_image(), capabilities=["CHOWN"]).open() as sandbox:
        assert int(await status(sandbox, "CapEff"), 16) == 1


@needs_docker
async def test_an_image_made_for_its_user_and_workdir_runs_with_no_root():
    async with DockerCodeExecToolProvider(non_root_image(), workdir=None).open() as sandbox:
        assert await output(sandbox, "touch x; pwd") == "/home/app"
        assert await status(sandbox, "Uid", pid=1) == "1234"
        assert await status(sandbox, "CapBnd") == NO_CAPABILITIES


@needs_docker
@pytest.mark.parametrize(
    ("image", "user", "uid"),
    [
        (non_root_image, None, "1234"),
        (lambda: derived_image("USER nobody\nWORKDIR /workspace"), None, "65534"),  # a folder of root's
        (base_image, 4321, "4321"),
    ],
)
async def test_a_user_that_is_not_root_gets_a_workspace_and_no_capabilities(image, user, uid):
    async with DockerCodeExecToolProvider(image(), user=user).open() as sandbox:
        assert await output(sandbox, "touch x; stat -c %u /workspace/x") == uid
        assert await status(sandbox, "CapPrm") == NO_CAPABILITIES


@needs_docker
async def test_a_root_guest_runs_the_agent_as_the_images_user_and_other_calls_as_root():
    async with DockerCodeExecToolProvider(non_root_image(), workdir=None, root_guest=True).open() as sandbox:
        assert await output(sandbox, "echo $(id -un) $HOME") == "app /home/app"
        assert await output(sandbox, "mkdir /tests; id -un", user="root") == "root"


@needs_docker
@pytest.mark.parametrize("image", [base_image, non_root_image])
async def test_uploads_are_the_agents_and_private_outputs_are_the_callers(image, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    async with DockerCodeExecToolProvider(image()).open() as sandbox:
        await sandbox.upload_files(tmp_path / "in.txt")
        await sandbox.write_file_bytes("w/b.txt", b"b\n")
        await output(sandbox, "echo c >>in.txt && echo d >>w/b.txt")
        await output(sandbox, "umask 077; mkdir -p out/d; cat in.txt w/b.txt >out/d/f")
        await sandbox.save_output_files(["out"], tmp_path / "saved")
    saved = tmp_path / "saved/out/d/f"
    assert saved.read_text() == "a\nc\nb\nd\n"
    assert saved.stat().st_uid == saved.parent.stat().st_uid == os.getuid()


@needs_docker
async def test_the_images_own_workspace_and_variables_are_kept():
    image = derived_image("RUN mkdir /workspace && echo kept >/workspace/a\nENV OWN=yes\nCMD exit 1")
    async with DockerCodeExecToolProvider(image, env={"GIVEN": "too"}).open() as sandbox:
        assert await output(sandbox, "echo $(cat a) $OWN $GIVEN") == "kept yes too"
        assert "GIVEN=too" not in inspect(sandbox)["Config"]["Env"]


@needs_docker
@pytest.mark.parametrize("used", [False, True])
async def test_an_entrypoint_runs_only_when_asked_for(used):
    async with DockerCodeExecToolProvider(entrypoint_image(), use_entrypoint=used).open() as sandbox:
        assert (await sandbox.run_command("test -e /tmp/entered")).exit_code == (0 if used else 1)


@needs_docker
async def test_an_entrypoint_that_fails_is_quoted():
    image = derived_image('ENTRYPOINT ["sh", "-c", "echo no licence key >&2; exit 3"]')
    with pytest.raises(SandboxStartError, match=r"(?s)exit status 3.*no licence key"):
        async with DockerCodeExecToolProvider(image, use_entrypoint=True).open():
            pass


@needs_docker
async def test_an_image_without_a_shell_is_refused_by_that_name():
    with pytest.raises(SandboxStartError, match="has no /bin/sh"):
        async with DockerCodeExecToolProvider(derived_image("RUN rm /bin/sh")).open():
            pass


@needs_docker
async def test_an_image_without_python_borrows_one_that_it_cannot_change():
    async with DockerCodeExecToolProvider(no_python_image(), user="77").open() as sandbox:
        assert (await sandbox.run_command("command -v python3 bash")).stdout == ""
        code = "import sqlite3, ssl, subprocess, sys; subprocess.getoutput(f'{sys.executable} -V')[:8]"
        assert (await sandbox.run_python(code)).value == "'Python 3'"
        assert "Read-only" in (await sandbox.run_command("touch /.roundpen/x", user="0")).stderr


@needs_docker
async def test_a_python_that_is_too_old_is_passed_over():
    image = derived_image("RUN ln -s /bin/false /usr/local/bin/python3")
    async with DockerCodeExecToolProvider(image).open() as sandbox:
        assert (await sandbox.run_python("import sys; sys.executable")).value == "'/usr/bin/python3'"


@needs_docker
async def test_mounts_are_read_only_even_for_root(tmp_path):
    (tmp_path / "big.csv").write_text("1,2\n")
    provider = DockerCodeExecToolProvider(base_image(), mounts={tmp_path: "data"}, capabilities="default")
    async with provider.open() as sandbox:
        assert await output(sandbox, "cat data/big.csv") == "1,2"
        assert "Read-only" in (await sandbox.run_command("rm data/big.csv")).stderr


@needs_docker
async def test_running_out_of_memory_costs_one_call_and_is_named():
    async with DockerCodeExecToolProvider(base_image(), memory_mb=64).open() as sandbox:
        cell = await sandbox.run_python("x = b'x' * 300_000_000")
        assert "memory" in str(cell.error).lower()
        assert await output(sandbox, "echo alive") == "alive"


@needs_docker
async def test_a_container_that_dies_of_too_little_memory_says_so():
    image = derived_image("""ENTRYPOINT ["python3", "-c", "b'x' * 300_000_000"]""")
    with pytest.raises(SandboxStartError, match=r"ran out of memory.*memory_mb, which is 32"):
        async with DockerCodeExecToolProvider(image, use_entrypoint=True, memory_mb=32).open():
            pass


@needs_docker
async def test_a_container_stopped_from_outside_is_a_loss_and_a_failing_command_is_not():
    async with DockerCodeExecToolProvider(base_image()).open() as sandbox:
        assert (await sandbox.run_command("touch s.sh; ./s.sh")).exit_code == 126
        container = sandbox.details["container_id"]
        with engine() as client:
            await anyio.to_thread.run_sync(client.api.kill, container)
        for _ in range(2):
            with pytest.raises(SandboxLostError, match=r"stopped from outside \(exit status 137\)"):
                await sandbox.run_command("true")


@needs_docker
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "no-such-runtime"}, "no-such-runtime"),
        ({"capabilities": ["FLY"]}, "FLY"),
        ({"user": "nobody-at-all"}, "nobody-at-all"),
        ({"memory_mb": 1}, "(?i)memory"),
    ],
)
async def test_a_setting_that_the_engine_or_the_image_refuses_is_named(settings, message):
    with pytest.raises(SandboxStartError, match=message):
        async with DockerCodeExecToolProvider(base_image(), **settings).open():
            pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "a", "dockerfile": "b"}, "not both"),
        ({"image": ""}, "image must be"),
        ({"build_args": {"A": "1"}}, "needs a dockerfile"),
        ({"build_timeout": 0}, "build_timeout"),
        ({"workdir": "app"}, "absolute"),
        ({"capabilities": "CHOWN"}, "a list"),
        ({"gpus": "2"}, "gpus"),
    ],
)
def test_settings_that_make_no_sense_are_refused_at_once(settings, message):
    with pytest.raises(SetupError, match=message):
        DockerCodeExecToolProvider(**settings)


async def test_making_a_provider_does_not_import_the_sdk():
    code = "import roundpen, sys; roundpen.DockerCodeExecToolProvider(); print('docker' in sys.modules)"
    assert (await anyio.run_process([sys.executable, "-c", code])).stdout == b"False\n"
