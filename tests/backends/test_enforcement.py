"""The guest finds out what holds each limit, whatever the engine has said."""

import os
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from roundpen import DockerCodeExecToolProvider, SetupError
from roundpen.backends.docker.compose.limits import with_limits_of
from roundpen.guest import enforcement
from tests.support.docker import base_image

LIMITS = {"memory_mb": 200, "max_processes": 64, "cpus": 0.5}
V2 = {"memory.max": 200 * 2**20, "pids.max": 64, "cpu.max": "50000 100000"}
V1 = {
    "memory/memory.limit_in_bytes": 200 * 2**20,
    "pids/pids.max": 64,
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
}
IN_V1 = "3:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n1:pids:/docker/1\n0::/"
UNHELD = ["watchdog", "watchdog", "nothing"]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", V2, ["cgroup v2"] * 3),
        ("0::/a/b", {f"a/{name}": value for name, value in V2.items()}, ["cgroup v2"] * 3),
        ("0::/c", {f"a/{name}": value for name, value in V2.items()}, UNHELD),
        ("0::/", {**V2, "cpu.max": "max 100000"}, ["cgroup v2", "cgroup v2", "nothing"]),
        ("0::/", {"memory.max": 201 * 2**20, "pids.max": "max", "cpu.max": "60000 100000"}, UNHELD),
        (IN_V1, V1, ["cgroup v1"] * 3),
        (IN_V1, {**V1, "cpu/cpu.cfs_quota_us": -1}, ["cgroup v1", "cgroup v1", "nothing"]),
        ("", {}, UNHELD),
    ],
)
def test_only_a_group_of_ours_that_is_tight_enough_counts(membership, files, expected, monkeypatch):
    texts = {f"/sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    texts["/proc/self/cgroup"] = membership
    monkeypatch.setattr(enforcement, "_read", lambda path: texts.get(path, ""))
    assert list(enforcement.enforcers(LIMITS).values()) == expected


def test_as_many_cpus_as_the_machine_has_need_no_cgroup(monkeypatch):
    monkeypatch.setattr(enforcement, "_read", lambda path: "")
    assert enforcement.enforcers({"cpus": os.cpu_count()}) == {"cpus": "the number of cores"}


class IgnoringEngine(DockerCodeExecToolProvider):
    """As on a rootless engine, the container gets none of the limits."""

    @asynccontextmanager
    async def launch(self):
        async with DockerCodeExecToolProvider(
            self.image, memory_mb=None, max_processes=None
        ).launch() as connection:
            yield connection


@pytest.mark.docker
async def test_where_the_engine_ignores_limits_the_watchdog_takes_over_and_cpus_is_refused():
    provider = IgnoringEngine(base_image(), memory_mb=50, max_processes=20)
    async with provider.open() as sandbox:
        assert sandbox.details["limits"] == "memory_mb: watchdog, max_processes: watchdog"
        assert (await sandbox.run_python("import time; hog = b'x' * 2**26; time.sleep(20)")).out_of_memory
    with pytest.raises(SetupError, match=r"cannot enforce cpus=0\.1"):
        async with replace(provider, cpus=0.1).open():
            pass


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        ({}, (None, None, None)),
        ({"mem_limit": "1000000000", "cpus": 2, "pids_limit": -1}, (954, 2, None)),
        (
            {"deploy": {"resources": {"limits": {"memory": "64M", "pids": 9}}}, "cpu_quota": 50000},
            (64, 0.5, 9),
        ),
    ],
)
def test_a_compose_service_is_held_to_its_own_limits(service, expected):
    provider = with_limits_of(service, DockerCodeExecToolProvider(cpus=1))
    assert (provider.memory_mb, provider.cpus, provider.max_processes) == expected
