"""`finished` means that every output is whole and on the host, with what it refers to."""

import errno
import json
import random
import sqlite3
import zipfile
from contextlib import closing

import pytest

from roundpen import Agent, LocalCodeExecToolProvider, RoundpenWarning, tool
from roundpen.cli.execute import execute, live_view, print_result
from roundpen.guest import archive
from roundpen.sandbox.files.references import references_in
from roundpen.sandbox.files.systems import HostFiles
from roundpen.testing import ScriptedClient, call
from tests.support.agents import tree_of

SANDBOX = LocalCodeExecToolProvider()
OPEN_ZIP = "import zipfile; z = zipfile.ZipFile('a.zip', 'w'); z.writestr('x', 'y' * 100)"
OPEN_DATABASE = (
    "import sqlite3; db = sqlite3.connect('s.db'); db.execute('pragma journal_mode=wal'); "
    "db.execute('create table if not exists t (n)'); db.execute('insert into t values (7)')"
)


def python(code):
    return call("python", code=code)


def write(path, content):
    return call("write_file", path=path, content=content)


def finish(*paths, answer="Done."):
    return call("finish", answer=answer, paths=list(paths))


async def run(script, out, inputs=None, tools=(), **settings):
    agent = Agent(ScriptedClient(script), "lead", tools=[SANDBOX, *tools], **settings)
    async with agent.session(input_files=inputs, output_dir=out) as session:
        return await session.run("Do it.")


def told(result):
    return "\n".join(each.content for each in result.history[0][2:] if each.role != "assistant")


def rows_of(path):
    with closing(sqlite3.connect(path)) as database:
        return [n for (n,) in database.execute("select n from t")]


@pytest.fixture
def full_disk(monkeypatch):
    """The host has room for no file of over 1,000 bytes, and a write fails half way."""
    write_all = archive.write_all

    def fail(fd, data):
        write_all(fd, data[:1000])
        if len(data) > 1000:
            raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(archive, "write_all", fail)


@pytest.mark.parametrize(("ending", "turns"), [(finish("rows.csv", "b.bin"), 2), ("Done.", 2), ("unused", 1)])
async def test_files_that_were_left_open_arrive_whole_at_no_extra_turn(tmp_path, ending, turns):
    code = (
        "fs = [open('rows.csv', 'w'), open('b.bin', 'wb')]; fs[0].write('a,b\\n' * 5000); fs[1].write(b'1')"
    )
    result = await run([python(code), ending], tmp_path, max_turns=turns)
    assert tree_of(tmp_path) == {"rows.csv": b"a,b\n" * 5000, "b.bin": b"1"}
    assert (result.status, result.omitted) == ("finished" if turns == 2 else "max_turns", {})


@pytest.mark.parametrize("ending", [finish("book.xlsx"), "Done."])
async def test_the_model_is_sent_back_to_close_a_workbook(tmp_path, ending):
    code = "import pandas as pd; w = pd.ExcelWriter('book.xlsx'); pd.DataFrame({'a': [1]}).to_excel(w)"
    result = await run([python(code), ending, python("w.close()"), ending], tmp_path)
    assert "book.xlsx (still open in Python" in told(result)
    assert (result.status, zipfile.is_zipfile(tmp_path / "book.xlsx")) == ("finished", True)


@pytest.mark.parametrize("turns", [2, 3])
async def test_a_file_that_stays_open_is_reported_and_the_answer_is_kept(tmp_path, turns):
    result = await run([python(OPEN_ZIP), "Done.", "Done."], tmp_path, max_turns=turns)
    assert (result.status, result.answer, list(result.omitted)) == ("error", "Done.", ["a.zip"])
    assert "a.zip" in result.error
    assert list(tree_of(tmp_path)) == ["a.zip.partial"]


async def test_a_file_that_a_background_job_still_writes_is_incomplete_but_its_log_is_not(tmp_path):
    job = call("shell", command="exec 5>rows.csv 6>job.log; echo 1 >&5; echo up >&6; sleep 600 &")
    result = await run([job, "Done.", "Done."], tmp_path)
    assert result.omitted == {"rows.csv": "a background process is still writing it"}
    assert tree_of(tmp_path) == {"rows.csv.partial": b"1\n", "job.log": b"up\n"}


