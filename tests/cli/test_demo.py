import json
import re

import pandas as pd
import pytest

from roundpen.cli.demo import DATA
from tests.support.cli import roundpen
from tests.support.docker import base_image
from tests.support.model_server import ModelServer


def expected_rows():
    sales = pd.read_csv(DATA / "sales.csv")
    revenue = (
        (sales.units * sales.unit_price).groupby([sales.region.str.title(), sales.month > "2025-06"]).sum()
    )
    return [
        f"| {name} | {a:,.0f} | {b:,.0f} | {b / a - 1:+.1%} |"
        for name, a, b in revenue.unstack().itertuples()
    ]


def check_report(folder):
    report = (folder / "demo-output/report.md").read_text()
    assert [row in report for row in expected_rows()] == [True] * 4


def test_the_demo_says_that_its_turns_are_stored_and_computes_its_report(tmp_path):
    done = roundpen("demo", cwd=tmp_path)
    assert (done.returncode, done.stdout[:18]) == (0, "South grew fastest")
    assert "stored model turns" in done.stderr
    assert "No source for 12.5%." in done.stderr
    (page,) = (path.read_text() for path in tmp_path.glob("runs/*/report.html"))
    assert re.findall(r'<span class="source" id="source-\d">(.*?)</span>', page)[:2] == [
        "144 rows",
        "4 regions",
    ]
    assert (tmp_path / "demo-output/chart.png").read_bytes().startswith(b"\x89PNG")
    check_report(tmp_path)


@pytest.mark.docker
def test_the_demo_needs_no_packages_in_its_sandbox(tmp_path):
    done = roundpen("demo", "--image", base_image(), cwd=tmp_path)
    assert (done.returncode, f"docker sandbox ({base_image()})" in done.stderr) == (0, True)
    assert (tmp_path / "demo-output/chart.svg").read_text().count("<polyline") == 4
    check_report(tmp_path)


def test_only_the_stored_turns_may_run_without_isolation(tmp_path):
    bare = {"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    done = roundpen("demo", cwd=tmp_path, env=bare)
    assert (done.returncode, "without isolation" in done.stderr) == (0, True)
    with ModelServer() as server:
        done = roundpen("demo", "--model", "mock", "--base-url", server.url, cwd=tmp_path, env=bare)
    assert (done.returncode, "install bubblewrap" in done.stderr, server.requests) == (2, True, [])


def test_with_a_model_it_is_a_live_run(tmp_path):
    with ModelServer(["The south."]) as server:
        done = roundpen("demo", "--model", "mock", "--base-url", server.url, "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["answer"] == "The south."
    assert "stored" not in done.stderr


def test_a_server_with_no_model_is_not_answered_with_stored_turns(tmp_path):
    with ModelServer() as server:
        done = roundpen("demo", "--base-url", server.url, cwd=tmp_path)
    assert (done.returncode, "needs --model" in done.stderr) == (2, True)
