"""What the model gateway adds to a call."""

import os
import shlex
import tempfile

from benchmarks.measure import Figure
from roundpen import LocalCodeExecToolProvider
from roundpen.bench import CommandAgent, Question, run_job
from tests.support.model_server import ModelServer

CALLS, MESSAGES = 100, 101
#: Calls the gateway and the server itself in turn, and prints the median seconds of each.
PROGRAM = f"""
import json, os, statistics, sys, time, urllib.request
messages = [dict(role=("user", "assistant")[n % 2], content=f"{{n}} " * 300) for n in range({MESSAGES})]
body = json.dumps(dict(model="m", messages=messages)).encode()
times = {{os.environ["OPENAI_BASE_URL"]: [], sys.argv[1]: []}}
for _ in range({CALLS}):
    for url, taken in times.items():
        started = time.perf_counter()
        key = {{"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}}
        urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, key)).read()
        taken.append(time.perf_counter() - started)
print(*map(statistics.median, times.values()))
"""


async def figures():
    with ModelServer(default="Yes.") as server, tempfile.TemporaryDirectory() as scratch:
        command = shlex.join(["python3", "-c", PROGRAM, server.url])
        agent = CommandAgent(command, model={"name": "m", "base_url": server.url})
        sandbox = LocalCodeExecToolProvider(network="open")
        job = await run_job(Question("q", "?", "a"), agent, os.path.join(scratch, "job"), sandbox=sandbox)
    [trial] = job.trials
    assert trial.usage.calls == CALLS
    ours, direct = map(float, trial.answer.split())
    yield Figure(f"Gateway: a call of {MESSAGES} messages, to a server on loopback", ours, "directly", direct)
