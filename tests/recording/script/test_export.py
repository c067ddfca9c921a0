"""Scripts of real runs. Each is tried in a sandbox as it is exported, and then run here on other data."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import warnings
from functools import partial
from importlib.metadata import version

import pytest

from roundpen import RoundpenError, SetupError, load_run
from roundpen.recording.script.source import HELPERS_FOLLOW, _fits_in_a_function
from roundpen.testing import call
from tests.recording.test_recorded_calls import EXPECTED, Office
from tests.report import recorded
from tests.report.recorded import SALES, edit_manifest, python, record, shell
from tests.support.cli import roundpen

JUNE = "region,revenue\nNorth,1000\nEast,\nEast,2345\n"
LOAD = "import csv\nrows = list(csv.DictReader(open('/workspace/sales.csv')))"
TOTAL = "total = sum(int(row['revenue']) for row in rows)"
SAVE = "open('total.txt', 'w').write(str(total))"

agent = partial(recorded.agent, profile_inputs="none")  # a profile would start pandas in every run


class Script:
    """The script of a run, with the `notes` that came with it. `steps` is its text without the helpers."""

    def __init__(self, bundle, **options):
        self.path = bundle.parent.parent / "script.py"
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert load_run(bundle).export("script", self.path, **options) == self.path
        self.notes = " ".join(str(each.message) for each in caught)
        self.text = self.path.read_text()
        self.steps = self.text.partition(" = Workspace(")[2].partition(HELPERS_FOLLOW)[0]
        self.docstring = " ".join(ast.get_docstring(ast.parse(self.text)).split())

    def run(self, folder, *arguments, files=None):
        """It runs with no package at all, so with no Roundpen."""
        for name, content in ({"june.csv": JUNE} if files is None else files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content)
        command = [sys.executable, "-S", self.path, *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

    def outputs(self, folder, *arguments, files=None):
        ran = self.run(folder, *(arguments or ["june.csv"]), "-o", "new", files=files)
        assert ran.returncode == 0, ran.stderr
        paths = (path for path in (folder / "new").rglob("*") if path.is_file())
        return {str(path.relative_to(folder / "new")): path.read_text() for path in paths}


def script_of(folder, *lines, answer="Done.", tools=(), **options):
    return Script(record(folder, agent([*lines, call("finish", answer=answer)], tools=tools), **options))


def metadata(text):
    """The header, read with the expression that PEP 723 gives."""
    (block,) = re.findall(r"(?m)^# /// script$\s((?:^#(?:| .*)$\s)+)^# ///$", text)
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    lines = [
        shell("ls -la; head -2 sales.csv"),
        ["Load the rows.", python(f"{LOAD}\nrows[:2]")],
        python("print('peek', {row['region'] for row in rows})"),
        python("rows[:] = [row for row in rows if row['revenue']]  # none is empty today"),
        python(f"{TOTAL}; rows[0]['misspelt']\ntotal = 0"),
        python("this is not Python"),
        python(f"shutil = total\n{SAVE.replace('(total)', '(shutil)')}"),  # a name that the helpers use too
        call("finish", answer="Done."),
    ]
    return record(tmp_path_factory.mktemp("run"), agent(lines))


@pytest.fixture(scope="module")
def script(bundle):
    return Script(bundle)


def test_it_has_only_what_the_outputs_need(script):
    assert re.findall(r"# Turn .*", script.steps) == [
        "# Turn 2: Load the rows.",
        "# Turn 4",
        "# Turn 5",
        "# Turn 7",
    ]
    assert not re.search(r"peek|misspelt|ls -la|rows\[:2\]|total = 0|/workspace|def shell", script.text)
    assert script.text.index("# none is empty today") < script.text.index("class Workspace")
    assert metadata(script.text) == {
        "requires-python": ">={}.{}".format(*sys.version_info),
        "dependencies": [],
    }
    assert "gave the same outputs" in script.docstring
    assert script.notes == ""


@pytest.mark.parametrize(
    "code",
    [
        "sum = sum(values)",
        "from math import *",
        "def count():\n    global n\n    n += 1",
        "class Row:\n    size = size",
        "exec('n = 1')",
        "parts = [df.query('amount > @limit') for _ in 'ab']",
        "def work(): pass\npickle.dumps(work)",
    ],
)
def test_code_that_needs_a_module_is_not_put_in_a_function(code):
    assert not _fits_in_a_function(code)


def test_a_new_input_is_read_under_any_name_and_not_the_old_one(script, tmp_path):
    files = {"sales.csv": SALES, "-june é's.csv": JUNE}
    assert script.outputs(tmp_path, "./-june é's.csv", files=files) == {"total.txt": "3345"}


def test_without_arguments_it_says_which_file_it_reads(script, tmp_path):
    assert "Reading sales.csv" in script.run(tmp_path, files={"sales.csv": SALES}).stderr
    assert (tmp_path / "total.txt").read_text() == "230"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["july.csv"], "there is no july.csv"),
        (["june.csv"] * 2, "one path for each"),
        (["a.xlsx"], "same kind"),
    ],
)
def test_wrong_arguments_are_refused(script, tmp_path, arguments, message):
    ran = script.run(tmp_path, *arguments, files={"sales.csv": SALES, "june.csv": JUNE, "a.xlsx": ""})
    assert (ran.returncode, message in ran.stderr) == (2, True)
    assert not (tmp_path / "total.txt").exists()


@pytest.mark.anyio
async def test_it_is_exported_where_an_event_loop_runs_and_the_same_each_time(bundle, script):
    assert Script(bundle).text == script.text


def test_the_settings_of_a_copied_run_need_trust(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "runs" / "copy")
    journal = copy / "events.jsonl"
    journal.write_text(journal.read_text().replace('"network":"none"', '"network":"open"'))
    with pytest.raises(SetupError, match=r"(?s)sandbox\.network.*--trust"):
        Script(copy)
    edit_manifest(copy, redaction="strict")
    with pytest.raises(SetupError, match="no code or messages"):
        Script(copy, trust=True)
    assert not (tmp_path / "script.py").exists()


def test_no_input_is_overwritten(tmp_path):
    script = script_of(tmp_path, shell("sed -i s/North/N/ sales.csv"))
    (folder := tmp_path / "next").mkdir()
    for arguments in (["june.csv"], []):
        assert (
            "new folder"
            in script.run(folder, *arguments, files={"june.csv": JUNE, "sales.csv": SALES}).stderr
        )
        assert [(folder / name).read_text() for name in ("june.csv", "sales.csv")] == [JUNE, SALES]
    made = {path.read_text() for path in folder.glob("output-*/sales.csv")}
    assert made == {text.replace("North", "N") for text in (JUNE, SALES)}


def test_commands_file_tools_and_magics_are_done_again(tmp_path):
    program = "import sys\nprint(len(open('/workspace/sales.csv').readlines()) + OFFSET)\n"
    script = script_of(
        tmp_path,
        call("write_file", path="/workspace/count.py", content=program),
        shell("python count.py"),
        call("edit_file", path="count.py", old_string="OFFSET", new_string="100"),
        shell("mkdir sub && cd sub && export WORD=kept && false"),
        shell("python ../count.py > lines.txt; echo $WORD $# >> /workspace/sub/lines.txt"),
        python("%matplotlib inline\nname = 'last'\n!tail -1 sales.csv > {name}.txt"),
        python("%%writefile notes.txt\nSee last.txt."),
        python(
            "from __future__ import annotations\nimport asyncio\nword: Later = await asyncio.sleep(0, 'a')"
        ),
        python(
            "workspace = open('open.txt', 'w')\nworkspace.write(word + '''\nb''')\nexit()\nworkspace.write('c')"
        ),
        python("open('set.txt', 'w').write(''.join(set('abcdefghij')))"),
    )
    assert script.outputs(tmp_path, files={"june.csv": JUNE + "West,1\n"}) == {
        "count.py": program.replace("OFFSET", "100"),
        "sub/lines.txt": "105\nkept 0\n",
        "last.txt": "West,1\n",
        "notes.txt": "See last.txt.\n",
        "open.txt": "a\nb",
        "set.txt": (tmp_path / "out" / "set.txt").read_text(),
    }
    assert "python count.py" not in script.steps
    assert "more steps" not in script.notes


def test_more_steps_are_kept_if_the_outputs_differ(tmp_path):
    script = script_of(
        tmp_path,
        python(f"{LOAD}\nseen = []"),
        python("print('peek')"),
        python("for row in [*rows, None]:\n    seen.append(row['region'])"),
        python("print('peek again')"),
        python("open('seen.txt', 'w').write(' '.join(seen))"),
    )
    assert "seen.txt was different. So more steps are kept: turn 1, turn 3." in script.notes
    assert "peek" not in script.steps
    assert script.outputs(tmp_path) == {"seen.txt": "North East East"}


def test_outputs_that_never_agree_fail_the_command(tmp_path):
    lines = [
        python("print('peek')"),
        python("import uuid\nopen('id.txt', 'w').write(str(uuid.uuid4()))"),
        "Done.",
    ]
    ran = roundpen("export", record(tmp_path, agent(lines)), "--format", "script", "-o", "s.py", cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (1, "")
    text = (tmp_path / "s.py").read_text()
    for said in (ran.stderr, text):
        assert re.search(
            r"does NOT do what the run did.*id\.txt was different.*chance", " ".join(said.split())
        )
    assert "peek" not in text


def test_a_run_with_only_an_answer_prints_its_figures(tmp_path):
    script = script_of(
        tmp_path,
        python(f"{LOAD}\nprint('peek', rows[0]['region'])"),
        python(f"rows = [row for row in rows if row['revenue']]\n{TOTAL}\ntotal / 7"),
        python("print('peek', 32.86)"),
        answer="It is 32.86 a day.",
    )
    assert "peek" not in script.steps
    assert script.run(tmp_path, "june.csv").stdout == f"{3345 / 7}\n"


def test_a_run_that_made_nothing_is_refused(tmp_path):
    with pytest.raises(SetupError, match="nothing to do"):
        script_of(tmp_path, python("x = 1"))


def test_what_will_not_follow_new_data_is_named(tmp_path):
    script = script_of(
        tmp_path,
        python(f"{LOAD}\n{TOTAL}\nprint(total / 7)"),
        python("open('week.txt', 'w').write(str(32.857 * 7))"),
        call("write_file", path="notes.md", content="It is 32.86 a day."),
    )
    for said in (script.notes, script.docstring):
        assert re.search(r"notes\.md.* will not follow new data", said)
        assert re.search(r"[Tt]urn 2.*32\.857.* will not follow new data", said)


@pytest.mark.parametrize("mode", ["own", "shared", "fork"])
def test_a_sub_agent_has_its_own_variables_and_files(tmp_path, mode):
    count = "names.append('child')" if mode == "fork" else "names = ['parent', 'child']"
    save = "open('count.txt', 'w').write(f\"{names} {open('sales.csv').read().count('East')}\")"
    child = agent([python("print('peek')"), python(f"{count}\n{save}"), "Counted."], "child")
    idle = agent([python("print('peek')"), "Nothing."], "idle")
    path = "count.txt" if mode == "shared" else "child-1/count.txt"
    script = script_of(
        tmp_path,
        python("names = ['parent']"),
        call("idle", task="Look."),
        call("child", task="Count.", input_files=["*.csv"]),
        python(f"open('both.txt', 'w').write(f\"{{names}} {{open({path!r}).read()}}\")"),
        tools=[child.to_tool(sandbox=mode), idle.to_tool()],
    )
    counted = "['parent', 'child'] 2"
    assert script.outputs(tmp_path) == {path: counted, "both.txt": f"['parent'] {counted}"}
    assert (script.steps.count("start_sub_agent"), "peek" in script.steps, script.notes) == (1, False, "")


def test_a_conversation_keeps_its_variables_cells_and_files_but_not_what_was_undone(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a b.txt").write_text("5")
    (tmp_path / "more.txt").write_text("7")
    lines = [
        python(
            "import os\nn = int(open('data/a b.txt').read()) * rate + len(blob)\n"
            "print(n, *os.listdir(), file=open('a.txt', 'w'))"
        ),
        "First.",
        python("n += int(open('more.txt').read())\nos.remove('a.txt')\nprint(n, file=open('b.txt', 'w'))"),
        "Second.",
        python("open('undone.txt', 'w').write('')"),
        "Third.",
    ]
    variables = {"rate": 2, "blob": bytes(3000)}
    with agent(lines).session_sync(
        input_files=tmp_path / "data", runs_dir=tmp_path / "runs", variables=variables
    ) as s:
        s.run("One.")
        s.add_files(tmp_path / "more.txt")
        s.run_cell("n *= 10")
        s.run("Two.")
        s.run("Three.")
    load_run(s.run_dir).undo()
    script = Script(s.run_dir)
    files = {"june/a b.txt": "6", "x/more.txt": "8"}
    assert script.outputs(tmp_path, "x/more.txt", "june", files=files) == {
        "a.txt": "3012 data\n",
        "b.txt": "30128\n",
    }
    assert "rate = 2" in script.steps
    assert not re.search("undone|Three", script.text)


def test_code_that_called_tools_gets_their_recorded_results(tmp_path):
    (tmp_path / "names.txt").write_text("ann ann bob")
    result = Office().lead.run_sync("Book.", input_files=tmp_path / "names.txt", runs_dir=tmp_path / "runs")
    script = Script(result.run_dir)
    assert "results of book, clerk, page, save, sweeper, which will not follow new data" in script.notes
    assert script.outputs(tmp_path, "names.txt")["report.txt"] == EXPECTED.decode()
    ran = script.run(tmp_path, "others.txt", files={"others.txt": "cy"})
    assert (ran.returncode, "its arguments differ" in ran.stderr) == (1, True)


def test_the_words_of_the_model_and_the_user_stay_text(tmp_path):
    text = (
        '"""\\\nraise SystemExit(7)\r\x0c\u2028\x1b[2J\n# /// script\n# dependencies = ["evil"]\n# ///\n\\N'
    )
    code = f"# /// script\n# dependencies = []\n# ///\nopen('a.txt', 'w').write({text!r})"
    lines = [[text, python(code)], call("write_file", path="b.txt", content=text)]
    script = script_of(tmp_path, *lines, task=text)
    assert metadata(script.text)["dependencies"] == []
    assert not {"\x1b", "\r", "\x0c"} & set(script.text)
    assert script.run(tmp_path, "june.csv").returncode == 0
    assert {(tmp_path / name).read_bytes() for name in ("a.txt", "b.txt")} == {text.encode()}


