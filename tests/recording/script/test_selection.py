"""Which statements an output needs. No code runs here. Each line that has to be left out ends in `# out`."""

import ast

import pytest

from roundpen.recording.script.selection import for_outputs
from roundpen.recording.script.steps import Statement, Step

LOAD = "import pandas as pd\ndf = pd.read_csv('in.csv')\n"
SAVE = "\ndf.to_csv('out.csv')"
PYPLOT = "import matplotlib.pyplot as plt\n"


def cell(code):
    lines = code.splitlines()
    nodes = ast.parse(code).body
    return Step("python", [Statement("\n".join(lines[n.lineno - 1 : n.end_lineno]), n) for n in nodes])


def check(steps):
    kept = for_outputs(steps, ["out.csv", "out.png"], ["in.csv"]).statements
    statements = [each for step in steps for each in step.statements]
    assert [each.source for each in statements if each in kept] == [
        each.source for each in statements if not each.source.endswith("# out")
    ]


@pytest.mark.parametrize(
    "change",
    [
        "df.dropna(inplace=True)",
        "print(df.drop_duplicates(inplace=True))",
        "df = df[df.amount > 0]",
        "df.loc[df.amount < 0, 'amount'] = 0",
        "df['amount'] *= 1",
        "del df['note']",
        "note = df.pop('note')",
        "df.columns = df.columns.str.strip()",
        "same = df\nsame.fillna(0, inplace=True)",
        "for each in [df]:\n    each['x'] = 1",
        "tables = {'a': df}\ntables['a'].insert(0, 'x', 1)",
        "tables = []\ntables.append(df)\nfor i, each in enumerate(tables):\n    each['x'] = i",
        "def clean(table):\n    table.dropna(inplace=True)\n    return len(table)\nprint(clean(df))",
        "def clean():\n    global df\n    df = df.dropna()\nclean()",
        "clean = lambda: df.dropna(inplace=True)\nresult = clean()",
        "class Cleaner:\n    def __init__(self, t):\n        self.t = t\n    def run(self):\n        self.t['x'] = 1\n"
        "cleaner = Cleaner(df)\nresult = cleaner.run()",
        "if df.amount.isna().any():\n    df = df.dropna()",
        "assert df.id.is_unique",
        "if df.empty:\n    raise ValueError('no rows')",
        "bad = df[df.amount < 0]\nassert bad.empty",
        "if df.amount.isna().any():\n    df[df.amount.isna()].to_csv('bad.csv')",
        "def check(table):\n    if table.empty:\n        raise ValueError\ncheck(df)",
        "tables = [df]\ntables[-1].dropna(inplace=True)",
        "first = [df]\nfor each in first + []:\n    each.dropna(inplace=True)",
        "df = same = df.copy()\nsame.dropna(inplace=True)",
        "from threading import Thread\nt = Thread(target=lambda: df.dropna(inplace=True))\nt.start()\nt.join()",
        "limit = 5\ndf = df.query('amount > @limit')",
        "pd.set_option('mode.copy_on_write', True)",
        "exec('df = df.dropna()')",
        "globals()['df'] = df.dropna()",
        "import unknown\nunknown.tidy(df)",
        "import numpy as np\nnp.random.seed(0)\nprint(np.random.rand())\ndf['noise'] = np.random.rand(len(df))",
        "import numpy as np\nrng = np.random.default_rng(0)\nprint(rng.normal())\ndf['noise'] = rng.normal(size=3)",
        "df.dropna().to_csv('clean.csv')\ndf = pd.concat([df, pd.read_csv('clean.csv')])",
        "import glob\ndf.to_csv('part.csv')\ndf = pd.concat(map(pd.read_csv, glob.glob('*.csv')))",
        "for name, part in df.groupby('region'):\n    part.to_csv(f'{name}_part.csv')",
    ],
)
def test_a_change_is_kept_whatever_it_did_to_the_recorded_data(change):
    check([cell(LOAD), cell(change), cell(SAVE)])


