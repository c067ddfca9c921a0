"""A resumed or forked kernel gives the results of an unbroken one, and taking a checkpoint changes none."""

import json
import random
import sys
import tempfile
from pathlib import Path

import pytest

from roundpen import LocalCodeExecToolProvider, ModelError
from roundpen.sandbox.kernel import SavedVariables
from roundpen.testing import call
from tests.support.kernel_states import LIBRARIES, PYTHON, cells_about, cells_that_link_objects
from tests.support.pythons import other_python
from tests.support.runs import TASK, agent_of, events_of, python, results_of, shell

DOWN = ModelError("The server is down.")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("roundpen.recording.checkpointer.OverheadLimit.has_room", True)


class Run:
    """The results of a run's cells, and what the model and the user were told of the break in it."""

    def __init__(self, sandbox=None):
        self.sandbox, self.notices = sandbox, []

    def listen(self, event):
        if event.type == "notice":
            self.notices.append(event.text)

    def start(self, *script, tools=(), **options):
        agent = agent_of(*script, sandbox=self.sandbox, tools=tools, usage=None)
        return agent.run_sync(on_event=self.listen, output_dir=tempfile.mkdtemp(dir="."), **options)

    def keep(self, *results):
        self.results = [each for result in results for each in results_of(result)]
        self.told = " ".join(
            each.content for each in results[-1].history[-1] if each.role in ("system", "user")
        )
        return self


def calls(cells):
    return [python(cell) if isinstance(cell, str) else cell for cell in cells]


def unbroken(cells, sandbox=None, **options):
    run = Run(sandbox)
    return run.keep(run.start(*calls(cells), "Done.", task=TASK, **options))


def resumed(before, after, sandbox=None):
    run = Run(sandbox)
    run_dir = run.start(*calls(before), DOWN, task=TASK, runs_dir="runs").run_dir
    run.keep(run.start(*calls([*before, *after]), "Done.", resume=run_dir))
    run.redone = len(events_of(run_dir, "call_redone"))
    return run


def forked(before, after, sandbox=None):
    run = Run(sandbox)
    child = agent_of(*calls(after), "Done.", name="child", sandbox=sandbox, usage=None).to_tool(
        sandbox="fork"
    )
    parent = run.start(*calls(before), call("child", task=TASK), "Done.", tools=[child], task=TASK)
    run.keep(parent, parent.metadata["child"][0])
    del run.results[len(before)]
    run.redone = 0
    return run


def check_copies(cells, seed, sandbox=None):
    expected = unbroken(cells, sandbox).results
    assert not [result for result in expected if "Traceback" in result]
    for copied, turn in zip(
        (resumed, forked), random.Random(seed).sample(range(1, len(cells)), 2), strict=True
    ):
        run = copied(cells[:turn], cells[turn:], sandbox)
        assert (run.notices, run.redone) == ([], 0)
        assert "\n".join(run.results).splitlines() == "\n".join(expected).splitlines()


@pytest.mark.parametrize("seed", range(8))
def test_a_copy_keeps_any_graph_of_shared_objects(seed):
    check_copies(cells_that_link_objects(seed), seed)


@pytest.mark.parametrize("seed", range(8))
def test_a_copy_keeps_the_state_of_python(seed):
    check_copies(cells_about(PYTHON, seed), seed)


def test_a_copy_keeps_the_state_of_the_oldest_python():
    check_copies(cells_about(PYTHON, 0), 0, LocalCodeExecToolProvider(python=other_python()))


@pytest.mark.parametrize("seed", range(2))
def test_a_copy_keeps_the_state_of_libraries(seed):
    check_copies(cells_about(LIBRARIES, seed), seed)


