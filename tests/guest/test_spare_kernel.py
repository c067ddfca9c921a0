import sys
from contextlib import asynccontextmanager

import pytest

from roundpen import LocalCodeExecToolProvider
from roundpen.guest.spare_kernel import _first_imports

# Like pandas, it reads the environment as it is imported, and uses another module if that is there.
LIBRARY = """
import os, sys
threads, was_ahead = os.getenv("THREADS"), "roundpen_guest.ahead" in sys.modules
try:
    from optional import speed
except ImportError:
    speed = None

def report(word):
    return {"word": word, "was_ahead": was_ahead, "names": sorted(vars(sys.modules["__main__"]))}
"""
LOOK = "import library; library.was_ahead, library.threads, library.speed"


@asynccontextmanager
async def after_importing_ahead(source=LIBRARY, **settings):
    async with LocalCodeExecToolProvider(env={"PYTHONPATH": "/tmp/lib"}, **settings).open() as sandbox:
        await sandbox.write_file_bytes("/tmp/lib/library.py", source.encode())
        await sandbox.run_command("sleep 0.02")  # as file times move in steps
        await sandbox.kernel.import_ahead("library")
        await sandbox.kernel.call_apart("/tmp", "json.loads", "{}", 60)  # which waits for the import
        yield sandbox


async def test_one_import_serves_a_call_and_the_first_cell_and_defines_no_name():
    async with after_importing_ahead() as sandbox:
        assert (await sandbox.kernel.call_apart("/tmp", "library.report", "hi", 60))["was_ahead"]
        await sandbox.run_command("touch data.csv")
        assert (await sandbox.run_python("import library as lib; lib.was_ahead")).value == "True"
        assert (await sandbox.run_python("'library' in dir()")).value == "False"
        report = await sandbox.kernel.call_apart("/tmp", "library.report", "hi", 60)
        assert (report["word"], "lib" in report["names"]) == ("hi", False)


@pytest.mark.parametrize(
    ("command", "cells", "seen"),
    [
        ("", [f"import os; os.environ['THREADS'] = '1'; {LOOK}"], (False, "1", None)),
        ("", ["import os", "os.environ['THREADS'] = '1'", LOOK], (False, "1", None)),
        (
            "echo \"import os; os.environ['THREADS'] = '1'\" > mine.py",
            [f"import mine; {LOOK}"],
            (False, "1", None),
        ),
        ("echo speed = 2 > optional.py", [LOOK], (False, None, 2)),
        ("echo speed = 3 >> /tmp/lib/library.py", [LOOK], (False, None, 3)),
        (
            "kill -9 $(grep -l 'marshal.load(request[s])' /proc/*/cmdline | cut -d/ -f3)",
            [LOOK],
            (False, None, None),
        ),
    ],
)
async def test_cells_see_what_they_would_with_nothing_imported_ahead(command, cells, seen):
    async with after_importing_ahead() as sandbox:
        assert (await sandbox.run_command(command)).exit_code == 0
        results = [await sandbox.run_python(cell) for cell in cells]
    assert (results[-1].value, results[-1].kernel_lost) == (repr(seen), None)


@pytest.mark.parametrize(
    "source", ["import warnings; warnings.warn('too old')", "raise ValueError('too old')"]
)
async def test_the_cell_shows_what_its_import_has_to_say(source):
    async with after_importing_ahead(source) as sandbox:
        cell = await sandbox.run_python("import library")
    assert "too old" in (cell.error or cell.stderr)


@pytest.mark.parametrize("settings", [{"memory_mb": 512}, {"max_processes": 7}, {"preload": ["json"]}])
@pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")
async def test_nothing_is_imported_ahead_with_tight_limits_or_a_preload(settings):
    async with after_importing_ahead(**settings) as sandbox:
        assert (await sandbox.run_python(LOOK)).value == "(False, None, None)"


async def test_a_kernel_that_has_been_used_is_never_replaced_and_no_input_is_run():
    async with LocalCodeExecToolProvider().open() as sandbox, sandbox.attach() as other:
        await sandbox.run_python("kept = 1")
        await sandbox.kernel.import_ahead("json")
        assert (await sandbox.run_python("import json; kept")).value == "1"
        await other.write_file_bytes("mine.py", b"open('ran', 'w')")
        await other.kernel.import_ahead("mine")
        assert (await other.kernel.call_apart("/tmp", "json.loads", '{"a": 1}', 60)) == {"a": 1}
        assert (await other.run_command("ls")).stdout == "mine.py\n"


@pytest.mark.parametrize(
    ("code", "packages"),
    [
        (
            "# Load; look\n\nimport os, numpy as np  # both\nimport pandas as pd\nimport re",
            ["os", "numpy", "pandas"],
        ),
        ("import matplotlib.pyplot as plt; from pandas.io import sql", ["matplotlib", "pandas"]),
        ("'''\nimport pandas\n'''", []),
        ("if False:\n    import pandas", []),
    ],
)
def test_only_the_imports_at_the_top_of_a_cell_count(code, packages):
    assert _first_imports(code) == packages
