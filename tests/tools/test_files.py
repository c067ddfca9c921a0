from functools import partial

import pytest

from roundpen import LocalCodeExecToolProvider, ToolError
from roundpen.sandbox.files.text_files import SAMPLE
from tests.support.code_tools import shown


@pytest.fixture
async def sandbox():
    async with LocalCodeExecToolProvider(timeout=60).open() as sandbox:
        yield sandbox


@pytest.fixture
def use(sandbox):
    return partial(shown, sandbox)


@pytest.mark.parametrize(
    ("codec", "text", "old", "new", "named"),
    [
        ("cp1252", "produit;prix\ncafé;3,50\n", "café", "brûlé", "'cp1252' (a guess)"),
        ("cp1252", "id,price\n1,£5\n", "£", "€", "'cp1252' (a guess)"),
        ("cp932", "都市,人口\n東京,1400\n大阪,880\n", "大阪", "京都", "'cp932' (a guess)"),
        ("gbk", "城市,人口\n北京,2100\n上海,2400\n", "上海", "广州", "'gbk' (a guess)"),
        ("cp949", "도시,인구\n서울,950\n부산,340\n", "부산", "똠방", "'cp949' (a guess)"),
        ("cp1253", "πόλη,πληθυσμός\nΑθήνα,3\n", "Αθήνα", "Πάτρα", "'cp1253' (a guess)"),  # noqa: RUF001
        ("cp1251", "город, население\n Москва,12\n", "Москва", "Казань", "'cp1251' (a guess)"),
        ("euc_jp", "田中,東京です\n鈴木,大阪から\n" * 30 + "終", "終", "完", "'euc_jp' (a guess)"),
        ("utf-16-le", "\ufeff城市\n上海\n", "上海", "😀", "'utf-16'"),
        ("utf-16-be", "\ufeff城市\n上海\n", "上海", "😀", "'utf-16'"),
        ("utf-8", "\ufeffname\nJosé\n", "name", "año", None),
        ("utf-8", "│ ├── └── ─────\n€\n", "€", "é", None),
        ("utf-8", "# encoding='cp1252'\nname\n", "name", "東京", None),
    ],
)
async def test_a_file_is_read_and_edited_in_its_own_encoding(use, sandbox, codec, text, old, new, named):
    await sandbox.write_file_bytes("t.csv", text.encode(codec))
    note = f"\n[The file's encoding is {named}.]" if named else ""
    assert await use("read_file", path="t.csv") == text.removeprefix("\ufeff") + note
    assert await use("read_file", path="t.csv", start_line=2) == text.partition("\n")[2] + note
    await use("edit_file", path="t.csv", old=old, new=new)
    assert await sandbox.read_file_bytes("t.csv") == text.replace(old, new).encode(codec)


