"""The data and the scripts that several benchmarks use."""

import os
import random
import tempfile

from roundpen import Agent, DockerCodeExecToolProvider
from roundpen.testing import ScriptedClient, call

LOAD = "import pandas as pd; df = pd.read_csv('sales.csv')"
DERIVE = "df['revenue'] = df.units * df.price"
ANALYSIS = [
    LOAD,
    "print(df.dtypes)",
    "print(df.describe())",
    f"{DERIVE}; print(df.revenue.max())",
    "print(df.groupby('region').revenue.sum())",
    "print(df.groupby('product').revenue.mean().nlargest(5))",
    "print(df.pivot_table('revenue', 'month', 'region', 'sum'))",
    "print(df[['units', 'price', 'revenue']].corr())",
    "print(df.revenue.quantile([0.5, 0.9, 0.99]))",
    "df.groupby('month').revenue.sum().to_csv('months.csv'); print('units', df.units.sum())",
]


def write_files(folder, count=1000):
    """A new folder with files of 4 KiB."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.bin").write_bytes(os.urandom(4096))
    return folder


def write_sales(path):
    """About 100 MB of rows. Returns the last line that the analysis has to print."""
    pick = random.Random(0).randrange
    rows = [(pick(1, 13), pick(8), pick(500), pick(1, 50), pick(100, 9999) / 100) for _ in range(100_000)]
    block = "".join("{},region-{},product-{},{},{}\n".format(*row) for row in rows)
    repeats = round(100e6 / len(block))
    path.write_text("month,region,product,units,price\n" + block * repeats)
    return f"units {sum(row[3] for row in rows) * repeats}"


async def analyse(image, sales, last_line):
    """The whole run of an agent whose model gives the steps of `ANALYSIS` at once."""
    model = ScriptedClient([*(call("python", code=step) for step in ANALYSIS), "Done."])
    agent = Agent(model, "analyst", tools=[DockerCodeExecToolProvider(image)])
    with tempfile.TemporaryDirectory() as out:
        async with agent.session(input_files=sales, output_dir=out) as session:
            result = await session.run("Analyse sales.csv.")
    assert [path.name for path in result.files] == ["months.csv"]
    assert last_line in model.requests[-1].messages[-1].content
