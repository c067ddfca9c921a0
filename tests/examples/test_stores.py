import csv
import subprocess
import sys
from collections import Counter
from pathlib import Path

from roundpen import load_run
from roundpen.events import ModelReplied, ToolFinished
from tests.support.databases import PASSWORD, postgresql
from tests.support.waiting import until

FOLDER = Path(__file__).parents[2] / "examples/stores"
SUMS = "select store, sum(amount) from orders group by 1"


async def test_a_review_that_is_killed_midway_repeats_no_finished_query_or_child(tmp_path):
    def journal():
        return b"".join(path.read_bytes() for path in tmp_path.glob("runs/*/events.jsonl"))

    with postgresql() as (address, admin):
        admin.execute((FOLDER / "orders.sql").read_text())
        sums = dict(admin.execute(SUMS).fetchall())
        command = [sys.executable, FOLDER / "review.py", f"postgresql://writer:{PASSWORD}@{address}"]
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            await until(lambda: journal().count(b'"run_finished"') >= 6, 120)
            process.kill()
        [folder] = (tmp_path / "runs").glob("2*")
        before = list(load_run(folder).events())
        admin.execute("delete from orders")  # a second query would find nothing
        answer = subprocess.check_output([*command, folder], cwd=tmp_path, text=True)

    with (FOLDER / "targets.csv").open() as file:
        reached = {
            row["store"]: sums[int(row["store"])] >= int(row["target"]) for row in csv.DictReader(file)
        }
    assert f"{sum(reached.values())} of 20 stores reached their target." in answer
    assert (tmp_path / "out/stores.csv").read_text().split()[1:] == [f"{k},{v}" for k, v in reached.items()]
    finished = [each for each in before if isinstance(each, ToolFinished) and each.call.name == "reviewer"]
    assert 0 < len(finished) < 20
    replies = Counter(each.agent for each in load_run(folder).events() if isinstance(each, ModelReplied))
    assert list(replies.values()) == [2] * 21