@pytest.mark.parametrize("codec", ["utf-8", "cp932", "utf-16"])
async def test_the_encoding_of_a_long_file_is_found_wherever_the_sample_ends(use, sandbox, codec):
    for padding in range(4):
        text = "x" * padding + "東京都の人口,1\n" * (SAMPLE // 10)
        await sandbox.write_file_bytes("long.csv", text.encode(codec))
        assert (await use("read_file", path="long.csv", start_line=SAMPLE // 10)).startswith(
            "東京都の人口,1\n"
        )


@pytest.mark.parametrize(("codec", "line"), [("cp1252", "José,café"), ("gbk", "北京,上海"), ("utf-8", "é,ü")])
async def test_the_encoding_is_found_after_a_long_start_in_ascii(use, sandbox, codec, line):
    start = "a,1\n" * SAMPLE
    await sandbox.write_file_bytes("late.csv", f"{start}{line}\n".encode(codec))
    assert (await use("read_file", path="late.csv", start_line=SAMPLE + 1)).startswith(f"{line}\n")
    hint = await use("python", code="len(open('late.csv').read())")
    assert (f"try encoding={codec!r}" in hint) == (codec != "utf-8")
    await use("edit_file", path="late.csv", old=line, new=line[::-1])
    assert await sandbox.read_file_bytes("late.csv") == f"{start}{line[::-1]}\n".encode(codec)


async def test_a_command_that_prints_another_encoding_points_to_read_file(use):
    assert "not UTF-8. read_file" in await use("shell", command=r"printf 'Jos\351'")


async def test_arguments_of_other_editors_are_not_ignored_in_silence(use, sandbox):
    await use("write_file", path="a.txt", content="1\n2")
    note = "[Ignored: offset, limit. This tool takes only path, start_line.]"
    assert await use("read_file", path="a.txt", offset=2, limit=1) == f"1\n2\n{note}"
    assert "[Ignored: cwd." in await use("shell", command="ls", cwd="/tmp")
    assert await use("edit_file", path="a.txt", old_string="2", new_string="3") == "Edited a.txt."
    for option in ({"append": True}, {"mode": "a"}):
        with pytest.raises(ToolError, match="cannot append"):
            await use("write_file", path="a.txt", content="4", **option)
    assert await sandbox.read_file_bytes("a.txt") == b"1\n3"


async def test_bytes_that_do_not_fit_the_encoding_are_pointed_out(use, sandbox):
    await sandbox.write_file_bytes("late.csv", "é\n".encode() * SAMPLE + b"caf\xe9")
    assert "not valid utf-8" in await use("read_file", path="late.csv", start_line=SAMPLE)


async def test_an_edit_that_the_encoding_cannot_hold_changes_nothing(use, sandbox):
    await sandbox.write_file_bytes("t.csv", b"name\nJos\xe9\n")
    with pytest.raises(ToolError, match=r"'cp1252'.* has no '東'"):
        await use("edit_file", path="t.csv", old="name", new="東京")
    assert await sandbox.read_file_bytes("t.csv") == b"name\nJos\xe9\n"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\nd\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\nd\n"),
        (b"a\r\nb\r\nc\nd\n", "d", "x\ny", b"a\r\nb\r\nc\nx\ny\n"),
        (b"a\r\nb\r\nc", "\nb\n", "\n", b"a\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\rb\r", "a\nb", "b\na", b"b\ra\r"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
    ],
)
async def test_an_edit_takes_the_line_ends_of_its_place(use, sandbox, before, old, new, after):
    await sandbox.write_file_bytes("e", before)
    await use("edit_file", path="e", old=old, new=new)
    assert await sandbox.read_file_bytes("e") == after


async def test_occurrences_that_overlap_are_not_taken_for_one(use):
    await use("write_file", path="e", content="c\nc\nc\n")
    with pytest.raises(ToolError, match="2 times"):
        await use("edit_file", path="e", old="c\nc", new="d")


async def test_a_line_past_the_end_does_not_make_a_file_look_empty(use):
    await use("write_file", path="e", content="one\n")
    assert await use("read_file", path="e", start_line=5) == "[The file has fewer than 5 lines.]"


@pytest.mark.parametrize(
    ("tool", "move"), [("shell", {"command": "cd app"}), ("python", {"code": "import os; os.chdir('app')"})]
)
async def test_a_path_that_code_would_read_differently_is_spelled_out(use, tool, move):
    assert await use("write_file", path="app/note.txt", content="hi") == "Wrote app/note.txt (2 B)."
    await use(tool, **move)
    with pytest.raises(ToolError, match=r"Did you mean /workspace/app/note\.txt\?"):
        await use("read_file", path="note.txt")
    assert await use("write_file", path="note.txt", content="ho") == "Wrote /workspace/note.txt (2 B)."
    assert await use("read_file", path="note.txt") == (
        "ho\n[This is /workspace/note.txt. There is also /workspace/app/note.txt.]"
    )


async def test_a_tilde_is_the_shells_home_folder_which_is_not_handed_over(use):
    assert "will not be handed over" in await use("write_file", path="~/home.txt", content="hi")
    await use("edit_file", path="~/home.txt", old="hi", new="ho")
    assert (
        await use("shell", command="cat ~/home.txt; ls") == await use("read_file", path="~/home.txt") == "ho"
    )


async def test_a_read_only_place_points_to_the_workspace(use):
    with pytest.raises(ToolError, match="Save files in the workspace, /workspace"):
        await use("write_file", path="/mnt/data/totals.csv", content="")
    assert "Save files in the workspace" in await use("shell", command="mkdir -p /mnt/data")


async def test_a_module_that_was_just_edited_is_not_run_from_its_old_bytecode(use):
    command = "touch -d 2020-01-01 rate.py; env -u PYTHONDONTWRITEBYTECODE python3 -c 'import rate; print(rate.RATE)'"
    await use("write_file", path="rate.py", content="RATE = 1")
    assert await use("shell", command=command) == "1"
    await use("edit_file", path="rate.py", old="1", new="2")
    assert await use("shell", command=command) == "2"