@pytest.mark.parametrize("ending", [finish("s.db"), "Done."])
async def test_a_database_arrives_as_one_file_once_its_rows_are_committed(tmp_path, ending):
    result = await run([python(OPEN_DATABASE), ending, python("db.commit()"), ending], tmp_path)
    assert "not committed" in told(result)
    assert (result.status, list(tree_of(tmp_path)), rows_of(tmp_path / "s.db")) == ("finished", ["s.db"], [7])


@pytest.mark.parametrize("paths", [["s.db"], []])
async def test_a_database_brings_its_journal_both_ways_and_under_a_new_name(tmp_path, paths):
    with closing(sqlite3.connect(tmp_path / "s.db")) as mine:
        mine.executescript("pragma journal_mode=wal; create table t (n); insert into t values (1)")
        crash = call("shell", command=f'python3 -c "{OPEN_DATABASE}; db.commit(); import os; os._exit(0)"')
        result = await run([crash, finish(*paths)], tmp_path, inputs=tmp_path / "s.db")
        assert (result.status, result.moved_aside) == ("finished", {})
        assert (rows_of(tmp_path / "s.db"), rows_of(tmp_path / "s.output.db")) == ([1], [1, 7])


async def test_an_input_that_changes_during_the_upload_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "s.txt").write_bytes(b"old")
    pack = HostFiles.pack

    async def write_and_pack(self, paths, send):
        (tmp_path / "s.txt").write_bytes(b"new")
        await pack(self, paths, send)

    monkeypatch.setattr(HostFiles, "pack", write_and_pack)
    with pytest.warns(RoundpenWarning, match="s.txt changed while it was copied"):
        await run(["Done."], tmp_path / "out", inputs=tmp_path / "s.txt")


@pytest.mark.parametrize(
    ("path", "mention"),
    [
        ("/tmp/totals.csv", "The totals are in /tmp/totals.csv."),
        ("/tmp/my totals.csv", "See `/tmp/my totals.csv`, not /etc/passwd or /tmp"),
        ("/tmp/a/totals.csv", "[Totals](sandbox:/tmp/a/totals.csv)"),
    ],
)
async def test_a_file_outside_the_workspace_is_handed_over_if_the_answer_names_it(tmp_path, path, mention):
    script = [[write(path, "1"), write("/tmp/scratch.csv", "2"), write("b", "3")], finish(answer=mention)]
    result = await run(script, tmp_path)
    assert (result.status, tree_of(tmp_path)) == ("finished", {path.rpartition("/")[2]: b"1", "b": b"3"})


async def test_a_file_from_outside_does_not_take_the_name_of_one_inside(tmp_path):
    result = await run([[write("/tmp/t.csv", "1"), write("t.csv", "2")], "See /tmp/t.csv"], tmp_path)
    assert (result.status, tree_of(tmp_path)) == ("finished", {"tmp/t.csv": b"1", "t.csv": b"2"})


@pytest.mark.parametrize("mention", ["See a.csv and `b 2.csv`.", "See /workspace/b 2.csv"])
async def test_a_new_file_that_the_answer_mentions_comes_with_those_that_are_named(tmp_path, mention):
    (given := tmp_path / "in.csv").write_text("0")
    writes = [write(name, "1") for name in ("a.csv", "b 2.csv", "scratch.csv", "copy/a.csv")]
    await run([writes, finish("a.csv", answer=f"From in.csv. {mention}")], tmp_path / "out", inputs=given)
    assert set(tree_of(tmp_path / "out")) == {"a.csv", "b 2.csv"}


async def test_a_file_that_was_saved_after_leaving_the_workspace_is_handed_over(tmp_path):
    await run(
        [python("import os; os.chdir('/tmp'); open('t.csv', 'w').write('1')"), "Saved t.csv."], tmp_path
    )
    assert tree_of(tmp_path) == {"t.csv": b"1"}


@pytest.mark.parametrize(
    ("second", "delivered"), [("/workspace/app/r.csv", {"app/r.csv"}), ("r.csv", {"r.csv", "app/r.csv"})]
)
async def test_a_name_that_means_another_file_in_the_shell_is_asked_about(tmp_path, second, delivered):
    work = call("shell", command="echo old >r.csv; mkdir app; cd app; echo new >r.csv")
    result = await run([work, finish("r.csv"), finish(second)], tmp_path)
    assert "/workspace/app/r.csv, so give the full path" in told(result)
    assert (result.status, set(tree_of(tmp_path))) == ("finished", delivered)


