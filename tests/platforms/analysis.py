"""The demo's analysis, with a sub-agent that checks the report.

`python -m tests.platforms.analysis FOLDER [ENGINE_MODULE]` runs it, and kills itself before the chart is drawn.
"""

import os
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from roundpen import LocalCodeExecToolProvider
from roundpen.cli.demo import DATA, TASK
from roundpen.testing import call
from tests.support.runs import agent_of, python, results_of


def analyst(provider, *, dies=False):
    def cell(name):
        return python((DATA / f"{name}.txt").read_text())

    def draw(request):
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return cell("draw")

    checker = agent_of(
        python("open('count.txt', 'w').write(str(open('report.md').read().count('% |')))"),
        call("finish", answer="counted", paths=["count.txt"]),
        name="checker",
        sandbox=provider,
    )
    return agent_of(
        cell("load"),
        cell("growth"),
        draw,
        cell("report"),
        call("checker", task="Count the regions in the report.", input_files=["report.md"]),
        call("finish", answer="See the report."),
        sandbox=provider,
        tools=[checker.to_tool()],
    )


def start_and_kill(folder, *engine):
    """With no engine it starts in the local sandbox."""
    command = [sys.executable, "-m", __name__, folder, *engine]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    [run_dir] = (folder / "runs").iterdir()
    return run_dir


def assert_resumes(run_dir, provider, out):
    """The cells that remain need the variables of those before the kill."""
    agent = analyst(provider)
    result = agent.run_sync(TASK, resume=run_dir, output_dir=out)
    assert (result.status, len(agent.client.requests)) == ("finished", 4), results_of(result)
    assert "South grew fastest" in (out / "report.md").read_text()
    assert (out / "chart.svg").read_text().count("<polyline") == 4
    assert (out / "checker-1/count.txt").read_text() == "4"


if __name__ == "__main__":
    folder, *engine = sys.argv[1:]
    provider = import_module(*engine).provider() if engine else LocalCodeExecToolProvider()
    analyst(provider, dies=True).run_sync(
        TASK, input_files=str(DATA / "sales.csv"), runs_dir=Path(folder, "runs")
    )
