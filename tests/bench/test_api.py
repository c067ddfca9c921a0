import inspect
from decimal import Decimal
from typing import get_type_hints

import numpy
import pytest

from roundpen import SetupError, bench
from roundpen.bench import CommandAgent, Question, load_job, load_tasks, run_job
from tests.bench.talkers import SUMS


@pytest.mark.parametrize("name", bench.__all__)
def test_the_annotations_of_an_export_and_its_methods_can_be_read(name):
    export = getattr(bench, name)
    methods = [
        each for _, each in inspect.getmembers(export, inspect.isfunction) if "roundpen" in each.__module__
    ]
    assert get_type_hints(export)
    for method in methods:
        get_type_hints(method)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tasks", None),
        ("job_dir", ["a"]),
        ("epochs", 0),
        ("epochs", None),
        ("concurrency", 1.5),
        ("retries", -1),
        ("timeout", float("inf")),
        ("timeout", "60"),
        ("sandbox", "docker"),
        ("allow_env", None),
        ("on_trial", []),
    ],
)
async def test_a_wrong_argument_of_a_job_is_named_before_its_folder_is_made(tmp_path, name, value):
    with pytest.raises(SetupError, match=f"^{name} must be"):
        await run_job(**{"tasks": SUMS, "agents": "nop", "job_dir": tmp_path / "job", name: value})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("prompt", lambda: Question("q", None, "a")),
        ("scorer", lambda: Question("q", "?", "a", scorer=None)),
        ("command", lambda: CommandAgent(["ls"])),
        ("env", lambda: CommandAgent("ls", env=None)),
        ("sources", lambda: load_tasks(["starter"])),
        ("limit", lambda: load_tasks("starter", limit=0)),
        ("path", lambda: load_job(None)),
    ],
)
def test_another_wrong_argument_is_named(name, make):
    with pytest.raises(SetupError, match=f"^{name} must be"):
        make()


async def test_generators_and_other_kinds_of_number_are_taken(tmp_path):
    question = Question(1, "?", 10, scorer="numeric", tolerance=Decimal("0.5"))
    command = CommandAgent('[ -n "$PATH" ] && echo 10.5', env=iter(["PATH"]))
    job = await run_job(iter([question]), iter([command]), tmp_path, timeout=60)
    assert (job.summary().passed, command.env) == (1, ("PATH",))
    assert len(load_tasks("starter", limit=numpy.int64(2))) == 2
