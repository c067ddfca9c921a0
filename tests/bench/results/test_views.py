import csv
import json

from roundpen.bench import Question, run_job
from tests.bench.talkers import talker


async def test_names_and_answers_stay_text_in_paths_the_spreadsheet_and_the_page(tmp_path):
    names = ["../../up", "=cmd()", "<script>", "A", "a"]
    tasks = [Question(name, "?", "yes") for name in names]
    job = await run_job(tasks, talker("@x[1];=2+2\x1b[0m"), tmp_path / "job")
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
    assert len({trial.path.lower() for trial in job.trials}) == 5
    with (job.path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        row = list(csv.DictReader(file))[1]
    assert (row["task"], row["answer"], row["cost"]) == ("'=cmd()", "'@x[1];'=2+2\\x1b[0m", "0.01")
    assert json.loads((job.path / "results.jsonl").read_text().splitlines()[1])["task"] == "=cmd()"
    page = job.write_report().read_text()
    assert ("<script" in page, "&lt;script&gt;" in page, "Score against cost" in page) == (False, True, True)
