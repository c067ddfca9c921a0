"""Recorded runs to test with. `python -m tests.support.runs FOLDER EVENT DELAY` is one that kills itself."""

import json
import os
import signal
import sys
import threading
from itertools import count
from pathlib import Path

from roundpen import Agent, LocalCodeExecToolProvider, Usage
from roundpen.runs.bundle import RunBundle
from roundpen.testing import ScriptedClient, call

TASK = "Add the numbers up."
BILL = Usage(input_tokens=80, output_tokens=20, calls=1, cost=0.25)


def python(code):
    return call("python", code=code)


def shell(command):
    return call("shell", command=command)


def agent_of(*script, name="lead", tools=(), sandbox=None, usage=BILL, **settings):
    client = ScriptedClient(script, usage=usage)
    return Agent(client, name, tools=[sandbox or LocalCodeExecToolProvider(), *tools], **settings)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def events_of(run_dir, kind):
    return [event for event in RunBundle.open(run_dir).events() if event.type == kind]


def results_of(result):
    return [each.content for stretch in result.history for each in stretch if each.role == "tool"]


def cut_journal(run_dir, kind, nth=1, agent=None):
    """Leave the journal as a kill would have, just after the nth event of a kind."""
    journal, seen = run_dir / "events.jsonl", 0
    lines = journal.read_text().splitlines(keepends=True)
    for index, line in enumerate(lines):
        event = json.loads(line)
        seen += event["type"] == kind and agent in (None, event["agent"])
        if seen == nth:
            journal.write_text("".join(lines[: index + 1]))
            return
    raise AssertionError(f"There are only {seen} events of the kind {kind}.")


def team():
    """A lead and its helper. Every step appends or counts, so one that is lost or done twice shows."""
    helper = agent_of(
        python("seen = [open('log.txt').read()]"),
        [shell("echo helped >> notes.txt"), python("seen.append(len(seen))")],
        python("print(seen, file=open('notes.txt', 'a'), flush=True)"),
        call("finish", answer="noted", paths=["notes.txt"]),
        name="helper",
    )
    lead = agent_of(
        python("total = sum(map(int, open('numbers.txt'))); steps = 1"),
        shell("echo one >> log.txt; rm numbers.txt; mkdir sub; cd sub; export WORD=kept"),
        [
            python("steps += 1; print(total, file=open('log.txt', 'a'), flush=True)"),
            shell("echo $WORD >> word.txt"),
        ],
        [call("helper", task="Take notes.", input_files=["log.txt"]), python("steps += 1")],
        shell("cat ../helper-1/notes.txt >> ../log.txt; echo $WORD >> word.txt; ls .. > listing.txt"),
        python("steps += 1; open('total.txt', 'a').write(f'{total} {steps}')"),
        call("finish", answer="6"),
        tools=[helper.to_tool()],
    )
    return lead, helper


def die_after(folder, events, delay):
    numbers = count(1)

    def listen(event):
        if next(numbers) == events:
            kill = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            kill.start() if delay else kill.run()
        if event.type == "run_finished" and event.agent == "lead":
            os.kill(os.getpid(), signal.SIGKILL)

    team()[0].run_sync(TASK, input_files=folder / "numbers.txt", runs_dir=folder / "runs", on_event=listen)


if __name__ == "__main__":
    die_after(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
