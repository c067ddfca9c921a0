#!/bin/bash
set -euo pipefail
python3 - <<'PYTHON'
import csv
from collections import Counter

orders = {row["order_id"]: row for row in csv.DictReader(open("orders.csv"))}
revenue = Counter()
for order in orders.values():
    if order["status"] == "paid":
        revenue[order["region"]] += int(order["quantity"]) * float(order["unit_price"])
with open("revenue.csv", "w") as file:
    print("region,revenue", *(f"{name},{total:.2f}" for name, total in revenue.most_common()), sep="\n", file=file)
PYTHON
