#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
import csv
import json

known = []
for row in csv.DictReader(open("weighings.csv")):
    if (weight := row["weight"].lower()) != "n/a":
        grams = round(float(weight.rstrip("kg ")) * (1000 if "k" in weight else 1))
        known.append(("-".join(reversed(row["date"].split("/"))), row["part"].strip().upper(), grams))
json.dump({part: grams for _, part, grams in sorted(known)}, open("weights.json", "w"))
PYTHON
