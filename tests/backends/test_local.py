"""What the local sandbox keeps out, shown on things that the tests plant themselves."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from roundpen import LocalCodeExecToolProvider, RoundpenWarning, SandboxStartError, SetupError
from roundpen.backends.local import bubblewrap
from tests.support.pythons import other_python

CONNECT = "import socket; socket.socket(socket.{}).connect({!r})"


@pytest.fixture(scope="module")
async def sandbox():
    async with LocalCodeExecToolProvider().open() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
async def unisolated():
    """The control: what is out of the sandbox's reach has to be within this one's."""
    with pytest.warns(RoundpenWarning, match="whatever you can"):
        provider = LocalCodeExecToolProvider(isolation="none")
    async with provider.open() as sandbox:
        yield sandbox


@pytest.fixture(params=["file", "unix socket", "abstract socket", "loopback server", "process"])
def attempt(request, tmp_path):
    """Code that reaches something on the host."""
    if request.param == "file":
        (tmp_path / "secret").touch()
        yield f"open({str(tmp_path / 'secret')!r}).close()"
    elif request.param == "process":
        yield f"assert b'py' in open('/proc/{os.getpid()}/cmdline', 'rb').read() and {os.getpid()} > 100"
    else:
        family = "AF_INET" if request.param == "loopback server" else "AF_UNIX"
        address = {"unix socket": str(tmp_path / "s"), "abstract socket": f"\0{secrets.token_hex()}"}
        with socket.socket(getattr(socket, family)) as server:
            server.bind(address.get(request.param, ("127.0.0.1", 0)))
            server.listen()
            yield CONNECT.format(family, address.get(request.param) or server.getsockname())


async def test_what_is_planted_on_the_host_cannot_be_reached(sandbox, unisolated, attempt):
    assert (await unisolated.run_python(attempt)).error is None
    assert (await sandbox.run_python(attempt)).error is not None


async def test_no_variable_of_the_host_gets_in(monkeypatch):
    monkeypatch.setenv("PLANTED", marker := secrets.token_hex())
    async with LocalCodeExecToolProvider().open() as sandbox:
        seen = (await sandbox.run_command("env; cat /proc/*/environ")).stdout
    assert "PATH=" in seen
    assert marker not in seen


@pytest.mark.parametrize("folder", ["/", "/usr", "/etc", sys.prefix, os.path.dirname(pytest.__file__)])
async def test_the_system_cannot_be_written_to(sandbox, folder):
    result = await sandbox.run_command(f"touch {folder}/{secrets.token_hex()}")
    assert "Read-only file system" in result.stderr


async def test_not_even_root_can_change_the_kernels_settings_or_the_hosts_devices(sandbox):
    cell = await sandbox.run_python(
        "import os; os.access('/proc/sys/kernel/core_pattern', os.W_OK),"
        "[os.stat(p).st_uid == os.getuid() and not os.statvfs(p).f_flag & os.ST_RDONLY for p in ('/dev/null', '/proc')]"
    )
    assert cell.value == "(False, [False, False])"


async def test_there_are_no_capabilities_no_secrets_and_no_other_users(sandbox):
    status = (await sandbox.run_command("cat /proc/self/status")).stdout
    assert {"CapEff:\t" + "0" * 16, "CapBnd:\t" + "0" * 16, "NoNewPrivs:\t1"} <= set(status.splitlines())
    hidden = ["/etc/shadow", "/etc/ssl/private", "/run", "/var", __file__]
    assert (await sandbox.run_python(f"import os; list(filter(os.path.exists, {hidden}))")).value == "[]"
    with pytest.raises(PermissionError, match="cannot act as"):
        await sandbox.run_command("id", user=0)


async def test_no_user_namespace_can_be_made_inside(sandbox):
    if not bubblewrap._no_nesting(shutil.which("bwrap")):
        pytest.skip("This needs bubblewrap 0.8.")
    assert "unshare failed" in (await sandbox.run_command("unshare --user true")).stderr


async def test_of_a_folder_that_is_a_virtual_environment_only_the_environment_is_shown(tmp_path):
    subprocess.run([other_python(), "-m", "venv", "--without-pip", tmp_path], check=True)
    (tmp_path / ".env").write_text("secret")
    async with LocalCodeExecToolProvider(python=tmp_path).open() as sandbox:
        cell = await sandbox.run_python("import os, sys; sys.prefix, '.env' in os.listdir(sys.prefix)")
    assert cell.value == repr((str(tmp_path), False))


async def test_an_open_network_reaches_the_hosts_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with LocalCodeExecToolProvider(network="open").open() as sandbox:
            assert (await sandbox.run_python(CONNECT.format("AF_INET", server.getsockname()))).error is None


HARNESS = """
import anyio, os, sys
from roundpen import LocalCodeExecToolProvider

async def main(command, **settings):
    async with LocalCodeExecToolProvider(**settings).open() as sandbox:
        await sandbox.run_python("1")
        print((await sandbox.run_command(command)).stdout, end="", flush=True)
        await anyio.to_thread.run_sync(sys.stdin.read)
"""


def test_nothing_is_left_after_the_harness_is_killed(tmp_path):
    program = (
        HARNESS + "anyio.run(main, 'setsid sleep 61 >/dev/null & mkdir d; touch d/f; chmod 0 d; echo up')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(
        [sys.executable, "-c", program], env={**os.environ, "TMPDIR": tmp_path}, **pipes
    ) as harness:
        assert harness.stdout.readline() == b"up\n"
        family = harness.children(recursive=True)
        assert len(family) >= 5
        assert list(tmp_path.iterdir())
        harness.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (alive, list(tmp_path.iterdir())) == ([], [])


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_an_ordinary_user_is_isolated_too():
    # A first run as root imports all that the second needs, since nobody else may be able to read it.
    program = HARNESS + (
        "from functools import partial\n"
        "run = partial(anyio.run, partial(main, python='/usr/bin/python3'))\n"
        "run('true'); os.setgroups([]); os.setgid(65534); os.setuid(65534); os.chdir('/')\n"
        "run('cat /proc/self/uid_map; touch ok /usr/no; ls; ls -d /var; grep -c : /proc/net/dev')"
    )
    done = subprocess.run([sys.executable, "-c", program], input="", capture_output=True, text=True)
    assert (done.stderr, done.stdout.split()[-3:]) == ("", ["1", "ok", "1"])


async def test_without_bubblewrap_the_error_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name if name == "dnf" else None)
    with pytest.raises(SandboxStartError, match="sudo dnf install bubblewrap"):
        await LocalCodeExecToolProvider().open().__aenter__()


async def test_restricted_user_namespaces_are_named_as_the_cause(monkeypatch, tmp_path):
    refusing = Path(tmp_path, "bwrap")
    refusing.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(bubblewrap, "_sysctl", lambda name: "1")
    with pytest.raises(SandboxStartError, match=r"(?s)uid map.*Ubuntu 24\.04.*sysctl"):
        await LocalCodeExecToolProvider().open().__aenter__()
    assert "AppArmor" in bubblewrap.local_problem()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"isolation": "none", "network": "none"}, "cannot enforce network='none'"),
        ({"isolation": "off"}, "isolation must be"),
        ({"network": "all"}, "network must be"),
        ({"timeout": 0}, "above 0"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        LocalCodeExecToolProvider(**settings)
