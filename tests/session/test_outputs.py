import pytest
from pydantic import BaseModel

from roundpen import Budget, LocalCodeExecToolProvider, Tool
from tests.support.agents import play, tree_of
from tests.support.model_server import Fail, Say, call


def shell(command):
    return call("shell", command=command)


async def test_finish_hands_over_what_it_names_with_relative_paths_kept(tmp_path):
    make = shell("mkdir -p a/b c; echo 1 >a/b/x; echo 2 >c/y; echo 3 >c/scratch; echo 4 >z")
    played = await play([make, call("finish", answer=7, paths=["a", "/workspace/c/y", "./z"])], out=tmp_path)
    assert tree_of(tmp_path) == {"a/b/x": b"1\n", "c/y": b"2\n", "z": b"4\n"}
    assert (played.result.answer, set(played.result.files)) == (
        "7",
        {tmp_path / name for name in tree_of(tmp_path)},
    )


async def test_a_missing_or_outside_path_goes_back_to_the_model(tmp_path):
    finishes = [call("finish", answer="", paths=path) for path in ("Report.md", "../etc/passwd", "report.md")]
    played = await play([shell("touch report.md"), *finishes], out=tmp_path)
    assert "'Report.md' does not exist. Similar files in /workspace: 'report.md'" in played.results[1]
    assert "outside /workspace" in played.results[2]
    assert tree_of(tmp_path) == {"report.md": b""}


async def test_a_custom_finish_tool_names_outputs_too(tmp_path):
    class Done(BaseModel):
        paths: list[str]

    script = [shell("touch a b"), call("done", paths=["c"]), call("done", paths=["a"])]
    played = await play(script, out=tmp_path, finish_tool=Tool("done", "", Done, lambda: None))
    assert (played.result.finish_params, tree_of(tmp_path)) == (Done(paths=["a"]), {"a": b""})


@pytest.mark.parametrize(
    ("ending", "settings", "status"),
    [
        ("Done.", {}, "finished"),
        ("unused", {"max_turns": 1}, "max_turns"),
        (Fail(401), {}, "error"),
        (Say("slow", delay=60), {"budget": Budget(seconds=3)}, "budget_exceeded"),
    ],
)
async def test_what_was_made_is_saved_however_the_run_ends(tmp_path, ending, settings, status):
    (secret := tmp_path / "secret").write_text("host")
    (unchanged := tmp_path / "in.csv").write_text("x")
    make = shell(f"mkdir a b __pycache__; echo a >a/r.csv; echo b >b/r.csv; mkfifo pipe; ln -s {secret} link")
    played = await play([make, ending], out=tmp_path / "out", inputs=unchanged, **settings)
    assert played.result.status == status
    assert tree_of(tmp_path / "out") == {"a/r.csv": b"a\n", "b/r.csv": b"b\n"}
    assert played.result.omitted == {"link": "a link that leads out", "pipe": "a special file"}


async def test_an_output_never_replaces_an_input_or_anything_under_git(tmp_path):
    (tmp_path / ".git").mkdir()
    before = {".git/config": b"mine", "data.csv": b"raw"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    make = shell("printf new >data.csv; mkdir .git; printf evil >.git/config")
    played = await play([make, "ok"], out=tmp_path, inputs=tmp_path / "data.csv")
    assert tree_of(tmp_path) == before | {"data.output.csv": b"new", "_git/config": b"evil"}
    assert played.result.renamed == {"data.csv": "data.output.csv", ".git/config": "_git/config"}


async def test_awkward_names_reach_the_model_and_come_back(tmp_path):
    names = [
        "売上.csv",
        "費用.csv",
        "Q1 (final).csv",
        "it's $x.txt",
        "-n",
        "a#b%20.txt",
        "two\nlines",
        "[a].csv",
    ]
    for name in names:
        (tmp_path / name).write_text(name)
    copy = call("python", code=f"for name in {names!r}: open(name + '.copy', 'w').write(open(name).read())")
    played = await play([copy, "ok"], out=tmp_path / "out", inputs=[tmp_path / name for name in names])
    assert tree_of(tmp_path / "out") == {f"{name}.copy": name.encode() for name in names}
    assert all(f"- {name} (" in played.system_prompt or repr(name) in played.system_prompt for name in names)


async def test_a_name_that_is_not_utf8_survives_the_whole_run(tmp_path):
    (tmp_path / "caf\udce9.csv").write_text("x")
    played = await play(
        [shell("for f in *; do cp $f copy-$f; done; ls"), "ok"], out=tmp_path / "o", inputs=tmp_path / "*.csv"
    )
    assert (played.result.status, tree_of(tmp_path / "o")) == ("finished", {"copy-caf\udce9.csv": b"x"})


async def test_a_mounted_folder_is_named_to_the_model_and_is_not_an_output(tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "rows").write_text("1")
    sandbox = LocalCodeExecToolProvider(mounts={tmp_path / "big": "big"})
    played = await play(
        [shell("cp big/rows copy; touch big/new"), "ok"], out=tmp_path / "out", tools=[sandbox]
    )
    assert "Read-only data is at /workspace/big" in played.system_prompt
    assert "Read-only file system" in played.results[0]
    assert tree_of(tmp_path / "out") == {"copy": b"1"}
