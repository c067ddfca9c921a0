"""`python -m benchmarks.sources FOLDER`: how often a true figure is marked, and how often a wrong one is.

Each CSV file in the folder is analysed in a real session. A scripted model then gives one answer after another, each
with one of the results in one style, and every second one made wrong. docs/guides/sources.md has the method.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import anyio

from benchmarks.sources.styles import HELD_OUT, TUNING
from roundpen import Agent
from roundpen.testing import ScriptedClient, call

#: The cells keep each result in `results` at full precision, so the truth is not read from what they print.
CELLS = [
    """import pandas as pd
df = pd.read_csv(NAME, encoding_errors="replace")
numeric = df.select_dtypes("number").dropna(axis=1, how="all").iloc[:, -6:]
first, last = numeric.iloc[:, 0], numeric.iloc[:, -1]
results = {"count": [len(df)]}
print(df.shape)
df.head()""",
    """summary = numeric.describe()
results["amount"] = summary.loc[["mean", "std", "max"]].stack().tolist()
print(summary.to_string())""",
    """groups = df[df.nunique().sub(4).abs().idxmin()]
counts = groups.value_counts().head(6)
means = last.groupby(groups).mean().head(6)
results["count"] += counts.tolist()
results["share"] = (counts / len(df)).tolist()
results["amount"] += means.tolist()
print(counts.to_dict(), counts / len(df), means.to_csv(), sep="\\n")""",
    """half = len(df) // 2
change = (numeric[half:].mean() / numeric[:half].mean() - 1).dropna()
for name, value in change.items():
    print(f"{name}: {value:+.5%}")
results["change"] = change.tolist()
results["correlation"] = [first.corr(last)]
results["amount"].append(float(last.sum()))
print(f"total {last.sum():,.6f}")
first.corr(last)""",
]
ANSWERS_PER_STYLE = 4


def made_wrong(value, digits, chance):
    """The name of a mistake, and the value with it."""
    mantissa, _, power = f"{abs(value):.{digits - 1}e}".replace(".", "").partition("e")
    sign, place = (-1 if value < 0 else 1), chance.randrange(max(digits - 1, 1))

    def read(figures):
        return sign * float(f"{figures[0]}.{figures[1:]}e{power}")

    swapped = mantissa[:place] + mantissa[place : place + 2][::-1] + mantissa[place + 2 :]
    mistakes = {
        "off by 10 to 50%": value * (1 + chance.choice([-1, 1]) * chance.uniform(0.1, 0.5)),
        "last digit off by 2 to 4": value
        + chance.choice([-4, -3, -2, 2, 3, 4]) * 10.0 ** (int(power) - digits + 1),
        "two digits swapped": read(swapped) if swapped != mantissa else value * 1.2,
        "ten times too large": value * 10,
    }
    return chance.choice(list(mistakes.items()))


def answers(results, styles, chance):
    """Each answer, with its figure, that figure's digits, and its mistake if it has one."""
    for kind, of_kind in styles.items():
        # Smaller values are printed with too few digits to be quoted to five.
        values = [value for value in results[kind] if 0.01 <= abs(value) < 1e12]
        values = [value for value in values if value > 0 or kind != "amount"]
        for sentence, write in of_kind if values else ():
            for number in range(ANSWERS_PER_STYLE):
                value = chance.choice(values)
                digits = len(str(value)) if kind == "count" else chance.choice([2, 3, 3, 4, 4, 5])
                mistake, stated = made_wrong(value, digits, chance) if number % 2 else (None, value)
                figure = write(stated, digits)
                if kind == "count":
                    digits = len(str(round(stated)))
                if not mistake or figure != write(value, digits):
                    yield sentence.format(figure), figure, digits, mistake


async def measure(table, styles, chance, tally, show):
    replies = [call("python", code=cell.replace("NAME", repr(table.name))) for cell in CELLS]
    script = [lambda request: replies.pop(0) if replies else "Done."] * 1000
    agent = Agent(ScriptedClient(script, context_window=10**7), "analyst")
    with tempfile.TemporaryDirectory() as folder:
        async with agent.session(input_files=table, output_dir=folder) as session:
            await session.run("Describe the table.")
            if any(message.role == "tool" and message.is_error for message in session.messages):
                print(f"Left out, as the analysis fails on it: {table.name}", file=sys.stderr)
                return
            tally["tables"] += 1
            for answer, figure, digits, mistake in answers(await session.get("results"), styles, chance):
                replies.append(answer)
                marked = [claim.text for claim in (await session.run("Go on.")).claims if not claim.source]
                if mistake is None:
                    groups, is_marked = ["true figures"], bool(marked)
                else:  # only a mark on the figure itself counts
                    is_marked = any(re.sub(r"\D", "", each) in re.sub(r"\D", "", figure) for each in marked)
                    groups = [f"wrong, with {digits} digits" if digits > 2 else "wrong, with 1 or 2 digits"]
                    groups += ["wrong, with 3 or more digits", f"wrong, with 3 or more: {mistake}"] * (
                        digits > 2
                    )
                for group in groups:
                    tally[group, "all"] += 1
                    tally[group, "marked"] += is_marked
                if show and is_marked != bool(mistake) and (digits > 2 or not mistake):
                    print(f"{table.name}: {mistake or 'true'}: {answer!r}, marked: {marked}", file=sys.stderr)


async def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sources", description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of CSV files")
    parser.add_argument("--styles", choices=["tuning", "held-out"], default="held-out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-errors", action="store_true", help="print each answer that is judged wrongly")
    options = parser.parse_args()
    styles, tally = TUNING if options.styles == "tuning" else HELD_OUT, Counter()
    for table in sorted(options.folder.glob("*.csv")):
        await measure(
            table, styles, random.Random(f"{options.seed} {table.name}"), tally, options.show_errors
        )
    if not tally["tables"]:
        parser.error(f"{options.folder} has no CSV file with a numeric column")
    print(f"{tally.pop('tables')} tables\n\n| Answers | Number | Marked |\n|---|--:|--:|")
    for group in sorted({group for group, _ in tally}):
        print(f"| {group} | {tally[group, 'all']:,} | {tally[group, 'marked'] / tally[group, 'all']:.1%} |")


if __name__ == "__main__":
    anyio.run(main)
