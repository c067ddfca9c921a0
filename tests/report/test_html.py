import base64
import json
import shutil

import pytest

from roundpen import Agent, SetupError
from roundpen.report import markup
from roundpen.testing import ScriptedClient, call
from tests.report.recorded import Page, agent, edit_manifest, killed, python, record, roundpen, shell
from tests.support import cli


def test_the_page_has_the_task_the_answer_and_each_turn(analysis, tmp_path):
    page = Page(analysis, tmp_path)
    assert "<h1>Add up the sales.</h1>" in page.html
    assert "<strong>North</strong> leads, with <a " in page.html
    assert '<span class="t-kn">import</span>' in page.html
    assert "{'North': 150, 'South': 80}" in page.text
    assert "ZeroDivisionError: division by zero" in page.text


def test_the_demo_ends_by_naming_its_page(tmp_path):
    last_line = cli.roundpen("demo", cwd=tmp_path).stderr.splitlines()[-1]
    page = (tmp_path / last_line.partition(": ")[2]).read_text()
    assert "South grew fastest" in page
    assert "data:image/png" in page


def test_cost_and_tokens_are_given_in_all_and_by_agent(analysis, tmp_path):
    text = Page(analysis, tmp_path).text
    assert (
        "Cost $0.0160 8 model calls Tokens 8,400 8,000 in, 400 out Turns 6 6 tool calls, 1 sub-agent" in text
    )
    assert "lead scripted 6 6,000 2,400 300 $0.0120 lead/checker-1 scripted 2 2,000 800 100 $0.0040" in text


def test_a_plot_is_shown_in_its_turn_as_an_output_and_in_markdown(analysis, tmp_path):
    plot = base64.b64encode((analysis / "artifacts/figures/figure-1.png").read_bytes()).decode()
    assert [image["src"] for image in Page(analysis, tmp_path).all("img")] == [
        f"data:image/png;base64,{plot}"
    ] * 3


def test_an_output_table_is_previewed(analysis, tmp_path):
    assert "region total North 150 South 80" in Page(analysis, tmp_path).text


def test_a_sub_agents_turns_are_folded_into_its_call(analysis, tmp_path):
    inside = Page(analysis, tmp_path).html.partition('<details class="sub-agent">')[2]
    assert "count.txt" in inside.partition("checker-1 ended with status")[0]


def test_a_killed_run_shows_what_it_had_done(analysis, tmp_path):
    text = Page(killed(analysis, tmp_path, after="wc -l"), tmp_path).text
    assert "The process died before the run ended." in text
    assert "checker no result" in text
    assert "checker-1 unfinished" in text
    assert "Cost $0.0100 5 model calls" in text
    assert "Answer" not in text


def test_a_journal_that_stops_at_any_line_gives_a_page(analysis, tmp_path):
    bundle = killed(analysis, tmp_path, after="agent_started")
    lines = (analysis / "events.jsonl").read_text().splitlines(keepends=True)
    for count in range(0, len(lines), 3):
        (bundle / "events.jsonl").write_text("".join(lines[:count]))
        assert "interrupted" in Page(bundle, tmp_path).text


def test_a_failed_set_up_is_explained_and_not_exported(tmp_path):
    with pytest.raises(SetupError):
        agent([]).run_sync("Go.", input_files=tmp_path / "gone.csv", runs_dir=tmp_path / "runs")
    (bundle,) = (tmp_path / "runs").iterdir()
    text = Page(bundle, tmp_path).text
    assert "The run did not start." in text
    assert "gone.csv" in text
    with pytest.raises(SetupError, match=r"nothing to export.*gone\.csv"):
        roundpen("export", bundle, "-o", tmp_path)


