"""Real runs to report on, and ways to look at what comes out."""

import json
import shutil
from html.parser import HTMLParser

from typer.testing import CliRunner

from roundpen import Agent, LocalCodeExecToolProvider, Usage
from roundpen.cli.app import app
from roundpen.testing import ScriptedClient, call

SALES = "region,revenue\nNorth,120\nSouth,80\nNorth,30\n"
USAGE = Usage(input_tokens=1000, cached_tokens=400, output_tokens=50, calls=1, cost=0.002)
PLOT = "import matplotlib.pyplot as plt\nplt.bar(list(totals), list(totals.values()))\nplt.show()"
TOTALS = """\
import collections, csv
totals = collections.Counter()
for row in csv.DictReader(open("sales.csv")):
    totals[row["region"]] += int(row["revenue"])
with open("totals.csv", "w") as file:
    csv.writer(file).writerows([("region", "total"), *totals.items()])
dict(totals)"""


def python(code, **options):
    return call("python", code=code, **options)


def shell(command, **options):
    return call("shell", command=command, **options)


def agent(script, name="lead", tools=(), *, summary=None, context_window=128_000, **settings):
    client = ScriptedClient(script, usage=USAGE, summary=summary, context_window=context_window)
    return Agent(client, name, tools=[LocalCodeExecToolProvider(), *tools], **settings)


def record(folder, lead, task="Add up the sales.", **options):
    """Run the agent on sales.csv, with its outputs in out/. Returns the bundle's folder."""
    (folder / "sales.csv").write_text(SALES)
    places = {"input_files": folder / "sales.csv", "output_dir": folder / "out", "runs_dir": folder / "runs"}
    lead.run_sync(task, **places, **options)
    (bundle,) = (folder / "runs").iterdir()
    return bundle


def record_analysis(folder):
    checker = agent([shell("wc -l < totals.csv | tee count.txt"), "It has 3 lines."], "checker")
    notes = "# Notes\n\n![The totals](figures/figure-1.png)\n"
    script = [
        ["First, the **totals**.", python(TOTALS)],
        python("totals['East'] / 0"),
        python(PLOT),
        call("checker", task="Count the lines.", input_files=["totals.csv"]),
        call("write_file", path="notes.md", content=notes),
        call("finish", answer="**North** leads, with 150."),
    ]
    return record(folder, agent(script, tools=[checker.to_tool()]))


def killed(bundle, folder, *, after):
    """A copy of a bundle as a kill would have left it, just past the first line that holds `after`."""
    copy = shutil.copytree(bundle, folder / "killed")
    lines = (copy / "events.jsonl").read_text().splitlines(keepends=True)
    last = next(index for index, line in enumerate(lines) if after in line)
    (copy / "events.jsonl").write_text("".join(lines[: last + 1]) + lines[last + 1][:20])
    edit_manifest(copy, status="running", finished_at=None, outputs=[])
    return copy


def edit_manifest(bundle, **fields):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def roundpen(*arguments):
    """Run a command, and return what it printed. Its errors are raised."""
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


class Page(HTMLParser):
    """The report on a bundle: its `text` with single spaces, and its `elements` as (tag, attributes)."""

    def __init__(self, bundle, folder, *flags):
        super().__init__()
        self.path, self.elements, self._pieces = folder / "page.html", [], []
        roundpen("report", bundle, "-o", self.path, *flags)
        self.html = self.path.read_text()
        self.feed(self.html.partition("</head>")[2])
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._pieces.append(" " * (tag in ("td", "th", "dd")))

    def handle_data(self, data):
        self._pieces.append(data)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
