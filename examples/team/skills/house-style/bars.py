"""Usage: python3 bars.py TABLE.csv CHART.svg"""

import csv
import sys
from html import escape

with open(sys.argv[1], newline="", encoding="utf-8-sig") as table:
    _, *records = csv.reader(table)
rows = sorted(((float(value), label) for label, value in records), reverse=True)

with open(sys.argv[2], "w", encoding="utf-8") as chart:
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{30 * len(rows)}">', file=chart)
    for place, (value, label) in enumerate(rows):
        top, width = 30 * place, 400 * value / rows[0][0]
        print(f'<rect y="{top}" width="{width:.0f}" height="24" fill="steelblue"/>', file=chart)
        print(f'<text x="{width + 8:.0f}" y="{top + 17}">{escape(label)}: {value:g}</text>', file=chart)
    print("</svg>", file=chart)
