import pytest

from roundpen import DockerCodeExecToolProvider, SetupError, load_sandbox
from roundpen.backends.docker import engine
from roundpen.backends.local import bubblewrap
from roundpen.backends.profiles import default_sandbox, profile_names

PROFILE = """\
format_version = 1
backend = "docker"
memory_mb = 256  # shared
env = { THREADS = 4 }

[docker]
image = "python:3.12-slim"
memory_mb = 512

[e2b]
template = "mine"
"""

PLUGIN = """
from dataclasses import dataclass
from roundpen import CodeExecToolProvider, connect_process

@dataclass(frozen=True, kw_only=True)
class Ssh(CodeExecToolProvider):
    host: str
    def launch(self):
        return connect_process(["ssh", self.host])
"""


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "box.toml").write_bytes(text.encode(encoding))
        return str(tmp_path / "box.toml")

    return write


@pytest.mark.parametrize("backend", ["local", "docker", "e2b"])
def test_a_backends_name_gives_that_backend(backend):
    assert type(load_sandbox(backend)).__name__.lower() == f"{backend}codeexectoolprovider"


@pytest.mark.parametrize("backend", ["local", "docker", "e2b"])
@pytest.mark.parametrize("name", ["data", "minimal", "online"])
def test_every_shipped_profile_fits_every_backend(name, backend):
    assert name in profile_names()
    assert load_sandbox(name, backend=backend).network == ("open" if name == "online" else "none")


def test_a_backends_table_beats_shared_settings_and_overrides_beat_both(write):
    path = write(PROFILE)
    assert load_sandbox(path) == DockerCodeExecToolProvider(
        "python:3.12-slim", memory_mb=512, env={"THREADS": 4}
    )
    assert load_sandbox(path, memory_mb=64, image=None).memory_mb == 64
    e2b = load_sandbox(path, backend="e2b")
    assert (e2b.template, e2b.memory_mb, e2b.resolved_env()) == ("mine", 256, {"THREADS": "4"})


def test_an_image_or_a_template_chooses_the_backend_and_replaces_a_dockerfile():
    assert load_sandbox("data", image="mine").image == "mine"
    assert default_sandbox(template="mine").template == "mine"
    assert load_sandbox({"dockerfile": "x", "build_args": {"A": 1}}, image="mine").dockerfile is None


def test_a_mapping_is_left_as_it_was():
    table = {"backend": "docker", "format_version": 1, "memory_mb": "unlimited"}
    assert load_sandbox(table).memory_mb is None
    assert len(table) == 3


def test_paths_in_a_file_start_at_its_folder(write, tmp_path):
    (tmp_path / "big").mkdir()
    provider = load_sandbox(write('dockerfile = "env/Dockerfile"\nmounts = { big = "/data" }'))
    assert provider.dockerfile == tmp_path / "env/Dockerfile"
    assert provider.resolved_mounts() == {"/data": tmp_path / "big"}


def test_an_empty_file_is_not_taken_for_the_defaults(write):
    with pytest.raises(SetupError, match="empty"):
        load_sandbox(write(""))


def test_a_file_saved_on_windows_reads_the_same(write):
    clean = load_sandbox(write(PROFILE))
    assert load_sandbox(write(PROFILE.replace("\n", "\r\n"), "utf-8-sig")) == clean
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        load_sandbox(write(PROFILE, "utf-16"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("memory = 512", "no setting 'memory'. Did you mean 'memory_mb'"),
        ('memory_mb = "2g"', "memory_mb cannot be '2g'"),
        ("memory_mb = true", "memory_mb cannot be True"),
        ('allow_new_privileges = "false"', "allow_new_privileges cannot be 'false'"),
        ("network = true", "network cannot be True"),
        ("[dokcer]\nuser = 'a'", "no setting 'dokcer'"),
        ("docker = 1", r"must be a table"),
        ("format_version = 2", "reads only the number 1"),
        ("cpus = = 1", "not valid TOML.*line 2"),
        pytest.param("#" * 2**20, "1 MiB at most", id="huge"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_a_mistake_is_named_with_its_file(write, line, message):
    with pytest.raises(SetupError, match=f"box.toml: .*{message}"):
        load_sandbox(write(f'backend = "docker"\n{line}'))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Docker", {}, "Did you mean 'docker'"),
        ("zzz", {}, "Choose from local, docker, e2b, kubernetes, "),
        ("absent.toml", {}, "No such file"),
        ("data", {"backend": "podman"}, "no backend 'podman'"),
        ("local", {"image": "debian"}, "local backend has no setting 'image'"),
    ],
)
def test_an_unknown_name_is_answered_with_the_known_ones(name, overrides, message):
    with pytest.raises(SetupError, match=message):
        load_sandbox(name, **overrides)


def test_an_installed_plug_in_is_a_backend(tmp_path, monkeypatch):
    (tmp_path / "ssh_backend.py").write_text(PLUGIN)
    (metadata := tmp_path / "ssh_backend-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: ssh-backend\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[roundpen.sandboxes]\nssh = ssh_backend:Ssh\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_sandbox("ssh", host="a").host == "a"
    profile = {"timeout": 5, "ssh": {"host": "b"}}
    assert load_sandbox(profile, backend="ssh").host == "b"
    assert load_sandbox(profile, backend="docker").timeout == 5
    with pytest.raises(SetupError, match="needs the setting 'host'"):
        load_sandbox("ssh")
    with pytest.raises(SetupError, match="cannot enforce"):
        load_sandbox("minimal", backend="ssh", host="a")


def test_the_default_is_local_isolation_then_docker_and_never_less(monkeypatch):
    monkeypatch.setattr(bubblewrap, "local_problem", lambda: None)
    monkeypatch.setattr(engine, "docker_problem", lambda: None)
    assert type(default_sandbox()).__name__ == "LocalCodeExecToolProvider"
    monkeypatch.setattr(bubblewrap, "local_problem", lambda: "Install bubblewrap.")
    assert default_sandbox(timeout=7) == DockerCodeExecToolProvider(timeout=7)
    monkeypatch.setattr(engine, "docker_problem", lambda: "Start it.")
    with pytest.raises(SetupError, match=r"Local: Install bubblewrap.\nDocker: Start it."):
        default_sandbox()
