"""The ways to show a job's results.

figures.py  The figures and notes that the terminal and the page both show.
console.py  A progress bar and a summary in the terminal.
page.py     report.html.
tables.py   results.csv, results.jsonl and the output of `--json`.
"""
