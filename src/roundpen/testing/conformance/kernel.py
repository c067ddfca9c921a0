"""The Python kernel."""

import pytest

from roundpen.testing.conformance.support import need_module, output_of, value_of, wait_until

PNG = b"\x89PNG\r\n\x1a\n"


class Kernel:
    async def test_variables_last_and_the_last_expression_is_the_value(self, sandbox):
        cells = [
            "x = 20",
            "def f():\n    return x + 1\n",
            "1; f() * 2",
            "'text'",
            "None",
            "",
            "# note",
            "x\ny = 1",
        ]
        assert [await value_of(sandbox, cell) for cell in cells] == [None, None, "42", "'text'", *[None] * 4]

    async def test_the_streams_and_the_value_are_kept_apart(self, sandbox):
        cell = await sandbox.run_python("import sys; print('売上'); print('err', end='', file=sys.stderr); 3")
        assert (cell.stdout, cell.stderr, cell.value, cell.error) == ("売上\n", "err", "3", None)
        assert (cell.images, cell.timed_out, cell.truncated, cell.kernel_lost) == ([], False, False, None)

    async def test_an_error_keeps_the_output_and_shows_the_lines_of_the_cells(self, sandbox):
        await value_of(sandbox, "def share(n):\n    return 100 / n")
        cell = await sandbox.run_python("kept = 1\nprint('stage1')\nshare(0)\nprint('stage2')")
        assert (cell.stdout, cell.value) == ("stage1\n", None)
        assert "line 3, in <module>\n    share(0)" in cell.error
        assert "line 2, in share\n    return 100 / n" in cell.error
        assert cell.error.endswith("ZeroDivisionError: division by zero")
        assert cell.error.count('File "') == 2
        assert await value_of(sandbox, "kept") == "1"

    async def test_a_cell_with_a_syntax_error_does_not_run_at_all(self, sandbox):
        cell = await sandbox.run_python("print('ran')\nx = = 1")
        assert cell.stdout == ""
        assert "x = = 1" in cell.error
        assert "SyntaxError" in cell.error
        assert cell.error.count('File "') == 1

    async def test_errors_of_every_kind_cost_no_variables(self, sandbox):
        await value_of(sandbox, "kept = 1")
        cells = {
            "raise SystemExit(3)": "SystemExit: 3",
            "raise KeyboardInterrupt": "KeyboardInterrupt",
            "def f(): f()\nf()": "RecursionError",
            "class Odd:\n    def __repr__(self): raise OSError('no repr')\nOdd()": "no repr",
            "class Mute(Exception):\n    def __str__(self): raise OSError\nraise Mute": "Mute",
            "'a\0b'": "null bytes",
        }
        for code, message in cells.items():
            assert message in (await sandbox.run_python(code)).error
        assert await value_of(sandbox, "kept") == "1"

    async def test_output_of_subprocesses_and_of_c_code_is_caught_in_order(self, sandbox):
        code = (
            "import os, ctypes; print('a'); os.system('echo b; echo e >&2'); _ = ctypes.CDLL(None).puts(b'c')"
        )
        cell = await sandbox.run_python(code)
        assert (cell.stdout, cell.stderr, cell.error) == ("a\nb\nc\n", "e\n", None)

    async def test_code_that_asks_for_input_gets_end_of_file(self, sandbox):
        for code in ("input()", "import getpass; getpass.getpass()"):
            assert "EOFError" in (await sandbox.run_python(code, timeout=30)).error
            assert await value_of(sandbox, "'next'") == "'next'"

    async def test_text_that_cannot_be_encoded_comes_back_as_text_that_can(self, sandbox):
        cell = await sandbox.run_python(
            r"import os; print('\udc80'); os.write(2, b'\xff'); raise OSError('\udc80')"
        )
        assert (cell.stdout, cell.stderr) == ("\\udc80\n", "\ufffd")
        assert b"OSError" in cell.error.encode()

    async def test_huge_output_and_a_huge_value_are_cut_and_say_so(self, sandbox):
        cell = await sandbox.run_python("print('first' + 'x' * 11_000_000 + 'last'); 'y' * 50_000_000")
        assert cell.truncated
        assert (cell.stdout[:5], cell.stdout[-5:]) == ("first", "last\n")
        assert cell.stdout.count("x") + cell.omitted_bytes == 11_000_000
        assert len(cell.value) <= 10 * 1024**2
        assert cell.value.count("left out") == 1

    async def test_what_a_thread_prints_between_cells_stays_out_of_the_next(self, sandbox):
        script = "until [ -e go ]; do sleep .02; done; seq 100000; touch printed"
        await value_of(
            sandbox, f"import os, threading; threading.Thread(target=os.system, args=[{script!r}]).start()"
        )
        await wait_until(sandbox, "touch go; [ -e printed ]")
        assert (await sandbox.run_python("print('mine')")).stdout == "mine\n"

    async def test_the_kernel_works_in_the_workspace_and_imports_from_it(self, sandbox):
        assert await value_of(sandbox, "import os; os.getcwd()") == repr(sandbox.workspace)
        await sandbox.write_file_bytes("helper.py", b"ANSWER = 42")
        assert await value_of(sandbox, "import helper; open('made', 'w').close(); helper.ANSWER") == "42"
        assert await output_of(sandbox, "ls made") == "made\n"

    async def test_what_cells_define_can_be_pickled_and_used_by_worker_processes(self, sandbox):
        await value_of(
            sandbox, "import multiprocessing, pickle\ndef double(n): return 2 * n\nclass Row: pass"
        )
        assert await value_of(sandbox, "type(pickle.loads(pickle.dumps(Row()))) is Row") == "True"
        pool = "with multiprocessing.get_context('fork').Pool(2) as pool: doubled = pool.map(double, [1, 2])"
        assert await value_of(sandbox, f"{pool}\ndoubled") == "[2, 4]"

    async def test_a_cell_that_forks_is_answered_once(self, sandbox):
        assert (
            await value_of(sandbox, "import os\nif (pid := os.fork()): os.waitpid(pid, 0)\nbool(pid)")
            == "True"
        )
        assert await value_of(sandbox, "'next'") == "'next'"

    @pytest.mark.parametrize(("death", "status"), [("os._exit(9)", "9"), ("os.kill(os.getpid(), 9)", "137")])
    async def test_a_kernel_that_dies_is_replaced_and_the_cell_is_not_run_again(self, sandbox, death, status):
        await value_of(sandbox, "import os; precious = 1")
        cell = await sandbox.run_python(f"print('stage1'); os.system('echo ran >>log'); {death}", timeout=60)
        assert (cell.stdout, cell.timed_out) == ("stage1\n", False)
        assert f"exit code {status}" in cell.error
        assert "precious" in cell.kernel_lost
        after = await sandbox.run_python("print(2); precious")
        assert (after.stdout, after.kernel_lost) == ("2\n", None)
        assert "NameError" in after.error
        assert await sandbox.read_file_bytes("log") == b"ran\n"

    async def test_a_death_between_cells_is_told_with_the_next_which_still_runs(self, sandbox):
        pid = await value_of(sandbox, "import os; precious = 1; os.getpid()")
        await wait_until(sandbox, f"! kill -9 {pid}")
        cell = await sandbox.run_python("1 + 1")
        assert (cell.value, cell.error) == ("2", None)
        assert "precious" in cell.kernel_lost
        assert (await sandbox.run_python("3")).kernel_lost is None

    async def test_a_death_is_noticed_while_the_kernels_child_holds_its_pipes(self, sandbox):
        cell = await sandbox.run_python(
            "import os, time\nif not os.fork(): time.sleep(300)\nos._exit(1)", timeout=60
        )
        assert not cell.timed_out
        assert "exit code 1" in cell.kernel_lost

    async def test_every_figure_comes_back_once_as_an_image_and_a_file(self, sandbox):
        await need_module(sandbox, "matplotlib")
        await value_of(sandbox, "import matplotlib.pyplot as plt; plt.rcParams['figure.figsize'] = 2, 1")
        cells = {
            "plt.plot([1, 2]); plt.show(); plt.bar([1], [2]); plt.show()": 2,
            "plt.plot([3, 1])": 1,
            "1 + 1": 0,
            "plt.plot([5, 9]); plt.savefig('named.png')": 1,
            "plt.scatter([1], [1]); 1 / 0": 1,
        }
        images = []
        for code, count in cells.items():
            cell = await sandbox.run_python(code)
            assert (len(cell.images), cell.stderr) == (count, "")
            assert [image.data for image in cell.images] == [
                await sandbox.read_file_bytes(f) for f in cell.figures
            ]
            images += cell.images
        assert all(image.data.startswith(PNG) for image in images)
        assert len({image.data for image in images}) == len({image.path for image in images}) == 5
        assert images[3].path == "named.png"
