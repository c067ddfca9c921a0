"""The kernel, as a model that is used to Jupyter meets it."""

import io
from functools import partial

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from roundpen import LocalCodeExecToolProvider
from tests.support.code_tools import result_of

PYPLOT = "import matplotlib.pyplot as plt; plt.rcParams['figure.figsize'] = 2, 2\n"


@pytest.fixture(scope="module")
async def sandbox():
    async with LocalCodeExecToolProvider(timeout=60).open() as sandbox:
        yield sandbox


@pytest.fixture
def run(sandbox):
    return lambda code, **options: result_of(sandbox, "python", code=code, **options)


async def test_a_new_kernel_has_imported_no_library_and_has_no_variables():
    async with LocalCodeExecToolProvider().open() as sandbox:
        code = "{'pandas', 'matplotlib', 'PIL', 'asyncio'} & {*__import__('sys').modules}, 'display' in globals()"
        assert (await sandbox.run_python(code)).value == "(set(), False)"


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("display(1, 'a'); print(2)", "1\n'a'\n2"),
        ("print('é'); 5;  # quiet", "é"),
        (
            "import pandas as pd\npd.DataFrame({'a': [0.5]}).style.format('{:.0%}').hide().set_caption('T')",
            "T\na\n50%",
        ),
        ("'a;'  # ;", "'a;'"),
        ("import asyncio\nawait asyncio.sleep(0)\nawait asyncio.sleep(0, 5)", "5"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, 5))", "5"),
        ("%matplotlib inline\nn = 2\n!echo {n + 1} $n '$n'; false\nn", "3 2 $n\n[Exit code 1.]\n2"),
        ("!echo a b | awk '{print $2}'", "b"),
        ("def say(word):\n    !echo {word} \\\n  too\nsay('it')", "it too"),
        ("!true\n'''\n!text''', (5\n%3)", "('\\n!text', 2)"),
        ("%%bash\nfor n in 1 2; do echo $n; done", "1\n2"),
        (
            "from IPython.display import HTML, Markdown, display\ndisplay(Markdown('# A'))\nHTML('<b>B</b>')",
            "# A\n<b>B</b>",
        ),
        (
            "class Odd:\n    def _repr_png_(self): raise OSError\n    def __repr__(self): return 'odd'\nOdd()",
            "odd",
        ),
    ],
)
async def test_a_cell_gives_what_a_notebook_would(run, code, text):
    assert (await run(code)).text == text


async def test_the_shell_and_the_file_tools_see_what_a_cell_wrote_to_an_open_file(run, sandbox):
    await run("rows = open('rows.csv', 'w'); rows.write('a'); both = open('both', 'wb+'); both.write(b'b')")
    assert (await sandbox.run_command("cat rows.csv both")).stdout == "ab"
    await run("rows.write('c'); 1 / 0")
    assert await sandbox.read_file_bytes("rows.csv") == b"ac"
    await run("rows.close(); both.close()")


async def test_flushing_after_a_cell_leaves_databases_alone():
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.run_python(
            "import os, sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal').fetchall()\n"
            "db.execute('create table t(a)'); log = open('log', 'w')"
        )
        # Emptying the write-ahead log would make each cell wait for the database's readers.
        assert (await sandbox.run_python("os.path.getsize('db-wal') > 0")).value == "True"


async def test_a_cell_that_left_no_file_open_for_writing_does_not_pay_for_a_flush():
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.run_python(
            "import sqlite3, sys; db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal')\n"
            "db.execute('create table t(a)'); source = open(sqlite3.__file__)"
        )
        assert (await sandbox.run_python("'roundpen_guest.loose_files' in sys.modules")).value == "False"


async def test_an_error_after_a_shell_line_names_its_own_line(run):
    assert "line 3, in <module>\n    1 / 0" in (await run("!echo \\\n  a\n1 / 0")).text


