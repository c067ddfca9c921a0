import json
from pathlib import Path

import anyio
import pytest

from roundpen import LocalCodeExecToolProvider, SetupError, load_run, tool
from roundpen.cli.replay import _describe, _summary
from roundpen.recording.rerun import INCIDENTAL
from roundpen.testing import call
from tests.support.runs import TASK, agent_of, python, shell


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def again(recorded, **options):
    return await load_run(recorded.run_dir).replay(sandbox=LocalCodeExecToolProvider(), **options)


async def test_a_replay_names_each_output_that_differs_and_the_first_call_that_does():
    sent = []
    send = tool(lambda: sent.append(1), name="send", description="Send an email.")
    recorded = agent_of(
        [
            python("print('x' * 20000); object()"),
            shell("echo same > same"),
            call("send"),
            shell("touch refused"),
        ],
        python(
            "import os; noise = os.urandom(8).hex(); open('noise', 'w').write(noise); open(noise, 'w'); noise"
        ),
        "Done.",
        tools=[send],
        usage=None,
        approve=lambda call: "refused" not in str(call.arguments),
    ).run_sync(TASK, runs_dir="runs")
    result = await again(recorded)
    assert (result.outputs.pop("same"), result.outputs.pop("noise")) == ("identical", "different")
    assert sorted(result.outputs.values()) == ["missing", "new"]
    assert (result.first_difference.turn, result.first_failure, result.is_identical) == (2, None, False)
    assert (result.not_run, sent) == (["send"], [1])


async def test_a_call_that_fails_as_it_did_is_the_same_whatever_its_hint_finds(monkeypatch):
    async def finds_nothing(*_):
        return ""

    calls = python("fmean([1])"), python("import math; math.fmean")
    recorded = agent_of(*calls, "Done.").run_sync(TASK, runs_dir="runs")
    monkeypatch.setattr("roundpen.tools.hints._where_to_import", finds_nothing)
    result = await again(recorded)
    assert ["To use" in each.result.text for each in result.calls] == [False, False]
    assert result.first_difference is None


@pytest.mark.parametrize("mode", ["own", "shared", "fork"])
async def test_sub_agents_and_later_tasks_are_replayed(mode):
    child = agent_of(python("open('x', 'w').write(str(globals().get('x')))"), "Done.", name="child")
    script = (
        python("x = 1"),
        call("child", task="Go."),
        "Done.",
        shell("touch a b"),
        call("finish", answer="", paths=["a"]),
    )
    async with agent_of(*script, tools=[child.to_tool(sandbox=mode)]).session(runs_dir="runs") as session:
        await session.run("First.")
        await session.run("Second.")
    result = await again(session)
    assert result.outputs == {"a": "identical", "x" if mode == "shared" else "child-1/x": "identical"}
    assert result.is_identical


async def test_an_address_in_upper_case_is_no_difference():
    code = "import os; print(f'Generator(PCG64) at 0xA{os.urandom(6).hex().upper()}')"
    assert (await again(agent_of(python(code), "Done.").run_sync(TASK, runs_dir="runs"))).is_identical


def test_a_very_long_word_in_a_result_is_compared():
    word = "x" * 2_000_000  # in quadratic time this would never end
    assert INCIDENTAL.sub("", f"{word} /tmp/roundpen-abcdefgh/output-1 .") == f"{word}  ."


async def test_new_data_takes_the_recorded_name_and_other_inputs_stay(tmp_path):
    for name, text in {"may.csv": "1", "notes.txt": "a", "june.csv": "2", "june.json": "3"}.items():
        (tmp_path / name).write_text(text)
    script = shell("cat may.csv notes.txt > both"), "Done."
    recorded = agent_of(*script).run_sync(TASK, input_files=["may.csv", "notes.txt"], runs_dir="runs")
    result = await again(recorded, input_files="june.csv", output_dir="out")
    assert (result.files[0].read_text(), result.outputs) == ("2a", {"both": "different"})
    with pytest.raises(SetupError, match=r"not clear which of those 'june\.json' stands in for"):
        await again(recorded, input_files="june.json")
    (tmp_path / "may.csv").write_text("9")
    with pytest.raises(SetupError, match="has changed since the run"):
        await again(recorded)


