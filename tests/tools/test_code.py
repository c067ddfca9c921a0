import json
import re
from functools import partial

import pytest

from roundpen import LocalCodeExecToolProvider, ToolError
from roundpen.tools.code import REDRAWN
from roundpen.tools.long_results import MAX_SHOWN
from tests.support.code_tools import result_of


@pytest.fixture(scope="module")
async def sandbox():
    async with LocalCodeExecToolProvider(timeout=20).open() as sandbox:
        yield sandbox


@pytest.fixture
def use(sandbox):
    return partial(result_of, sandbox)


async def test_a_failing_command_shows_both_streams_and_its_exit_code(use):
    result = await use("shell", command="echo out; echo err >&2; exit 124")
    assert (result.text, result.is_error) == ("out\nerr\n[Exit code 124.]", True)


@pytest.mark.parametrize(
    ("name", "arguments", "fate"),
    [
        ("shell", {"command": "echo stage1; sleep 60"}, "It was ended"),
        ("python", {"code": "import time; print('stage1'); time.sleep(60)"}, "Variables are kept"),
        ("python", {"code": "print('stage1'); kept = 1; sum(range(10**13))"}, r"are lost \(.*kept"),
    ],
)
async def test_a_timeout_names_its_limit_and_what_survived(use, name, arguments, fate):
    text = (await use(name, timeout=0.5, **arguments)).text
    assert text.startswith("stage1\n")
    assert re.search(r"the timeout was 0\.5 s, and it ran for \d+\.\d s", text)
    assert re.search(fate, text)


async def test_a_kernel_that_died_between_calls_is_reported_once(use):
    pid = (await use("python", code="import os; precious = 1; os.getpid()")).text
    await use("shell", command=f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep .01; done")
    assert re.fullmatch(
        r"2\n\[.*exit code 137.*are lost \(.*precious.*", (await use("python", code="2")).text
    )
    assert (await use("python", code="2")).text == "2"


@pytest.mark.parametrize("over", [-1, 0, 1])
async def test_long_output_is_marked_and_can_be_read_in_full(use, sandbox, over):
    whole = json.dumps("x" * (MAX_SHOWN + over - 2))
    text = (await use("python", code=f"print({whole!r})")).text
    if over <= 0:
        assert text == whole
    else:
        path = re.search(r"1 characters left out \(truncated; they are in (\S+)\)", text)[1]
        assert await sandbox.read_file_bytes(path) == whole.encode()


async def test_a_flood_gives_the_model_its_head_its_tail_and_its_size(use):
    text = (await use("shell", command="echo head; head -c 30000000 /dev/zero | tr '\\0' x; echo tail")).text
    assert (text[:4], len(text) < MAX_SHOWN + 200) == ("head", True)
    assert text.endswith("tail\n[Too much output: 19,514,314 more bytes were not kept.]")


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("np.ones(1)", "Add `import numpy as np`"),
        ("statistics.mean([1])", "Add `import statistics`"),
        ("open('Sales Data.csv')", "Similar files in /workspace: 'in/sales_data.csv'"),
        ("import nothing_of_the_kind", "no network"),
        ("raise ModuleNotFoundError(\"No module named 'IPython'\")", "`display` needs none"),
        ("%timeit 1", "plain Python"),
        ("import pandas; pandas.DataFrame({'Age': []})['age']", ".columns"),
        ("import pandas; t = pandas.DataFrame({'Age': [1]}); t['age']", "DataFrame of 1 rows: 'Age' (int64)"),
        ("import math; math.fmean([1])", "write `from statistics import fmean`"),
        ("import math; math.stats.means.fmean([1])", "write `from statistics import fmean`"),
        ("import pandas; t = pandas.DataFrame({'n': ['1 kg']}); t.n.mean()", "convert it first. `t` is a"),
        ("from math import fmean", "write `from statistics import fmean`"),
        ("fmean([1])", "write `from statistics import fmean`"),
        ("print(mean)", "No code that has run defines `mean`"),
        ("input('Name? ')", "Nobody can type"),
        ("open('/usr/totals.csv', 'w')", "Save files in the workspace, /workspace."),
        ("quiet = 1", "print it"),
    ],
)
async def test_common_mistakes_come_with_a_hint(use, code, hint):
    await use("write_file", path="in/sales_data.csv", content="")
    assert hint in (await use("python", code=code)).text


async def test_python_that_is_sent_to_the_shell_comes_with_a_hint(use):
    assert "This is Python" in (await use("shell", command="print(1)")).text
    assert "This is Python" not in (await use("shell", command="ls -l / nothing")).text


