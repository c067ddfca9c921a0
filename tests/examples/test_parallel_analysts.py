import subprocess
import sys
import threading
from pathlib import Path

from PIL import Image

from tests.support.model_server import ModelServer, call

EXAMPLE = Path(__file__).parents[2] / "examples/parallel_analysts.py"
REGIONS = ["North", "South"]
MERGE = """
import numpy as np, matplotlib.pyplot as plt
plt.imsave("overview.png", np.hstack([plt.imread(f"analyst-{n}/chart.png") for n in (1, 2)]))
"""


def test_the_lead_merges_the_charts_of_analysts_that_ran_at_once(tmp_path):
    (tmp_path / "sales.csv").write_text("region,revenue\nNorth,1\nNorth,2\nSouth,30\nSouth,40\n")
    both_at_work = threading.Barrier(len(REGIONS), timeout=60)

    def model(request):
        _, task, *rest = request["messages"]
        results = [message["content"] for message in rest if message["role"] == "tool"]
        if task["content"] in REGIONS:
            if results:
                return results[0].splitlines()[0]
            both_at_work.wait()
            mine = f"mine = df[df.region == {task['content']!r}]"
            return call(
                "python", code=f"{mine}; mine.plot().figure.savefig('chart.png'); int(mine.revenue.sum())"
            )
        answers = " ".join(
            line for result in results for line in result.splitlines() if line.startswith("Answer")
        )
        return {
            0: call("python", code="import pandas as pd; df = pd.read_csv('sales.csv')"),
            1: [call("analyst", task=region) for region in REGIONS],
            3: call("python", code=MERGE),
            4: call("finish", answer=answers, paths=["overview.png"]),
        }[len(results)]

    with ModelServer(default=model) as server:
        command = [sys.executable, EXAMPLE, "sales.csv", "mock"]
        printed = subprocess.check_output(
            command, cwd=tmp_path, env={"OPENAI_BASE_URL": server.url}, text=True
        )
    assert printed.startswith("Answer: 3 Answer: 70\n")
    assert "lead/analyst-2: 200 tokens" in printed
    with Image.open(tmp_path / "out/overview.png") as overview:
        assert overview.size == (2 * 640, 480)