WRITING_THREAD = """import threading, time
f = open('r.csv', 'w')
def work():
    while True: f.write('1\\n'); time.sleep(0.01)
threading.Thread(target=work, daemon=True).start()"""


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (python(WRITING_THREAD), "r.csv"),
        (call("shell", command="echo 0 >r.csv; while :; do echo 1 >>r.csv; sleep 0.01; done &"), "r.csv"),
        (call("shell", command="exec 5>r.out; echo 1 >&5; sleep 600 &"), "r.out"),
        (python("import gzip; g = gzip.open('m.pgz', 'wb'); g.write(b'abc' * 1000)"), "m.pgz"),
        (python("import pandas as pd; w = pd.ExcelWriter('b.xlsx'); del w"), "b.xlsx"),
        (python(f"{OPEN_ZIP}; z.fp.flush(); import os; os._exit(1)"), "a.zip"),
        (call("shell", command="printf 'PAR1 half' >t.parquet"), "t.parquet"),
    ],
)
async def test_a_file_that_its_writer_has_not_completed_is_never_delivered_as_whole(tmp_path, work, name):
    result = await run([work, finish(name), finish(name)], tmp_path)
    assert (result.status, list(result.omitted), (tmp_path / name).exists()) == ("error", [name], False)


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (python("import pandas as pd; w = pd.ExcelWriter('b.xlsx')"), "b.xlsx"),
        (python("import tarfile; t = tarfile.open('a.tar', 'w'); t.add('/etc/passwd')"), "a.tar"),
        (call("shell", command="exec 5>r.csv; echo 1 >&5; sleep 600 &"), "r.csv"),
    ],
)
@pytest.mark.parametrize("is_mended", [False, True])
async def test_a_resume_does_not_make_an_incomplete_file_whole(tmp_path, work, name, is_mended):
    async def go(script, **options):
        async with Agent(ScriptedClient(script), "lead", tools=[SANDBOX]).session(**options) as session:
            return await session.run("Do it.")

    script = [work, finish(name), finish(name)]
    first = await go(script, runs_dir=tmp_path)
    assert first.status == "error"
    mend = [
        python("t = None; import gc; gc.collect()"),
        call("shell", command=f"echo whole >{name}"),
    ] * is_mended
    second = await go([*script, *mend, finish(name)], resume=first.run_dir, output_dir=tmp_path / "out")
    assert (second.status, list(second.omitted)) == (("finished", []) if is_mended else ("error", [name]))
    assert (tmp_path / "out" / name).exists() == is_mended


async def test_a_report_brings_what_it_refers_to_at_any_depth(tmp_path):
    files = {
        "doc/report.md": "![Sales](../figs/a%20b.svg) [more](page.html#top) `![x](quoted.png)`",
        "doc/page.html": '<link rel="stylesheet" href="css/s.css?v=2"><a href="report.md">Back</a>',
        "doc/css/s.css": "body { background: url(../bg.png) }",
        "doc/bg.png": "png",
        "figs/a b.svg": "<svg/>",
    }
    writes = [write(*each) for each in {**files, "doc/quoted.png": "x"}.items()]
    result = await run([writes, finish("doc/report.md")], tmp_path)
    assert (result.status, set(tree_of(tmp_path))) == ("finished", set(files))


