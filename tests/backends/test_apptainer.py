"""What needs no Apptainer. `make platforms` runs the rest, from tests/platforms."""

import pytest

from roundpen import ApptainerCodeExecToolProvider, SandboxStartError, SetupError, load_sandbox
from roundpen.backends.description import settings_of
from roundpen.runs.trust import sandbox_concerns


def test_the_image_is_recorded_in_full_and_a_profiles_own_starts_at_its_folder(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/cluster.toml").write_text('backend = "apptainer"\nimage = "a.sif"')
    monkeypatch.chdir(tmp_path)
    assert settings_of(load_sandbox("apptainer", image="a.sif"))["image"] == f"{tmp_path}/a.sif"
    assert load_sandbox("site/cluster.toml").image == f"{tmp_path}/site/a.sif"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs the setting 'image'"),
        ({"image": "docker://python"}, "apptainer pull"),
        ({"image": "a.sif", "cpus": 1}, "cannot enforce cpus"),
        ({"image": "a.sif", "packages": ["duckdb"]}, "cannot install packages"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        load_sandbox({"backend": "apptainer", **settings})


async def test_a_missing_image_or_program_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"There is no image .*missing\.sif"):
        await ApptainerCodeExecToolProvider(tmp_path / "missing.sif").prepare()
    with pytest.raises(SandboxStartError, match="module load apptainer"):
        await ApptainerCodeExecToolProvider(tmp_path).prepare()


def test_a_copied_run_cannot_choose_a_folder_of_this_machine_as_its_image():
    assert list(sandbox_concerns({"backend": "apptainer", "image": "/home"}))
