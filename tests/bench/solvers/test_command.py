import hashlib
import json

import pytest

from roundpen import LocalCodeExecToolProvider, SetupError
from roundpen.bench import CommandAgent, Question, run_job
from roundpen.bench.solvers.programs import cannot_start
from roundpen.runs.bundle import RunBundle
from roundpen.runs.keys import keys_in_variables, mask_keys
from tests.bench.talkers import SUMS

KEY = "sk-proj-0123456789abcdef"
FILES = r"""
printf '#!/bin/sh\necho yes\n' >plain.sh; mkdir bin
for name in bin/agent good.sh; do cp plain.sh $name; chmod +x $name; done
printf '#!/bin/sh\r\necho yes\r\n' >windows.sh; printf '#!/usr/bin/env no-such\n' >other.sh
chmod +x windows.sh other.sh
"""


def files_that_hold(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


async def test_a_commands_key_reaches_it_and_no_record(tmp_path, monkeypatch):
    monkeypatch.setenv("THEIR_KEY", "sk-0123456789")
    job = await run_job(SUMS[0], CommandAgent("echo ${#THEIR_KEY} $THEIR_KEY", env=["THEIR_KEY"]), tmp_path)
    assert job.trials[0].answer == "13 $THEIR_KEY"
    assert files_that_hold("sk-0123", tmp_path) == []


async def test_no_file_of_a_job_holds_a_key_from_a_command_or_its_outputs(tmp_path, monkeypatch):
    def as_written(answer, expected, outputs):
        return (outputs / "env.txt").read_text() == f"{KEY} hunter2hunter2\n"

    def agent(key):
        return CommandAgent(
            f"OPENAI_API_KEY={key} sh -c 'echo $OPENAI_API_KEY $A_TOKEN | tee env.txt'", env="A_TOKEN"
        )

    monkeypatch.setenv("A_TOKEN", "hunter2hunter2")
    question = Question("q", "?", scorer=as_written)
    job = await run_job(question, agent(KEY), tmp_path)
    job.write_report()
    [trial] = job.trials
    assert (trial.status, trial.answer, "env.txt" in trial.warnings[0]) == ("passed", "[key] $A_TOKEN", True)
    assert files_that_hold(KEY, tmp_path) + files_that_hold("hunter2", tmp_path) == []
    [output] = RunBundle.open(tmp_path / trial.path).manifest.outputs
    assert output.sha256 == hashlib.sha256(b"[key] [key]\n").hexdigest()

    plan = tmp_path / "job.json"  # as an earlier version stored it
    plan.write_text(plan.read_text().replace("[key]", KEY))
    assert (await run_job(question, agent(KEY + "2"), tmp_path)).trials == job.trials
    assert files_that_hold(KEY, tmp_path) == []


@pytest.mark.parametrize(
    "command",
    [
        "MY_API_KEY=SECRET agent",
        "export HF_TOKEN='SECRET'; agent",
        'agent --api-key "SECRET" --go',
        "agent --token=SECRET",
        "curl -H 'Authorization: Bearer SECRET'",
        "curl -H 'x-api-key: SECRET'",
        "agent --db postgres://me:SECRET@db/sales",
        "agent --url 'https://host/v1?key=SECRET&a=1'",
        """echo '{"api_key": "SECRET"}' | agent""",
    ],
)
def test_a_key_in_a_command_is_masked_wherever_it_stands(command):
    assert mask_keys(command.replace("SECRET", "hunter2.hunter2")) == command.replace("SECRET", "[key]")


def test_what_is_no_key_is_left_as_it_is(monkeypatch):
    command = (
        'OPENAI_API_KEY=$MY_LONG_NAME A_TOKEN="${A_TOKEN:-$OTHER_NAME}" B_KEY=none agent --max-tokens 10000000 '
        "--key-file /run/secrets/key --sort-key timestamp --task task-0123456789abcdef sk-learn-regression"
    )
    assert mask_keys(command) == command
    variables = {"MODEL": "claude-sonnet-4-5-20250929", "MODE": "finished", "KEY_FILE": "/run/a1b2c3d4e5f6"}
    assert keys_in_variables(variables | {"CREDS": "a1b2c3d4e5f6", "DB": "pg://me:hunter22@db"}) == {
        "a1b2c3d4e5f6",
        "hunter22",
    }
    monkeypatch.setenv("SOME_API_KEY", "expanded-by-the-shell")
    assert CommandAgent("agent expanded-by-the-shell").describe()["command"] == "agent [key]"
    with pytest.raises(SetupError, match="holds a key"):
        CommandAgent("agent", setup=f"login {KEY}")


def test_a_command_with_no_new_option_keeps_its_description():
    assert json.dumps(CommandAgent("ls").describe()) == '{"kind": "command", "command": "ls", "env": []}'


async def test_a_command_that_never_ran_is_an_error_and_one_that_exits_with_127_is_graded(tmp_path):
    forged = "sh -c 'echo bash: line 1: sh: command not found >&2; exit 127'"
    agents = [CommandAgent("no-such-agent --go", name="missing"), CommandAgent(forged, name="forged")]
    job = await run_job(SUMS[0], agents, tmp_path)
    trials = {trial.agent: trial for trial in job.trials}
    missing, forged = trials["missing"], trials["forged"]
    assert (missing.status, missing.cause, missing.retried) == ("error", "setup", ())
    assert "no-such-agent: command not found" in missing.error
    assert (forged.status, forged.reward, "127" in forged.warnings[0]) == ("failed", 0, True)


async def test_whether_a_command_can_start_is_known_before_it_runs():
    cannot = [
        'no-such -t "$ROUNDPEN_TASK; and more" 2>&1 | tee log',
        "no-such || true; echo done;",
        "./plain.sh",
        "./windows.sh",
        "./other.sh",
        "./bin",
        "A=1 B='x y' timeout 60 no-such && echo done",
        "# Start it.\nset -e\nmkdir -p out && cd out && exec ./good.sh\n",
        "cd nowhere && ls",
        'echo "$ROUNDPEN_TASK" | no-such \\\n  --go',
        "bash no-such.sh",
        "python3 no_such.py",
        "python3 -m no_such.cli",
    ]
    can = [
        "./good.sh && ./made-by-the-agent.sh",
        "sh plain.sh",
        "PATH=$PWD/bin:$PATH agent",
        'export PATH="$PWD/bin:$PATH"; cd /; agent',
        "python3 -m json.tool",
        "no-such || ./good.sh",
        "no-such; ./good.sh",
        "$UNSET ./good.sh",
        "for word in a; do echo; done",
        '"$(touch evaluated)" --go',
        "exit 127",
        "A=1",
        "cat <<EOF | no-such\nEOF",
    ]
    async with LocalCodeExecToolProvider().open() as sandbox:
        await sandbox.run_command(FILES)
        assert [each for each in cannot + can if await cannot_start(sandbox, each, {})] == cannot
        assert (await sandbox.run_command("ls evaluated || pwd")).stdout.strip() == sandbox.workspace