@pytest.mark.parametrize(
    ("name", "text", "paths"),
    [
        ("r.md", "![a][1] <img src='b.png'>\n\n[1]: <a 1.png> 'Title'", ["a 1.png", "b.png"]),
        ("r.md", "```\n![a](a.png)\n```\n[a](https://x.org/a.png) [b](#b) [c](mailto:c@x.org)", []),
        ("r.HTML", "<img srcset='a.png 1x, b.png 2x'><p style='background:url(c.png)'>", ["a.png", "b.png", "c.png"]),
        ("r.html", "<style>@import 'a.css';</style><!-- <img src=b> --><script>'<img src=c>'</script>", ["a.css"]),
        ("r.html", "<img src='{{ logo }}'><img src='//cdn/a.png'><img src='data:image/png;base64,AA=='>", []),
        ("r.svg", "<svg><image xlink:href='a.png'/><use href='#b'/></svg>", ["a.png"]),
        ("r.css", '/* url(a.png) */ p { src: url("b (1).woff") }', ["b (1).woff"]),
    ],
)  # fmt: skip
def test_references_are_found_as_a_browser_would_follow_them(name, text, paths):
    assert [each.path for each in references_in(name, text.encode())] == paths


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("gone.png", "missing"),
        ("C.PNG", "missing"),
        ("/tmp/c.png", "outside"),
        ("/workspace/c.png", "relative"),
    ],
)
async def test_the_model_is_sent_back_to_a_reference_that_would_be_broken(tmp_path, target, reason):
    made = [write("r.md", f"![]({target})"), write("c.png", "png"), write("/tmp/c.png", "png")]
    result = await run([made, finish("r.md"), write("r.md", "![](c.png)"), finish("r.md")], tmp_path)
    assert f"{target} (r.md refers to it" in told(result)
    assert reason in told(result)
    assert (result.status, set(tree_of(tmp_path))) == ("finished", {"r.md", "c.png"})


async def test_editing_an_input_neither_blames_its_broken_links_nor_copies_its_neighbours(tmp_path):
    (project := tmp_path / "p").mkdir()
    (project / "README.md").write_text("![](gone.png) [Guide](guide.md)")
    (project / "guide.md").write_text("Guide")
    result = await run([call("shell", command="echo >>p/README.md"), "Done."], tmp_path / "o", inputs=project)
    assert (result.status, list(tree_of(tmp_path / "o"))) == ("finished", ["p/README.md"])


async def test_naming_a_link_that_leads_out_is_refused(tmp_path):
    link = call("shell", command="echo 1 >/tmp/t.csv; ln -s /tmp/t.csv t.csv")
    result = await run([link, finish("t.csv")], tmp_path, max_turns=2)
    assert (result.status, "'t.csv' cannot be handed over" in told(result)) == ("max_turns", True)


@pytest.mark.parametrize(
    "failing", [python("1 / 0"), call("shell", command="false"), call("pyhton"), finish("x")]
)
async def test_an_answer_beside_a_call_that_fails_is_not_final(tmp_path, failing):
    result = await run([[failing, finish(answer="Saved.")], finish(answer="It failed.")], tmp_path)
    assert (result.status, result.answer) == ("finished", "It failed.")


