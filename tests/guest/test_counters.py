import pytest

from roundpen.guest import enforcement
from roundpen.guest.limits import Counter


@pytest.mark.parametrize(
    ("membership", "own", "other"),
    [
        pytest.param("0::/user", "user/memory.events", "ptys/memory.events", id="E2B"),
        pytest.param("0::/a/b", "a/b/memory.events", "memory.events", id="a group among others"),
        pytest.param("0::/", "memory.events", "a/memory.events", id="a container"),
        pytest.param("4:memory:/docker/a\n0::/", "memory/memory.oom_control", "a/memory.events", id="v1"),
    ],
)
def test_only_the_kills_in_the_guests_own_group_count(membership, own, other, tmp_path, monkeypatch):
    def write(name, kills):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"oom 7\noom_kill {kills}\n")

    monkeypatch.setattr(enforcement, "CGROUPS", str(tmp_path))
    monkeypatch.setattr(enforcement, "_read", {"/proc/self/cgroup": membership}.get)
    write(own, 3)
    write(other, 3)
    kills = Counter(b"oom_kill", enforcement.own_files("memory", "memory.events", "memory.oom_control"))
    write(other, 4)
    assert not kills.has_risen()
    write(own, 4)
    assert kills.has_risen()
