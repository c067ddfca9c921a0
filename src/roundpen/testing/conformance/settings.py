"""The settings that all backends share. Each is enforced or refused."""

import io
import secrets
import socket
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

from roundpen.core.errors import SandboxError, SetupError
from roundpen.testing.conformance.support import (
    make_tree,
    need_module,
    need_program,
    output_of,
    read_tree,
    value_of,
    wait_until,
)


class Settings:
    #: The smallest `memory_mb` that the backend takes and that Python runs in.
    memory_mb = 128

    def test_a_setting_that_the_backend_does_not_enforce_is_refused(self, provider, tmp_path):
        examples: dict[str, dict[str, object]] = {
            "network": {"network": "none"},
            "allow_list": {"network": ["example.test"]},
            "memory_mb": {"memory_mb": 1024},
            "cpus": {"cpus": 1},
            "max_processes": {"max_processes": 100},
            "mounts": {"mounts": [tmp_path]},
            "packages": {"packages": ["duckdb"]},
        }
        assert provider.enforces() <= set(examples)
        for name in set(examples) - provider.enforces():
            with pytest.raises(SetupError, match=r"cannot (enforce|install)"):
                replace(provider, **examples[name])

    async def test_only_the_variables_that_are_named_get_in(self, provider, monkeypatch):
        value, secret = "it's\n$売", secrets.token_hex()
        monkeypatch.setenv("NAMED", value)
        monkeypatch.setenv("NOT_NAMED", secret)
        async with replace(provider, env=["NAMED"]).open() as sandbox:
            assert await output_of(sandbox, 'printf %s "$NAMED"') == value
            assert await value_of(sandbox, "import os; os.environ['NAMED']") == repr(value)
            assert secret not in await output_of(sandbox, "env") + await value_of(sandbox, "os.environ")

    async def test_the_timeout_is_a_default_that_a_call_can_raise_and_preload_is_not_charged_to_it(
        self, provider
    ):
        async with replace(provider, timeout=0.1, preload=["colorsys", "no_such_module"]).open() as sandbox:
            assert (await sandbox.run_command("sleep 60")).timed_out
            assert await output_of(sandbox, "sleep .2; echo done", timeout=30) == "done\n"
            code = "import sys, time; time.sleep(.2); 'colorsys' in sys.modules, 'colorsys' in dir()"
            cell = await sandbox.run_python(code, timeout=30)
            assert cell.value == "(True, False)"
            assert "no_such_module" in cell.stderr
            assert (await sandbox.run_python("time.sleep(60)")).timed_out

    async def test_mounts_can_be_read_and_not_changed(self, provider, tmp_path):
        _need(provider, "mounts")
        files = {"sub/big.csv": b"rows"}
        folder = make_tree(tmp_path / "data", files)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o777)  # so that only the mount stands in the way
        async with replace(provider, mounts=[folder]).open() as sandbox:
            assert await output_of(sandbox, "cat /mnt/data/sub/big.csv") == "rows"
            with pytest.raises(OSError, match="Read-only"):
                await sandbox.write_file_bytes("/mnt/data/new", b"")
            assert (await sandbox.run_command("rm /mnt/data/sub/big.csv")).exit_code != 0
        assert read_tree(folder) == files

    @pytest.mark.usefixtures("isolation")
    async def test_the_hosts_files_and_ports_are_out_of_reach(self, provider, sandbox, tmp_path):
        with pytest.raises(FileNotFoundError):
            await sandbox.read_file_bytes(make_tree(tmp_path, {"secret": b"secret"}) / "secret")
        if provider.network == "none":
            with socket.create_server(("127.0.0.1", 0)) as server:
                cell = await sandbox.run_python(
                    f"import socket; socket.create_connection({server.getsockname()}, 5)"
                )
            assert "ConnectionRefusedError" in cell.error

    @pytest.mark.usefixtures("isolation")
    async def test_a_package_that_is_installed_serves_this_sandbox_at_once_and_no_other(self, sandbox, other):
        await need_module(sandbox, "pip")
        name = f"package_{secrets.token_hex(4)}"
        await sandbox.write_file_bytes(wheel := f"{name}-1-py3-none-any.whl", _wheel(name))
        install = await sandbox.run_command(f"python3 -m pip install --no-index {wheel}", timeout=60)
        assert install.exit_code == 0, install.stderr
        assert await value_of(sandbox, f"import {name}; {name}.ANSWER") == "42"
        assert "ModuleNotFoundError" in (await other.run_python(f"import {name}")).error

    @pytest.mark.usefixtures("isolation")
    async def test_running_out_of_memory_costs_one_call(self, provider):
        _need(provider, "memory_mb")
        async with replace(provider, memory_mb=self.memory_mb, preload=()).open() as sandbox:
            await sandbox.write_file_bytes("kept", b"kept")
            hog = f"import time; hog = [b'x' * 2**20 for _ in range({2 * self.memory_mb})]; time.sleep(20)"
            cell = await sandbox.run_python(hog, timeout=60)
            assert "memory" in cell.error.lower()
            assert await value_of(sandbox, "open('kept').read()") == "'kept'"

    @pytest.mark.usefixtures("isolation")
    async def test_a_burst_of_processes_costs_one_call(self, provider):
        _need(provider, "max_processes")
        async with replace(provider, max_processes=32, preload=()).open() as sandbox:
            burst = "import subprocess, time\nburst = [subprocess.Popen(['sleep', '30']) for _ in range(100)]"
            cell = await sandbox.run_python(f"{burst}\ntime.sleep(20)", timeout=60)
            assert cell.error
            await sandbox.write_file_bytes("kept", b"kept")  # even while the table is full
            await sandbox.end_processes()
            assert await output_of(sandbox, "cat kept") == "kept"

    async def test_an_exception_leaves_as_itself_and_the_sandbox_is_closed(self, provider):
        with pytest.raises(KeyError):
            async with provider.open() as sandbox:
                raise KeyError
        with pytest.raises(SandboxError, match="closed"):
            await sandbox.run_command("true")

    async def test_a_cancelled_block_closes_the_sandbox_and_its_background_jobs_end(self, provider):
        marker = secrets.token_hex()
        job = f"""setsid sh -c 'trap "" TERM HUP; touch up; sleep 300; :' {marker}"""
        with anyio.CancelScope() as scope:
            async with provider.open() as sandbox:
                await need_program(sandbox, "setsid")
                await output_of(sandbox, f"({job} &)")
                await wait_until(sandbox, "[ -e up ]")
                was_seen = _runs_on_the_host(marker)
                scope.cancel()
                await sandbox.run_command("sleep 60")
        assert scope.cancelled_caught
        if not was_seen:
            pytest.skip("the sandbox's processes do not show on the host")
        with anyio.fail_after(30):
            while _runs_on_the_host(marker):
                await anyio.sleep(0.02)


def _need(provider, setting):
    if setting not in provider.enforces():
        pytest.skip(f"the backend does not enforce {setting}")


def _runs_on_the_host(marker):
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marker.encode() in (path / "cmdline").read_bytes():
                return True
    return False


def _wheel(name):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as wheel:
        wheel.writestr(f"{name}.py", "ANSWER = 42")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return archive.getvalue()
