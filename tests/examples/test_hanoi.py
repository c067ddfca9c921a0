import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.model_server import ModelServer

EXAMPLE = Path(__file__).parents[2] / "examples/hanoi.py"


def test_two_disks_reach_the_last_peg_despite_an_illegal_move():
    moves = [json.dumps({"source": source, "target": target}) for source, target in ("AB", "AB", "AC", "BC")]
    with ModelServer(moves) as server:
        env = {**os.environ, "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": ""}
        printed = subprocess.check_output([sys.executable, EXAMPLE, "mock", "2"], env=env, text=True)
    assert printed.splitlines()[-2:] == ["{'A': [], 'B': [], 'C': [2, 1]}", "finished: 3 moves in 4 calls"]
    assert "Disk 2 can only go on a larger disk" in server.requests[2]["messages"][-1]["content"]
    assert server.requests[0]["response_format"]["type"] == "json_schema"
