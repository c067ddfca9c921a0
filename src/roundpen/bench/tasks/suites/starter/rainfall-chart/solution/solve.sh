#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
import csv
from collections import Counter

totals = Counter()
for row in csv.DictReader(open("rain.csv")):
    totals[row["date"][:7]] += float(row["millimetres"])
with open("rain.svg", "w") as file:
    print('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 500 240">', file=file)
    for index, (month, total) in enumerate(sorted(totals.items())):
        x, height = 10 + 80 * index, 200 * total / max(totals.values())
        print(f'<rect id="{month}" x="{x}" y="{210 - height}" width="70" height="{height}"/>', file=file)
        print(f'<text x="{x}" y="230">{month}</text>', file=file)
    print("</svg>", file=file)
PYTHON