async def test_a_commands_errors_stand_where_they_happened(use):
    text = (await use("shell", command="echo one\nnothing_here 'a b'\necho three # it's the end")).text
    assert re.fullmatch(r"one\n.*line 2: nothing_here: command not found\nthree", text)
    assert "`echo )'" in (await use("shell", command="echo )")).text


@pytest.mark.parametrize(
    ("written", "seen"),
    [
        ("".join(f"\r{n:>20}" for n in range(2000)) + "\nresult", f"{1999:>20}\nresult"),
        ("50%\r100%\r", "100%"),
        ("50%\r   \rresult", "result"),
        ("\rout 0\n\rin 0\x1b[A\n\rin 1\x1b[A\rout 1\n\nresult", "out 1\nin 1\nresult"),
        ("a\r\n\x1b[32m1\x1b[0m\b\r\x1b[2K2\r\nb\r\n", "a\n2\nb"),
    ],
    ids=["counter", "trailing", "erased", "nested", "coloured"],
)
async def test_a_redrawn_line_shows_its_last_state(use, sandbox, written, seen):
    await sandbox.write_file_bytes("bar", written.encode())
    command = await use("shell", command="cat /workspace/bar")
    cell = await use("python", code="print(open('bar', newline='').read(), end='')")
    assert command.text == cell.text == f"{seen}\n[{REDRAWN}]"


async def test_lines_that_end_in_crlf_are_all_kept(use):
    assert (await use("shell", command=r"printf 'a\r\nb\r\nc'")).text == "a\r\nb\r\nc"


async def test_figures_are_named_and_offered(use):
    code = "import matplotlib.pyplot as plt; plt.plot([1]); plt.show(); plt.plot([2]); plt.savefig('own.png')"
    result = await use("python", code=code)
    assert result.text == "[Figures saved: figures/figure-1.png, own.png]"
    await use("python", code="plt.savefig('late.png')")  # a notebook would save a blank page
    assert (await use("view_image", path="late.png")).images[0].data == result.images[1].data


async def test_a_long_file_is_read_in_pages_with_nothing_skipped(use):
    await use("shell", command="seq 9000 >/workspace/long")
    lines, start = [], 1
    while start:
        page, _, rest = (await use("read_file", path="long", start_line=start)).text.partition(
            "[... truncated"
        )
        lines += page.split()
        start = rest and int(re.search(r"start_line=(\d+)", rest)[1])
    assert lines == [str(number) for number in range(1, 9001)]


async def test_a_line_that_is_too_long_for_a_page_is_said_to_be_cut(use, sandbox):
    await sandbox.write_file_bytes("wide", b"\n" + b"x" * 2 * MAX_SHOWN + b"\nlast")
    assert (await use("read_file", path="wide")).text == "\n[... truncated: read on with start_line=2 ...]"
    page = (await use("read_file", path="wide", start_line=2)).text
    assert page.endswith("x\n[... truncated: line 2 goes on, so use python for it. Next is start_line=3 ...]")


async def test_a_kernel_that_dies_as_its_variables_are_copied_is_reported_with_the_next_cell(use, sandbox):
    kill = "def __reduce__(self): os.kill(os.getppid(), 9); os._exit(0)"
    await use("python", code=f"import os\nclass Fatal:\n    {kill}\nfatal = Fatal()")
    with pytest.raises(OSError, match="the kernel had died"):
        await sandbox.kernel.save("/tmp/copy", max_bytes=1024)
    assert re.search(r"are lost \(.*fatal", (await use("python", code="2")).text)
    assert (await use("python", code="3")).text == "3"


async def test_an_edit_keeps_line_ends_other_bytes_and_the_mode(use, sandbox):
    await sandbox.write_file_bytes("e", b"a\r\nb\xe9\r\nc\r\nc\r\n")
    await use("shell", command="chmod +x /workspace/e")
    for old, count in (("c", 2), ("z", 0)):
        with pytest.raises(ToolError, match=f"{count} times"):
            await use("edit_file", path="e", old=old, new="")
    await use("edit_file", path="e", old="c\nc", new="d\ne")
    assert await sandbox.read_file_bytes("e") == b"a\r\nb\xe9\r\nd\r\ne\r\n"
    assert not (await use("shell", command="test -x /workspace/e")).is_error


async def test_the_wrong_kind_of_file_is_named_as_such(use, sandbox):
    await sandbox.write_file_bytes("b.png", b"\0\1")
    with pytest.raises(ToolError, match="not text"):
        await use("read_file", path="b.png")
    with pytest.raises(ToolError, match="not a PNG"):
        await use("view_image", path="b.png")