@pytest.mark.parametrize(("max_children", "seen"), [(2, "[]"), (1, "['child-1']")])
async def test_a_fork_is_replayed_with_the_files_that_it_started_with(max_children, seen):
    started, both_started = [], anyio.Event()

    async def look(request):
        started.append(request)
        if len(started) >= max_children:
            both_started.set()
        await both_started.wait()
        return python("import os; seen = os.listdir(); open('seen', 'w').write(str(seen))")

    child = agent_of(look, "Done.", name="child").to_tool(sandbox="fork")
    lead = agent_of([call("child", task="Go.")] * 2, "Done.", tools=[child])
    async with lead.session(runs_dir="runs", max_children=max_children) as session:
        recorded = await session.run(TASK)
    assert recorded.files[1].read_text() == seen
    assert (await again(recorded)).is_identical


async def test_a_workbook_differs_by_its_cells_and_not_by_when_it_was_saved():
    code = """
import datetime, openpyxl, os, random, zipfile
for name, cell in (("same", 1), ("other", os.urandom(8).hex())):
    book = openpyxl.Workbook()
    book.active["A1"] = cell
    book.properties.created = datetime.datetime.fromtimestamp(random.randrange(2**31))
    book.save(name + ".xlsx")
open("no-zip.xlsx", "wb").write(os.urandom(50))
with zipfile.ZipFile("same-crc.zip", "w") as archive:
    archive.writestr("word", open("word.txt").read())
"""
    Path("word.txt").write_text("plumless")
    recorded = agent_of(python(code), "Done.").run_sync(TASK, input_files="word.txt", runs_dir="runs")
    Path("word.txt").write_text("buckeroo")
    outputs = (await again(recorded, input_files="word.txt")).outputs
    assert outputs.pop("same.xlsx") == "identical"
    assert outputs == dict.fromkeys(["no-zip.xlsx", "other.xlsx", "same-crc.zip"], "different")


async def test_empty_input_folders_and_later_inputs_are_there_when_they_were():
    Path("project/results").mkdir(parents=True)
    Path("june.csv").write_text("99")
    script = shell("ls > project/results/seen"), "Done.", shell("cat june.csv > copy"), "Done."
    recorded = agent_of(*script).run_sync(TASK, input_files="project", runs_dir="runs")
    agent_of(*script).run_sync("Now June.", resume=recorded.run_dir, input_files="june.csv")
    result = await again(recorded)
    assert result.outputs == {"copy": "identical", "project/results/seen": "identical"}
    assert result.is_identical


async def test_on_new_data_a_file_that_the_model_typed_has_a_verdict_of_its_own():
    Path("may.csv").write_text("4\n6\n")
    Path("june.csv").write_text("90\n9\n")
    recorded = agent_of(
        python("total = sum(map(int, open('may.csv'))); print(total, file=open('total', 'w'), flush=True)"),
        shell("wc -l < may.csv > rows"),
        call("write_file", path="tool.md", content="The total is 10."),
        shell("cat > shell.md <<END\n# Sales\nThey came to 10.\nEND"),
        python("open('python.md', 'w').write('# Sales\\n\\nIt\\'s 10, or \"ten\".\\n')"),
        shell("cp total edited.md"),
        call("edit_file", path="edited.md", old="\n", new=" (ten)\n"),
        "Done.",
    ).run_sync(TASK, input_files="may.csv", runs_dir="runs")
    assert (await again(recorded, input_files="may.csv")).is_identical
    result = await again(recorded, input_files="june.csv")
    typed = dict.fromkeys(["tool.md", "shell.md", "python.md", "edited.md"], "typed")
    assert result.outputs == {"total": "different", "rows": "identical", **typed}
    summary = json.loads(json.dumps(_summary(result)))
    assert (summary["outputs"]["tool.md"], summary["stale_outputs"]) == ("typed", sorted(typed))
    assert "tool.md holds text that the model typed from the old data" in _describe(result)


async def test_a_call_that_lost_a_key_is_not_replayed(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "placeholder")
    result = await again(agent_of(shell("echo placeholder > r"), "Done.").run_sync(TASK, runs_dir="runs"))
    assert (result.outputs, result.is_identical) == ({"r": "missing"}, False)
    assert "was not run again" in result.problems[0]
