from pathlib import Path

import nbclient
import nbformat
import pytest

from roundpen import SetupError
from roundpen.testing import call
from tests.report.recorded import SALES, Page, agent, killed, python, record, roundpen, shell


def export(bundle, folder):
    notebook = nbformat.read(roundpen("export", bundle, "--format", "notebook", "-o", folder), as_version=4)
    nbformat.validate(notebook)
    return notebook


def run_beside_the_inputs(bundle, folder):
    """Run the notebook from top to bottom, check that it leaves the run's outputs, and return it."""
    notebook, work = export(bundle, folder), folder / "a folder"
    work.mkdir()
    (work / "sales.csv").write_text(SALES)
    nbclient.NotebookClient(notebook, timeout=60, resources={"metadata": {"path": work}}).execute()
    assert files_in(work) == files_in(bundle / "artifacts") | {"sales.csv": SALES.encode()}
    return notebook


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sources(notebook, kind):
    return [cell.source for cell in notebook.cells if cell.cell_type == kind]


def pictures(notebook):
    return [
        each
        for cell in notebook.cells
        for each in cell.get("outputs", [])
        if "image/png" in each.get("data", {})
    ]


def test_the_notebook_holds_the_recorded_outputs_and_plots(analysis, tmp_path):
    notebook = export(analysis, tmp_path)
    totals = next(cell for cell in notebook.cells if cell.source.startswith("import collections"))
    assert totals.outputs[0].text == "{'North': 150, 'South': 80}\n"
    assert len(pictures(notebook)) == 1
    assert "`sales.csv`" in notebook.cells[0].source
    assert notebook.cells[-1].source == "## Answer\n\n**North** leads, with 150."


def test_the_notebook_makes_the_same_files_and_plots(analysis, tmp_path):
    assert len(pictures(run_beside_the_inputs(analysis, tmp_path))) == 1


def test_shell_state_file_tools_and_failures_come_out_as_in_the_run(tmp_path):
    texts = ["a\r\nb\r\n", "'''\n\\", "\n>>> 1\n%magic\n!ls\n", 'plain \\n "é"\nlines\n']
    script = [
        shell("mkdir sub && cd sub && export WORD='it is' && false"),
        shell('echo "$WORD" > word.txt; cp /workspace/sales.csv copy.csv; sleep 1 &'),
        shell("echo early > slow.txt; sleep 60; echo late > slow.txt", timeout=0.5),
        [call("write_file", path=f"texts/{n}.txt", content=text) for n, text in enumerate(texts)],
        call("edit_file", path="texts/0.txt", old_string="a\nb", new_string="c\nd"),
        call("edit_file", path="texts/0.txt", old="missing", new="x"),
        python("import os; os._exit(1)"),
        python("first = os = Path = 1\nraise ValueError"),
        python("second = 2\nimport time; time.sleep(60)\nsecond = 0", timeout=0.5),
        python("%time open('never.txt', 'w')"),
        shell("touch refused.txt"),
        python("import sys; sys.exit()"),
        python("with open('/workspace/sum.txt', 'w') as file: print(first + second, file=file)"),
        "Done.",
    ]
    bundle = record(tmp_path, agent(script, approve=lambda call: "refused" not in str(call.arguments)))
    run_beside_the_inputs(bundle, tmp_path)
    made = files_in(tmp_path / "a folder")
    assert [made[name] for name in ("sum.txt", "sub/word.txt", "sub/slow.txt")] == [
        b"3\n",
        b"it is\n",
        b"early\n",
    ]


