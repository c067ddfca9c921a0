"""The examples of the three main uses run with no key and no arguments."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    return lambda name: subprocess.check_output(
        [sys.executable, EXAMPLES / name], cwd=tmp_path, env=env, text=True
    ).splitlines()


def test_the_analysis_ends_in_a_chart_a_table_and_a_report(run, tmp_path):
    answer, *_, report = run("analysis.py")
    assert answer == "South grew fastest, by 68%."
    assert (tmp_path / "out/growth.csv").read_text() == "region,growth\nNorth,0.12\nSouth,0.68\nWest,-0.11\n"
    assert "revenue.png" in (tmp_path / report.removeprefix("Report: ")).read_text()


def test_the_lead_merges_the_charts_of_three_analysts(run, tmp_path):
    assert run("parallel_analysts.py")[0] == "North and South grew, and West shrank."
    with Image.open(tmp_path / "out/overview.png") as overview:
        assert overview.size == (3 * 640, 480)


def test_the_benchmark_scores_one_right_answer_of_two(run):
    assert run("benchmark.py")[0] == "Score: 0.5"
