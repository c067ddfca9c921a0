"""The features that the soak's sessions use. Each fetches the session's mark in its own way."""

import shlex
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

from roundpen import Agent, Budget, Database, ToolContext, tool
from roundpen.gateway.gateway import Gateway
from roundpen.gateway.journal import Journal
from roundpen.gateway.upstream import Upstream
from roundpen.testing import ScriptedClient, call

#: The soak has inputs of this size copied in the background.
LARGE = 256 * 1024
ASK_THE_MODEL = """
import json, os, sys, urllib.request
body = json.dumps(dict(model="m", messages=[dict(role="user", content=sys.argv[1])])).encode()
reply = urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
print(json.load(reply)["choices"][0]["message"]["content"])
"""


@dataclass
class Feature:
    """`cell` is the session's first call, and puts the mark in the variable `found`."""

    cell: str = "found = open('input.mark').read()"
    tools: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    #: The answers that `check_answer` refuses, before the one that it accepts.
    drafts: list = field(default_factory=list)
    is_branch: bool = False


def plain(trial):
    return Feature()


def tools_from_code(trial):
    def echo(text: str) -> str:
        """Say it back."""
        return text

    return Feature(f"[found] = set(tools.map(tools.echo, [dict(text={trial.mark!r})] * 20))", [tool(echo)])


def sub_agents_from_code(trial):
    script = [call("python", code="print(given)"), lambda request: request.messages[-1].content]
    helper = Agent(ScriptedClient(script), "helper", tools=[trial.soak.provider])
    jobs = [{"task": "Go.", "variables": {"given": trial.mark}}] * 2
    return Feature(
        f"[found] = {{each.answer for each in tools.map(tools.helper, {jobs})}}", [helper.to_tool()]
    )


def database(trial):
    with closing(sqlite3.connect(path := trial.folder / "marks.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE marks AS SELECT ? AS mark", [trial.mark])
    return Feature("[found] = tools.sql(query='SELECT mark FROM marks').mark", [Database(path)])


def variables(trial):
    return Feature("found = given['mark']", variables={"given": {"mark": trial.mark}})


def branch(trial):
    return Feature(is_branch=True)


def checked_answer(trial):
    return Feature(drafts=["Nearly."])


def large_input(trial):
    (path := trial.folder / "large.bin").write_text(trial.mark.rjust(LARGE))
    return Feature("found = open('large.bin').read().strip()", inputs=[path])


def pandas_ahead(trial):
    """The spare kernel serves the first of these cells, and is dropped at the second."""
    (path := trial.folder / "table.csv").write_text(f"mark,number\n{trial.mark},1\n")
    cells = ["import pandas; [found] = pandas.read_csv('table.csv').mark", Feature.cell]
    return Feature(trial.rng.choice(cells), inputs=[path])


def gateway(trial):
    async def ask(context: ToolContext) -> str:
        """Run a program that calls a model through the gateway."""
        upstream = Upstream("m", base_url=trial.soak.echo_url)
        served = Gateway(upstream, Journal("program", "m"), Budget(), None)
        async with upstream.connected(), served.serving(context.sandbox) as env:
            command = shlex.join(["python3", "-c", ASK_THE_MODEL, trial.mark])
            return (await context.sandbox.run_command(command, env=env)).stdout

    return Feature("found = tools.ask()", [tool(ask)])


FEATURES = [
    plain,
    tools_from_code,
    sub_agents_from_code,
    database,
    variables,
    branch,
    checked_answer,
    large_input,
    pandas_ahead,
    gateway,
]
