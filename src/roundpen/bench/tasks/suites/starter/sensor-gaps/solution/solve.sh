#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
import csv
import json
from collections import defaultdict
from datetime import datetime
from itertools import pairwise

times = defaultdict(list)
for row in csv.DictReader(open("readings.csv")):
    times[row["sensor"]].append(datetime.fromisoformat(row["time"]).timestamp())
gaps = {sensor: max(b - a for a, b in pairwise(sorted(each))) / 60 for sensor, each in times.items()}
json.dump(gaps, open("gaps.json", "w"))
PYTHON
