import re
import subprocess
import sys
from pathlib import Path

from tests.support.model_server import ModelServer, call

EXAMPLE = Path(__file__).parents[2] / "examples/team"
TOTALS = """
import csv
rows = [(row["product"], int(row["units"]) * int(row["price"])) for row in csv.DictReader(open("orders.csv"))]
with open("totals.csv", "w") as file:
    csv.writer(file).writerows([("product", "total"), *rows])
"""


def draw_as_the_skill_says(request):
    folder = re.search(r"files are in (\S+)", request["messages"][-1]["content"])[1]
    return call("shell", command=f"python3 {folder}/bars.py totals.csv chart.svg")


def test_the_analyst_gets_a_chart_from_its_plotter(tmp_path):
    script = [
        call("python", code=TOTALS),
        call("plotter", task="Chart it.", input_files=["totals.csv"]),
        call("read_skill", name="house-style"),
        draw_as_the_skill_says,
        "Drawn.",
        call("finish", answer="Saddles.", paths=["plotter-1"]),
    ]
    with ModelServer(script) as server:
        command = [Path(sys.executable).with_name("roundpen"), "run", "Which product earned most?"]
        command += ["--config", EXAMPLE / "analyst.yaml", "-i", EXAMPLE / "orders.csv", "-o", "out"]
        command += ["--model", "mock", "--base-url", server.url]
        assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Saddles.\n"
    [chart] = (tmp_path / "out/plotter-1").iterdir()
    assert re.findall(r">(\w+: \d+)<", chart.read_text()) == ["saddle: 900", "halter: 275", "bridle: 240"]
    assert {request["model"] for request in server.requests} == {"mock"}
    assert "at most 12 turns" in server.requests[2]["messages"][0]["content"]