def test_notebook_habits_and_edits_in_other_encodings_come_out_as_in_the_run(tmp_path):
    script = [
        python("%matplotlib inline\nname = 'made'\n!echo {name} > {name}.txt"),
        python("import asyncio\nopen('awaited.txt', 'w').write(await asyncio.sleep(0, 'yes'));"),
        python("from PIL import Image\ndisplay(Image.new('RGB', (2, 2)))\nImage.new('L', (3, 3))"),
        python("import matplotlib.pyplot as plt\nfig, ax = plt.subplots(figsize=(1, 1))"),
        python("ax.set_title('Changed')\nfig"),
        shell(r"printf 'name\r\nJos\351\n' > latin.csv"),
        call("edit_file", path="latin.csv", old="name\nJosé", new="año\nRenée"),
        "Done.",
    ]
    bundle = record(tmp_path, agent(script))
    assert len(list((bundle / "artifacts" / "figures").iterdir())) == 4
    run_beside_the_inputs(bundle, tmp_path)


def test_sub_agents_get_their_own_folders_and_variables(tmp_path):
    look = """\
import os
with open({name!r}, "w") as file:
    print(globals().get("rows"), sorted(os.listdir()), file=file)
globals().get("rows", []).append("child")"""
    inner = agent([python(look.format(name="inner.txt")), "Done."], "inner").to_tool()
    children = [
        agent([python(look.format(name=f"{mode}.txt")), *more, "Done."], mode, [inner]).to_tool(sandbox=mode)
        for mode, more in {
            "own": [call("inner", task="Look.", input_files=["."])],
            "fork": [],
            "shared": [],
        }.items()
    ]
    script = [
        [python("rows = ['parent']"), shell("mkdir data; echo 1 > data/a.txt; cd data")],
        call("own", task="Look.", input_files='["*.csv", "/workspace/data"]'),
        call("fork", task="Look."),
        call("shared", task="Look."),
        [python(look.format(name="parent.txt")), shell("ls > listing.txt")],
        "Done.",
    ]
    run_beside_the_inputs(record(tmp_path, agent(script, tools=children)), tmp_path)
    made = files_in(tmp_path / "a folder")
    assert made["own-1/own.txt"] == b"None ['data', 'own.txt', 'sales.csv']\n"
    assert made["fork-1/fork.txt"].startswith(b"['parent'] ")
    assert made["parent.txt"].startswith(b"['parent'] ")
    assert "own-1/inner-1/inner.txt" in made


def test_plain_python_needs_no_set_up_and_markup_stays_text(tmp_path):
    said = "<img src=x> ![a](b) ```"
    notebook = export(record(tmp_path, agent([[said, python("1 + 1")], "Two."])), tmp_path)
    assert sources(notebook, "code") == ["1 + 1"]
    assert f"````text\n{said}\n````" in sources(notebook, "markdown")


def test_a_call_that_never_ended_is_shown_but_not_run(analysis, tmp_path):
    notebook = export(killed(analysis, tmp_path, after="plt.bar"), tmp_path)
    assert not any("plt.bar" in source for source in sources(notebook, "code"))
    assert "the run stopped before this call ended" in notebook.cells[-2].source
    assert "`unfinished`" in notebook.cells[-1].source


def test_an_edited_notebook_is_replaced_only_when_it_is_named(analysis, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path(roundpen("export", analysis))
    assert roundpen("export", analysis) == f"{analysis.name}.ipynb"
    path.write_text("my edits")
    with pytest.raises(SetupError, match="may hold your edits"):
        roundpen("export", analysis)
    assert path.read_text() == "my edits"
    roundpen("export", analysis, "-o", path)
    assert "nbformat" in path.read_text()


def test_a_resumed_run_reads_and_runs_as_one(tmp_path):
    script = [
        python("count = 1"),
        python("count += 1"),
        python("open('n.txt', 'w').write(str(count))"),
        "Done.",
    ]
    bundle = killed(
        record(tmp_path, agent(script, max_turns=2), checkpoints=False), tmp_path, after="count += 1"
    )
    agent(script).run_sync("Add up the sales.", resume=bundle, output_dir=tmp_path / "out")
    notebook = run_beside_the_inputs(bundle, tmp_path)
    assert sources(notebook, "code") == [each.arguments["code"] for each in script[:3]]
    text = Page(bundle, tmp_path).text
    assert "Resumed in a new sandbox" in text
    assert "4 model calls" in text
    assert "Turns 4 3 tool calls" in text