def test_a_failed_write_shows_in_the_json_and_the_exit_status(tmp_path, full_disk, capsys):
    (tmp_path / "big").write_text("mine")
    script = [call("shell", command="seq 5000 >big; echo 1 >small; mkfifo pipe"), "Done."]
    session = Agent(ScriptedClient(script), "lead", tools=[SANDBOX]).session(output_dir=tmp_path)
    with live_view() as view:
        status = execute(session, lambda: session.run("Do it."), view)
    print_result(session.result, as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert (status, summary["status"], summary["answer"]) == (1, "error", "Done.")
    assert summary["omitted"] == {"pipe": "a special file", str(tmp_path / "big"): "No space left on device"}
    assert (summary["renamed"], summary["moved_aside"]) == ({}, {})
    assert tree_of(tmp_path) == {"big": b"mine", "small": b"1\n"}


@pytest.mark.parametrize("mode", ["own", "fork", "shared"])
async def test_open_files_are_whole_on_their_way_to_a_child_and_back(tmp_path, mode):
    work = python("g = open('copy.txt', 'w'); g.write(open('in.txt').read())")
    child = Agent(ScriptedClient([work, "Done."]), "child", tools=[SANDBOX]).to_tool(sandbox=mode)
    script = [
        python("f = open('in.txt', 'w'); f.write('7')"),
        call("child", task="Go.", input_files=["in.txt"]),
    ]
    await run([*script, "Done."], tmp_path, tools=[child])
    assert tree_of(tmp_path)["copy.txt" if mode == "shared" else "child-1/copy.txt"] == b"7"


async def test_a_parent_hears_of_a_childs_incomplete_output_before_it_may_finish(tmp_path):
    child = Agent(ScriptedClient([python(OPEN_ZIP), "Done.", "Done."]), "child", tools=[SANDBOX]).to_tool()
    result = await run([[call("child", task="Go."), finish()], "It failed."], tmp_path, tools=[child])
    assert "child-1 ended with status: error\nNot all outputs were delivered: a.zip" in told(result)
    assert result.answer == "It failed."


async def test_a_child_that_runs_out_of_turns_passes_on_what_it_found(tmp_path):
    script = [["So far the total is 4217.", python("print('x' * 9000)")], python("print(4217 + 100)")]
    child = Agent(ScriptedClient(script), "child", tools=[SANDBOX], max_turns=2).to_tool()
    report = told(await run([call("child", task="Go."), "Done."], tmp_path, tools=[child]))
    assert all(part in report for part in ("status: max_turns", "incomplete", "total is 4217", "4317"))
    assert len(report) < 3000


@pytest.mark.parametrize("cycle", [["print(1)"], ["print(1)", "print(2)"], ["print('x' * 20_000)"]])
async def test_a_model_that_goes_round_in_circles_is_told_and_then_stopped(tmp_path, cycle):
    result = await run([python(code) for code in cycle * 60], tmp_path, max_turns=60)
    assert (result.status, type(result.exception).__name__) == ("error", "ModelStuckError")
    assert "repeating yourself" in told(result)
    assert result.usage.calls <= 20


@pytest.mark.parametrize("check", [call("count"), call("shell", command="sleep 0; echo running")])
async def test_a_changing_result_or_a_wait_is_not_a_loop(tmp_path, check):
    numbers = iter(range(99))
    count = tool(lambda: next(numbers), name="count", description="Count.")
    result = await run([*[check] * 22, "Done."], tmp_path, tools=[count])
    assert (result.status, "repeating" in told(result)) == ("finished", False)


def some_work(rng, number):
    """Returns a cell, the file to name, and a test of each file that the named one needs."""
    name, text = f"{rng.choice(['', 'd/'])}f{number}", "row\n" * rng.choice([1, 3000])

    def has_text(path):
        return path.read_text() == text

    def is_zip(path):
        return zipfile.is_zipfile(path)

    close = rng.choice(["", f"; w{number}.close()"])
    chart = rng.choice(["", f"; open('{name}.png', 'w').write({text!r})"])
    return rng.choice(
        [
            (
                f"w{number} = open('{name}.csv', 'w'); w{number}.write({text!r}){close}",
                {f"{name}.csv": has_text},
            ),
            (
                f"w{number} = zipfile.ZipFile('{name}.zip', 'w'); w{number}.writestr('x', {text!r}){close}",
                {f"{name}.zip": is_zip},
            ),
            (
                f"w{number} = sqlite3.connect('{name}.db'); w{number}.executescript('pragma journal_mode=wal; "
                f"create table t (n); insert into t values (7)'){close}",
                {f"{name}.db": lambda path: rows_of(path) == [7]},
            ),
            (
                f"open('{name}.md', 'w').write('![](f{number}.png)'){chart}",
                {f"{name}.md": lambda path: path.stat().st_size, f"{name}.png": has_text},
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(24))
async def test_every_output_is_whole_or_the_result_names_it(tmp_path, request, seed):
    rng = random.Random(seed)
    cells, needs = zip(*(some_work(rng, number) for number in range(rng.randint(1, 3))), strict=True)
    ending = rng.choice(["Done.", finish(*(next(iter(each)) for each in needs))])
    script = [python("; ".join(["import os, sqlite3, zipfile; os.mkdir('d')", *cells])), ending, ending]
    turns, folder = rng.choice([1, 2, 3, 3]), tmp_path
    if rng.random() < 0.2:
        request.getfixturevalue("full_disk")
    if rng.random() < 0.3:
        child = Agent(ScriptedClient(script), "child", tools=[SANDBOX], max_turns=turns).to_tool()
        result = await run([call("child", task="Go."), "Done."], tmp_path, tools=[child])
        results, folder = [result.metadata["child"][0], result], tmp_path / "child-1"
    else:
        results = [await run(script, tmp_path, max_turns=turns)]

    checks = {name: is_whole for each in needs for name, is_whole in each.items()}
    absent = {name for name in checks if not (folder / name).exists()}
    assert all(is_whole(folder / name) for name, is_whole in checks.items() if name not in absent)
    omitted = {path.removeprefix(f"{folder}/") for result in results for path in result.omitted}
    assert absent == omitted & checks.keys()
    assert all(result.status == "finished" for result in results) == (turns > 1 and not omitted)