async def test_an_await_that_timed_out_does_not_go_on_in_a_later_cell(run):
    await run("import asyncio; go = asyncio.Event()")
    assert "Timed out" in (await run("await go.wait(); print('late')", timeout=0.5)).text
    assert (await run("go.set(); await asyncio.sleep(0); await asyncio.sleep(0, 1)")).text == "1"


async def test_a_warning_is_shown_in_each_cell_that_earns_it(run):
    for _ in range(2):
        assert "UserWarning: careful" in (await run("import warnings; warnings.warn('careful')")).text


async def test_a_module_that_was_edited_is_said_to_be_stale_until_it_is_reloaded(run):
    await run("%%writefile rates.py\nRATE = 1")
    assert (await run("import rates; rates.RATE")).text == "1"
    assert "rates.py has changed" in (await run("!sed -i s/1/2/ rates.py\nimport rates")).text
    assert (await run("import importlib; importlib.reload(rates).RATE")).text == "2"


async def test_a_wide_table_shows_every_column_and_its_long_values(run):
    names = [f"column_{number:03}" for number in range(30)]
    await run(f"import pandas as pd; table = pd.DataFrame([['x' * 80] * 30], columns={names})")
    for code in ("table.head()", "print(table)", "table.style"):
        assert (await run(code)).text.split() == [*names, "0", *["x" * 80] * 30]


@pytest.mark.parametrize("code", ["picture", "display(picture)", "picture.show()", "display(Image('p.jpg'))"])
async def test_a_picture_is_shown_and_saved(run, sandbox, code):
    await run(
        "import PIL.Image; from IPython.display import Image, display\n"
        "picture = PIL.Image.new('RGB', (2, 2)); picture.save('p.jpg')"
    )
    [image] = (await run(code)).images
    assert image.data.startswith(b"\x89PNG")
    assert image.data == await sandbox.read_file_bytes(image.path)


@pytest.mark.parametrize("show", ["fig", "display(fig)", "fig.show()", "plt.show()"])
async def test_a_figure_that_was_changed_can_be_shown_again(run, show):
    [before] = (await run(f"{PYPLOT}fig, ax = plt.subplots()\n{show}")).images
    [after] = (await run(f"ax.set_title('Sales')\n{show}")).images
    assert before.data != after.data


async def test_a_saved_picture_stands_for_its_figure_only_while_that_is_unchanged(run):
    saved = f"{PYPLOT}plt.plot([1]); plt.savefig('a.png')\n"
    assert (await run(f"{saved}plt.savefig('a.svg')")).images[0].path == "a.png"
    assert (await run(f"{saved}plt.title('Later'); plt.savefig('a.svg')")).images[0].path != "a.png"


def font_with(characters):
    """A font that draws each of the characters as a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(file := io.BytesIO())
    return file.getvalue()


async def test_a_label_uses_any_font_that_has_its_characters_or_is_said_to_have_none(run, sandbox):
    label = "\U0010ff01\U0010ff02"  # for private use, so that no font of this machine has them
    draw = partial((PYPLOT + "plt.bar([{!r}], [1]); plt.xticks(family={});").format, label)
    boxes = await run(draw(["sans-serif"]))
    assert boxes.text.startswith(f"[No installed font has {label!r}")
    assert len(boxes.text.splitlines()) == 2
    await sandbox.write_file_bytes("t.ttf", font_with(label + " $x^2"))
    await run("from matplotlib.font_manager import fontManager; fontManager.addfont('t.ttf')")
    found, asked_for = await run(draw(["sans-serif"])), await run(draw(["sans-serif", "Triangles"]))
    assert found.text.startswith("[Figures saved")
    assert found.images[0].data == asked_for.images[0].data != boxes.images[0].data
    formula = await run(f"{PYPLOT}plt.title({label!r} + ' $x^2$');")
    assert formula.text.startswith("[Figures saved")  # with no warning of a dummy symbol before it