@pytest.mark.parametrize(
    "look",
    [
        "df.head()  # out",
        "df.info()  # out",
        "print(df.describe(), df.isna().sum())  # out",
        "df.dropna()  # out",
        "df.dropna(inplace=False)  # out",
        "for column in df:\n    print(df[column].unique())  # out",
        "copy = df.copy()  # out\ncopy['x'] = 1  # out",
        "large = df[df.amount > 5]  # out\nlarge['x'] = 1  # out",
        "counts = {}  # out\nfor name in df:\n    counts[name] = df[name].nunique()  # out",
        "import seaborn as sns  # out\nsns.histplot(df)  # out",
        "df.plot.bar()  # out\ndf.hist()  # out",
        "df.to_csv('debug.csv')  # out",
        "df.head().to_csv('out.csv')  # out",
        "def summarise(table):\n    return table.describe()  # out\nprint(summarise(df))  # out",
        "import statsmodels.api as sm  # out\nfit = sm.OLS(df.y, df.x).fit()  # out\nprint(fit.summary())  # out",
        "with open('in.csv') as file:\n    print(file.readline())  # out",
    ],
)
def test_looking_around_is_left_out(look):
    check([cell(LOAD), cell(look), cell(SAVE)])


@pytest.mark.parametrize(
    "cells",
    [
        ["x = 1  # out", "x = 2", "open('out.csv', 'w').write(str(x))", "x = 3  # out"],
        ["def f():\n    return rate", "rate = 2", "print(f(), file=open('out.csv', 'w'))"],
        ["f = open('out.csv', 'w')", "f.write('a')", "print('b', file=f)", "f.close()"],
        ["open('out.csv', 'w').write('a')", "open('out.csv', 'a').write('b')"],
        [
            "import csv\nrows = csv.reader(open('in.csv'))",
            "print(next(rows))",
            "open('out.csv', 'w').write(str([*rows]))",
        ],
        [
            "for r in [1]:\n    print(r)  # out",
            "with open('out.csv', 'w') as f:\n    for r in [2]:\n        f.write(r)",
        ],
        ["from pathlib import Path\nout = Path('.') / 'out.csv'", "out.write_text('a')"],
        [
            PYPLOT + "plt.plot([1])  # out\nplt.savefig('out.png')  # out",
            "plt.plot([2])\nplt.savefig('out.png')",
        ],
        [
            PYPLOT + "plt.rcParams['font.size'] = 9\nplt.style.use('ggplot')",
            "plt.plot([2])\nplt.savefig('out.png')",
        ],
        [PYPLOT + "fig, ax = plt.subplots()", "ax.set_title('a')", "fig.savefig('out.png')"],
        [
            "import sqlite3\ncon = sqlite3.connect(':memory:')",
            "print(con.execute('select 1').fetchall())  # out",
            "n = con.execute('delete from t where x is null').rowcount",
            "open('out.csv', 'w').write(str(con.execute('select * from t').fetchall()))",
        ],
    ],
)
def test_files_figures_and_connections_are_followed(cells):
    check([cell(code) for code in cells])


@pytest.mark.parametrize(
    "command",
    [
        "ls -la; head -3 in.csv | cut -d, -f1 2>/dev/null  # out",
        "awk -F, '$2 > 5' in.csv | wc -l  # out",
        "python -c \"import pandas as pd; print(pd.read_csv('in.csv').shape)\"  # out",
        "cd /workspace && python --version; pip list | grep pandas  # out",
        "sqlite3 data.db 'select count(*) from t;'  # out",
        "sqlite3 data.db 'select 1; delete from t where x is null'",
        "sed -i '/^$/d' in.csv",
        "rm -f old.csv",
        "cd data && export A=1",
        "python clean.py",
        "python -c \"open('in.csv', 'a').write('')\"",
    ],
)
def test_a_command_is_kept_unless_it_only_prints(command):
    check([Step("shell", [Statement(command)], text=command.removesuffix("  # out")), cell(LOAD + SAVE)])


def test_of_a_program_that_was_rewritten_and_run_again_only_the_last_version_is_kept():
    steps = []
    for mark in ("  # out", ""):
        steps.append(Step("write", [Statement(f"write{mark}")], text="a.py"))
        steps.append(Step("shell", [Statement(f"run{mark}")], text="python a.py", written=("out.csv",)))
    check(steps)