async def test_each_run_of_a_session_has_its_task_and_its_ending(tmp_path):
    lead = Agent(ScriptedClient(["Four.", RuntimeError("The server is down.")]), "lead", tools=[])
    async with lead.session(runs_dir=tmp_path / "runs") as session:
        await session.run("Two and two?")
        await session.run("And again?")
    text = Page(session.run_dir, tmp_path).text
    assert "Task 1 of 2 Two and two? finished 1 turn Four." in text
    assert "Task 2 of 2 And again? error 1 turn RuntimeError: The server is down." in text
    assert "no reply" in text


def test_turns_that_were_summarised_stay_and_so_does_the_summary(tmp_path):
    script = [python(f"print('turn {n} ' + 'x' * 3000)") for n in range(5)]
    bundle = record(tmp_path, agent([*script, "Done."], summary="Lines of x so far.", context_window=2200))
    text = Page(bundle, tmp_path).text
    assert "Summary of the older turns" in text
    assert "Lines of x so far." in text
    assert all(f"turn {n} xxx" in text for n in range(5))


@pytest.mark.parametrize(("mode", "has_names"), [("metadata_only", True), ("strict", False)])
def test_a_redacted_run_gives_its_shape_but_no_content_and_no_export(tmp_path, mode, has_names):
    script = [shell("echo a,MARKER > found.csv"), call("finish", answer="MARKER")]
    bundle = record(tmp_path, agent(script), "Find MARKER.", redaction=mode)
    page = Page(bundle, tmp_path)
    assert "MARKER" in (bundle / "artifacts/found.csv").read_text()
    assert "MARKER" not in page.html
    assert f"Redacted ({mode})." in page.text
    assert "Turns 2 2 tool calls" in page.text
    assert ("found.csv" in page.html) == has_names
    for form in ("notebook", "atif"):
        with pytest.raises(SetupError, match=f"recorded with the redaction '{mode}'"):
            roundpen("export", bundle, "--format", form, "-o", tmp_path)


def test_pictures_past_the_pages_room_are_named_instead(analysis, tmp_path, monkeypatch):
    monkeypatch.setattr(markup, "MAX_PICTURES", (analysis / "artifacts/figures/figure-1.png").stat().st_size)
    page = Page(analysis, tmp_path)
    assert len(page.all("img")) == 1
    assert "The page has no room for figures/figure-1.png" in page.text


def test_a_bundle_leads_to_no_file_outside_it(analysis, tmp_path):
    bundle, private = shutil.copytree(analysis, tmp_path / "copy"), tmp_path / "private.txt"
    private.write_text("PRIVATE")
    for link in ("artifacts/link.txt", "report.html"):
        (bundle / link).symlink_to(private)
    names = ["link.txt", "../../private.txt", str(private)]
    edit_manifest(bundle, outputs=[{"path": name, "size": 7, "sha256": "0"} for name in names])
    assert roundpen("report", bundle) == str(bundle / "report.html")
    assert "link.txt" in (bundle / "report.html").read_text()
    assert "PRIVATE" not in (bundle / "report.html").read_text()
    assert private.read_text() == "PRIVATE"


@pytest.mark.parametrize("time", [1e300, -1, float("nan")])
def test_an_impossible_time_is_called_damage(analysis, tmp_path, time):
    bundle = shutil.copytree(analysis, tmp_path / "copy")
    with (bundle / "events.jsonl").open("a") as journal:
        print(json.dumps({"type": "turn_started", "agent": "lead", "turn": 9, "time": time}), file=journal)
    with pytest.raises(SetupError, match="damaged"):
        roundpen("report", bundle)


def test_output_may_be_a_folder_but_not_the_record_or_under_a_file(analysis, tmp_path):
    assert roundpen("report", analysis, "-o", tmp_path) == str(tmp_path / "report.html")
    with pytest.raises(SetupError, match="part of the record"):
        roundpen("report", analysis, "-o", analysis / "events.jsonl")
    with pytest.raises(SetupError, match="a file is in the way"):
        roundpen("report", analysis, "-o", tmp_path / "report.html" / "page.html")