@pytest.mark.parametrize("copied", [resumed, forked])
def test_the_model_and_the_user_are_told_what_a_copy_lacks(copied):
    cell = (
        "import logging, numpy as np; logging.basicConfig(); open('helper.py', 'w').close(); import helper\n"
        "lazy = (n for n in [1]); outside = open('/tmp/x', 'w'); a = np.zeros(3); masked = np.ma.masked_array(a)\n"
        "mapped = np.memmap('m', mode='w+', shape=3); part = mapped[1:]; shown = memoryview(bytearray(2))\n"
        "open('t', 'w').write('a\\nb\\n'); lines = open('t'); next(lines); fine = 1"
    )
    run = copied([cell], ["fine"])
    lost, settings, copies, modules = run.notices
    assert all(f" {name} (" in lost for name in ("lazy", "outside", "mapped", "part", "shown", "lines"))
    assert ("logging" in settings, copies.endswith(": masked."), modules.endswith(": helper.")) == (True,) * 3
    assert all(notice in run.told for notice in run.notices)
    assert run.results[-1] == "1"


@pytest.mark.parametrize("copied", [resumed, forked])
def test_what_a_copy_cannot_keep_of_sets_buffers_and_libraries_is_named(copied):
    cell = (
        "import ctypes, logging, numpy as np, polars as pl; pl.set_random_seed(1)\n"
        "logging.getLogger('mine').addHandler(logging.StreamHandler())\n"
        "class Node: pass\nnodes = {Node() for _ in range(200)}\n"
        "class Bytes(bytearray): pass\nowner = Bytes(2); view = np.frombuffer(owner, 'u1')"
    )
    run = copied([cell], ["len(nodes)"])
    settings, copies, sets = run.notices
    assert all(f"{name} (" in settings for name in ("logging", "the seed of polars"))
    assert (copies.endswith(": view."), sets.endswith("order now: nodes.")) == (True, True)
    assert all(notice in run.told for notice in run.notices)
    assert run.results[-1] == "200"


@pytest.mark.parametrize("copied", [resumed, forked])
def test_an_instance_of_a_subclass_of_set_is_named_if_its_order_changes(copied):
    cell = (
        "class Tags(set): pass\nsame = Tags([1]); tags = Tags(range(300)); tags.note = 'kept'\n"
        "for n in {*tags} - {7, 8}: tags.remove(n)"
    )
    run = copied([cell], ["type(tags).__name__, list(tags), tags.note"])
    assert run.results[-1] == "('Tags', [8, 7], 'kept')"
    assert [notice.rpartition(": ")[2] for notice in run.notices] == ["tags."]


@pytest.mark.parametrize("copied", [resumed, forked])
def test_a_copy_finds_modules_that_the_search_path_no_longer_leads_to(copied):
    cells = [
        shell(
            "mkdir -p sub lib/space; echo N=1 > cfg.py; echo N=9 > sub/cfg.py; echo N=2 > lib/space/rates.py"
        ),
        "import os, sys, cfg; sys.path.append('lib'); import space.rates; sys.path.pop(); os.chdir('sub')",
    ]
    run = copied(cells, ["cfg.N, space.rates.N"])
    assert run.results[-1] == "(1, 2)"
    assert [notice.rpartition(": ")[2] for notice in run.notices] == ["cfg, space."]


@pytest.mark.parametrize("copied", [resumed, forked])
def test_a_variable_that_waits_for_a_thread_costs_only_itself(copied):
    cell = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "import sys; sys.pool = ThreadPoolExecutor(1); sys.pool.submit(int).result()\n"
        "class A:\n    def __reduce__(self): return sys.pool.submit(lambda: (A, ())).result()\n"
        "before, stuck, after = 1, A(), 2"
    )
    run = copied([cell], ["before + after"])
    assert run.results[-1] == "3"
    assert run.notices[0].startswith("These variables did not survive: stuck (")


@pytest.mark.parametrize("copied", [resumed, forked])
def test_a_copy_has_the_shells_folder_and_exports(copied):
    run = copied([shell("mkdir sub; cd sub; export WORD='a b'")], [shell("echo $PWD $WORD")])
    assert run.results[-1] == "/workspace/sub a b"


@pytest.mark.parametrize("copied", [resumed, forked])
def test_a_traceback_shows_the_line_of_a_function_from_before_the_copy(copied):
    cells = ["def fail():\n    return 1 / 0", "pass", "fail()"]
    assert copied(cells[:2], cells[2:]).results == unbroken(cells).results


