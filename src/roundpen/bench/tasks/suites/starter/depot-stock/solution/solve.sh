#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
import csv
import json
from collections import Counter, defaultdict
from pathlib import Path

stock = defaultdict(Counter)
for item, direction, quantity in list(csv.reader(open("depots/harbour.csv"), delimiter=";"))[1:]:
    stock["harbour"][item] += int(quantity) * (1 if direction == "in" else -1)
for move in map(json.loads, open("depots/hill.jsonl")):
    stock["hill"][move["item"]] += move["change"]
for verb, quantity, _, item in map(str.split, open("depots/valley.txt")):
    stock["valley"][item.rstrip(".")] += int(quantity) * (1 if verb == "Received" else -1)
stock["total"] = sum(stock.values(), Counter())
Path("stock").mkdir()
for name, counts in stock.items():
    Path(f"stock/{name}.json").write_text(json.dumps(counts))
PYTHON
