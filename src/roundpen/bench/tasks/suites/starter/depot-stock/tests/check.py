import json
from pathlib import Path

EXPECTED = {
    "harbour": {"bolts": 32, "hinges": 21, "rope": 22, "tarps": 39},
    "hill": {"bolts": 35, "hinges": 26, "rope": 58, "tarps": 22},
    "valley": {"bolts": 33, "hinges": 60, "rope": 66, "tarps": 27},
    "total": {"bolts": 100, "hinges": 107, "rope": 146, "tarps": 88},
}

for name, stock in EXPECTED.items():
    found = json.loads(Path(f"/app/stock/{name}.json").read_text())
    assert found == stock, f"{name}: {found}"