@pytest.mark.parametrize("copied", [resumed, forked])
def test_savefig_in_a_copy_saves_the_figure_that_was_shown_before(copied):
    cells = [
        "import os, zlib, matplotlib.pyplot as plt; plt.plot([1, 3, 2]);",
        "os.remove('figures/figure-1.png')",
        "plt.savefig('chart.raw'); plt.plot([1]); zlib.crc32(open('chart.raw', 'rb').read())",
    ]
    assert copied(cells[:2], cells[2:]).results == unbroken(cells).results


async def test_a_checkpoint_of_format_1_is_said_to_have_lost_links():
    [file] = (Path(__file__).parents[1] / "version_1/samples/runs/stopped").rglob("checkpoint.json")
    version = "{}.{}".format(*sys.version_info)
    saved = SavedVariables(**json.loads(file.read_text())["variables"] | {"python": version})
    async with LocalCodeExecToolProvider().open() as sandbox:
        for digest in saved.files.values():
            await sandbox.write_file_bytes(digest, (file.parent / "objects" / digest).read_bytes())
        loaded = await sandbox.kernel.load(sandbox.workspace, saved)
    assert loaded.names == list(saved.files)
    assert "links between variables may be lost" in loaded.differences[-1]


def test_what_the_sandbox_was_given_stays_out_of_checkpoints(tmp_path):
    sandbox = LocalCodeExecToolProvider(env={"TOKEN": "hunter2hunter2"})
    cells = ["from os import environ; environ['MINE'] = 'mine'", shell("export ALSO=1")]
    run = resumed(cells, ["environ['MINE'], len(environ['TOKEN'])"], sandbox)
    assert run.results[-1] == "('mine', 14)"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    "cells",
    [
        ["open('t', 'wb').write(b'1\\n2\\n' * 9000 + b'\\xe9'); f = open('t'); f.readline()", "f.readline()"],
        ["f = open('t', 'w'); f.write('once')", "open('t').read()", "f.close(); open('t').read()"],
        [
            "class A:\n    n = 0\n    def __reduce__(self):\n        A.n += 1\n        return A, ()\na = A()",
            "a.n",
        ],
        ["import os\nclass A:\n    def __reduce__(self): os._exit(3)\na = A(); n = 7", "n"],
        ["import ctypes\nclass A:\n    def __reduce__(self): ctypes.string_at(0)\na = A(); n = 7", "n"],
    ],
    ids=["a file's position", "a file's buffer", "a side effect", "an exit", "a crash"],
)
def test_a_checkpoint_changes_no_result(cells):
    assert unbroken(cells, runs_dir="runs").results == unbroken(cells).results


def test_a_checkpoint_that_needs_too_much_memory_leaves_the_kernel_alive():
    cells = ["blob = 'é' * 110_000_000", "len(blob)"]
    run = unbroken(cells, LocalCodeExecToolProvider(memory_mb=200), runs_dir="runs")
    assert run.results[-1] == "110000000"


FAILURES = {
    "a full disk": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))",
    "no memory": "class A:\n    def __reduce__(self): raise MemoryError\na = A()",
    "a crash": "import os\nclass A:\n    def __reduce__(self): os._exit(3)\na = A()",
    "no end": "class A:\n    def __reduce__(self):\n        while True: pass\na = A()",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_checkpoint_leaves_the_last_one_and_the_calls_since_are_run_again(failure, monkeypatch):
    if failure == "no end":
        monkeypatch.setattr("roundpen.recording.checkpointer.PICKLING_TIME", 3)
    run = resumed(["total = 42", f"total += 1\n{FAILURES[failure]}"], ["total"])
    assert (run.results[-1], run.redone) == ("43", 1)
    assert run.notices[0].startswith("A checkpoint was not saved: ")


def test_a_fork_whose_variables_cannot_be_written_is_told_and_the_parent_keeps_them():
    run = Run()
    child = agent_of("Done.", name="child").to_tool(sandbox="fork")
    script = python(f"total = 42\n{FAILURES['a crash']}"), call("child", task=TASK), python("total"), "Done."
    assert results_of(run.start(*script, tools=[child], task=TASK))[-1] == "42"
    assert run.notices[0].startswith("No Python variable or setting was copied")