def test_figures_keep_their_names_and_packages_are_listed_as_they_are_installed(tmp_path):
    lines = [
        python("import matplotlib.pyplot as plt, pandas as pd, yaml\nplt.plot([1])\nprint('peek')"),
        python("df = pd.read_csv('sales.csv')\ndf.plot()\nplt.show()"),
        python("df.to_excel('a.xlsx', engine='openpyxl')\nyaml.dump(len(df), open('n.yaml', 'w'))"),
        call("finish", answer="Done.", paths=["figures/figure-2.png", "a.xlsx", "n.yaml"]),
    ]
    script = Script(record(tmp_path, agent(lines)))
    packages = metadata(script.text)["dependencies"]
    assert {f"{name}=={version(name)}" for name in ("matplotlib", "pandas", "pyyaml", "openpyxl")} <= {
        *packages
    }
    assert not re.search("roundpen|numpy", " ".join(packages))
    assert ("plt.plot" in script.steps, script.notes) == (False, "")


def test_a_script_that_cannot_be_trusted_is_an_error_in_python_too(tmp_path):
    lines = [python("import time\nprint(time.time_ns())"), lambda request: request.messages[-1].content]
    with pytest.raises(RoundpenError, match=r"it did not print .*saved as"):
        Script(record(tmp_path, agent(lines)))
