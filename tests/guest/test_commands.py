import resource

import pytest

from roundpen import LocalCodeExecToolProvider


@pytest.mark.parametrize("signal", ["KILL", "STOP", "TERM"])
async def test_a_command_runs_once_whatever_became_of_the_spare_shell(signal):
    async with LocalCodeExecToolProvider(timeout=10).open() as sandbox:
        for _ in range(10):
            await sandbox.run_command(f"sleep .01; kill -{signal} -1")
            assert (await sandbox.run_command("echo x >>log")).exit_code == 0
        assert (await sandbox.run_command("echo x >>log; kill -9 $$")).exit_code == 137
        assert await sandbox.read_file_bytes("log") == b"x\n" * 11


async def test_background_jobs_do_not_use_up_the_descriptors_that_the_host_program_was_given():
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, usual[1]))
    try:
        async with LocalCodeExecToolProvider().open() as sandbox:
            for _ in range(80):
                assert (await sandbox.run_command("sleep 600 &")).exit_code == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
