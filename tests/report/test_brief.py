"""The page for the person who asked."""

import re
import shutil

import pytest

from roundpen import SetupError, load_run, tool
from roundpen.testing import call
from tests.report.recorded import Page, agent, edit_manifest, killed, python, record


def brief(bundle, folder):
    return Page(bundle, folder, "--brief")


def test_it_has_the_question_the_answer_the_outputs_and_the_data(analysis, tmp_path):
    page = brief(analysis, tmp_path)
    parts = [
        "Add up the sales.",
        "North leads",
        "figures/figure-1.png",
        "North 150 South 80",
        "Notes",
        "Data",
    ]
    places = [page.text.index(part) for part in parts]
    assert places == sorted(places)
    assert "sales.csv" in page.text.partition("Data")[2]
    assert [image["alt"] for image in page.all("img")] == ["figures/figure-1.png", "The totals"]


def test_it_has_nothing_of_how_the_work_was_done(analysis, tmp_path):
    page = brief(analysis, tmp_path)
    for word in (
        "import",
        "ZeroDivisionError",
        "wc -l",
        "First, the",
        "Tokens",
        "was finished",
        "also have come",
    ):
        assert word not in page.text
    assert "<script" not in page.html


def test_it_is_saved_beside_the_report(analysis, tmp_path):
    run = load_run(shutil.copytree(analysis, tmp_path / "copy"))
    assert run.write_report(brief=True) == run.path / "brief.html"
    assert run.write_report(tmp_path, brief=True) == tmp_path / "brief.html"


def test_a_run_that_was_killed_is_not_passed_off_as_finished(analysis, tmp_path):
    text = brief(killed(analysis, tmp_path, after="plt.bar"), tmp_path).text
    assert "cut off before it was finished" in text
    assert "There is no answer." in text


def test_a_run_at_its_limit_says_so_and_code_is_only_listed(tmp_path):
    @tool
    def rates() -> str:
        """Today's rates."""
        return "1.1"

    lines = [[call("rates"), call("write_file", path="tidy.py", content="secret_code()")]] * 2
    text = brief(record(tmp_path, agent(lines, tools=[rates], max_turns=1)), tmp_path).text
    assert "reached its limit of steps" in text
    assert ("tidy.py" in text, "secret_code" in text) == (True, False)
    assert "may also have come from the tool rates" in text


def test_a_figure_with_no_source_is_marked_and_another_leads_to_its_line(tmp_path):
    text = "It is 41.5, up from 97.3."
    lines = [python("print('mean', 83 / 2)"), call("write_file", path="note.md", content=text), text]
    page = brief(record(tmp_path, agent(lines)), tmp_path)
    for part in page.html.split("<h2>")[1:3]:  # the answer, and the document
        assert re.search(r'href="#source-1"[^>]*>41\.5</a>, up from <mark[^>]*>97\.3<', part)
    assert re.search(r'id="source-1">mean 41\.5<', page.html)


def test_a_table_too_wide_for_paper_goes_on_below_with_its_first_column(tmp_path):
    amounts = [str(10**12 + month) for month in range(8)]
    content = f"region,{','.join('abcdefgh')}\nNorth,{','.join(amounts)}\n"
    lines = [call("write_file", path="wide.csv", content=content), "Done."]
    text = brief(record(tmp_path, agent(lines)), tmp_path).text
    assert (
        f"region a b c d e North {' '.join(amounts[:5])} region f g h North {' '.join(amounts[5:])}" in text
    )


def test_data_is_named_as_the_user_knows_it(analysis, tmp_path):
    copy = shutil.copytree(analysis, tmp_path / "copy")
    sources = {"may.csv": "/home/me/june.csv", "logs/a": "/x/logs/a", "logs/b/c": "/x/logs/b/c"}
    edit_manifest(copy, inputs=[{"path": path, "size": 1, "source": each} for path, each in sources.items()])
    page = brief(copy, tmp_path)
    assert "june.csv in place of may.csv 1 B logs/ (2 files) 2 B" in page.text
    assert "/home/me" not in page.html


def test_a_redacted_run_has_no_brief(analysis, tmp_path):
    edit_manifest(copy := shutil.copytree(analysis, tmp_path / "copy"), redaction="strict")
    with pytest.raises(SetupError, match="cannot be shown as a brief"):
        brief(copy, tmp_path)
