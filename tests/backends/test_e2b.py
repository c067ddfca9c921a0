"""What is particular to E2B. The conformance suite covers what a sandbox does once it is open."""

import asyncio
import os
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import anyio
import pytest

from roundpen import Agent, E2BCodeExecToolProvider, SandboxLostError, SandboxStartError, SetupError, tool
from roundpen.backends.e2b.provider import e2b_problem
from roundpen.bench import run_job
from roundpen.testing import ScriptedClient, call
from tests.bench.solvers import test_command_gateway as gateway
from tests.support.e2b_stand_in import Account
from tests.support.model_server import ModelServer
from tests.support.waiting import until
from tests.support.web import fake_resolver, serving

docker = pytest.mark.docker


async def open_and_close(provider):
    async with provider.open() as sandbox:
        assert (await sandbox.run_command("echo up")).stdout == "up\n"


def endings(account):
    return [sandbox["ended_by"] for sandbox in account.sandboxes()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mounts": ["."]}, "cannot enforce mounts"),
        ({"max_processes": 64, "user": "root"}, "cannot enforce max_processes"),
        ({"max_processes": 64, "allow_new_privileges": True}, "cannot enforce max_processes"),
        ({"allow_new_privileges": "false"}, "allow_new_privileges"),
        ({"cpus": 1.5}, "cpus must be a whole number"),
        ({"lifetime": 0}, "lifetime must be a whole number"),
        ({"queue_timeout": -1}, "queue_timeout must be"),
        ({"network": ["example.test:8080"]}, "cannot allow 'example.test:8080'"),
        ({"network": ["https://example.test/"]}, "no scheme, port or path"),
    ],
)
def test_settings_that_cannot_be_enforced_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        E2BCodeExecToolProvider(**settings)


def test_secrets_stay_out_of_the_repr():
    provider = E2BCodeExecToolProvider(
        api_key="e2b_secret", sdk_options={"proxy": "http://a:secret@127.0.0.1"}
    )
    assert "secret" not in repr(provider)


def test_the_offline_check_names_a_missing_key_or_extra(monkeypatch):
    pytest.importorskip("e2b")
    monkeypatch.setenv("E2B_API_KEY", " \n")
    assert "Set E2B_API_KEY" in str(e2b_problem())
    monkeypatch.setenv("E2B_API_KEY", "e2b_key")
    assert e2b_problem() is None
    monkeypatch.setitem(sys.modules, "e2b", None)
    assert "roundpen[e2b]" in str(e2b_problem())


def test_the_settings_load_no_sdk():
    code = "import sys, roundpen; roundpen.E2BCodeExecToolProvider(); print('e2b' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@docker
@pytest.mark.parametrize("network", [None, [], ["example.test", "192.0.2.0/24"], "open"])
async def test_e2b_is_asked_for_all_of_the_internet_or_for_none(network):
    """For any allowed name, E2B would allow a public resolver too."""
    account = Account()
    await open_and_close(account.provider(network=network))
    request = account.sandboxes()[0]["request"]
    assert request["allow_internet_access"] is (network == "open")
    assert request["network"] == {"allowPublicTraffic": False}


@docker
async def test_the_host_enforces_the_allow_list_and_resolves_no_other_name(monkeypatch):
    class Site(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    provider = Account().provider(network=["files.test", "127.0.0.2"])
    looked_up = fake_resolver(monkeypatch, {"files.test": ["127.0.0.2"], "other.test": ["127.0.0.2"]})
    with serving(Site, "127.0.0.2") as site:
        async with provider.open() as sandbox:
            get = f"import urllib.request as r; r.urlopen('http://%s:{site.server_port}/').status"
            assert (await sandbox.run_python(get % "files.test")).value == "204"
            assert "403" in (await sandbox.run_python(get % "other.test")).error
    assert "files.test" in looked_up
    assert "other.test" not in looked_up


@docker
async def test_a_command_agent_reaches_the_gateway_beside_an_allow_list(tmp_path, monkeypatch):
    monkeypatch.setenv("UPSTREAM_KEY", gateway.KEY)
    provider = Account().provider(network=["files.test"])
    with ModelServer(["42"]) as server:
        job = await run_job(gateway.QUESTION, gateway.agent_of(server), tmp_path, sandbox=provider)
    assert [(trial.status, trial.usage.calls) for trial in job.trials] == [("passed", 1)]


@docker
async def test_code_calls_a_tool(tmp_path):
    @tool
    def double(number: int) -> int:
        """Twice a number."""
        return 2 * number

    script = [call("python", code="tools.double(number=21)"), lambda request: request.messages[-1].content]
    agent = Agent(
        ScriptedClient(script), "analyst", tools=[Account().provider(), double], call_from_code=True
    )
    async with agent.session(output_dir=tmp_path) as session:
        assert (await session.run("Double it.")).answer.strip() == "42"


@docker
@pytest.mark.parametrize(("settings", "is_root"), [({}, False), ({"allow_new_privileges": True}, True)])
async def test_sudo_works_only_if_it_is_asked_for(settings, is_root):
    async with Account().provider(**settings).open() as sandbox:
        command = await sandbox.run_command("sudo id -u")
        cell = await sandbox.run_python("import subprocess; int(subprocess.getoutput('sudo id -u'))")
        assert (int(command.stdout) == 0, int(cell.value) == 0) == (is_root, is_root)
        assert (await sandbox.run_command("id -u", user="root")).stdout == "0\n"


@docker
async def test_a_command_that_uses_up_the_memory_is_told_so():
    account = Account()
    account.needs_memory_limits()
    async with account.provider(memory_mb=128).open() as sandbox:
        result = await sandbox.run_command("python3 -c \"b'x' * 2**28\"")
        assert (result.exit_code, result.out_of_memory) == (137, True)
        result = await sandbox.run_command("true")
        assert (result.exit_code, result.out_of_memory) == (0, False)


@docker
async def test_the_code_runs_as_the_user_and_sees_neither_the_key_nor_the_relay():
    account = Account()
    async with account.provider(api_key=f"{account.key}\n", env={"TOKEN": "private"}).open() as sandbox:
        assert (await sandbox.run_command("whoami; pwd; echo $TOKEN")).stdout == "user\n/workspace\nprivate\n"
        assert account.key not in (await sandbox.run_command("env; ps axeww")).stdout
        assert (await sandbox.run_command("echo $PPID; pgrep -cf 'class Rela[y]'")).stdout == "1\n0\n"
    assert "private" not in str(account.sandboxes())  # E2B stores what is in a request to create


@docker
async def test_the_environment_of_a_shipped_image_is_used_without_its_env_lines():
    async with Account().provider(template="with-venv").open() as sandbox:
        assert (await sandbox.run_python("import sys; sys.prefix")).value == "'/opt/venv'"
        assert (await sandbox.run_command("command -v python")).stdout == "/opt/venv/bin/python\n"


@docker
async def test_the_size_is_asked_for_and_checked():
    account = Account()
    await open_and_close(account.provider(cpus=4.0, memory_mb=2048))
    request = account.sandboxes()[0]["request"]
    assert (request["cpuCount"], request["memoryMB"]) == (4, 2048)

    account.configure(ignores_size=True)
    with pytest.raises(SandboxStartError, match="cpus=2 and memory_mb=512, not the size asked for"):
        await open_and_close(account.provider(memory_mb=2048))
    assert endings(account) == ["request", "request"]


@docker
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"api_key": "wrong"}, "refused the API key"),
        ({"template": "nothing"}, "no template 'nothing'"),
        ({"template": "no-python"}, "the template needs python3"),
        ({"user": "ghost"}, "ghost"),
        ({"cpus": 64}, "outside the template's range"),
    ],
)
async def test_a_start_that_fails_says_why_and_leaves_nothing(settings, message):
    account = Account()
    with pytest.raises(SandboxStartError, match=message):
        await open_and_close(account.provider(**settings))
    assert None not in endings(account)


async def test_a_service_that_does_not_answer_is_a_start_error():
    pytest.importorskip("e2b")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        provider = E2BCodeExecToolProvider(
            api_key="e2b_key", sdk_options={"api_url": url, "sandbox_url": url}
        )
        with pytest.raises(SandboxStartError, match="E2B did not start a sandbox"):
            await open_and_close(provider)


@docker
async def test_the_sandbox_is_renewed_while_the_model_thinks(tmp_path):
    async def think(request):
        await anyio.sleep(4)
        return call("python", code="kept + 1")

    account = Account(failing_renewals=1)
    client = ScriptedClient(
        [call("python", code="kept = 41"), think, lambda request: request.messages[-1].content]
    )
    agent = Agent(client, "analyst", tools=[account.provider(lifetime=3)])
    async with agent.session(output_dir=tmp_path) as session:
        result = await session.run("Count.")
    assert (result.status, result.answer) == ("finished", "42")
    assert account.sandboxes()[0]["command_deadlines"] == []  # by default the SDK's is 60 s
    assert endings(account) == ["request"]


@docker
async def test_a_sandbox_that_expires_is_reported_and_not_replaced():
    account = Account()
    async with account.provider(lifetime=2).open() as sandbox:
        account.configure(failing_renewals=1000)
        with pytest.raises(SandboxLostError, match="E2B no longer has it"):
            await sandbox.run_command("sleep 60")
    assert endings(account) == ["expiry"]


@docker
async def test_a_sandbox_that_is_gone_fails_every_call_and_a_failing_command_does_not():
    account = Account()
    async with account.provider().open() as sandbox:
        assert (await sandbox.run_command("touch script; ./script")).exit_code == 126
        account.kill()
        for method in (sandbox.run_command, sandbox.run_python, sandbox.read_file_bytes):
            with pytest.raises(SandboxLostError, match="E2B no longer has it"):
                await method("script")
    assert len(account.sandboxes()) == 1


@docker
async def test_a_run_whose_sandbox_is_gone_stops_at_once_with_that_error(tmp_path):
    def kill(request):
        account.kill()
        return call("shell", command="echo 3")

    account = Account()
    calls = [call("shell", command=f"echo {number}") for number in range(22)]
    client = ScriptedClient([*calls[:2], kill, *calls[2:]])
    async with Agent(client, "analyst", tools=[account.provider()]).session(output_dir=tmp_path) as session:
        result = await session.run("Count.")
    assert (result.status, len(client.requests), len(account.sandboxes())) == ("error", 3, 1)
    assert "E2B no longer has it" in str(result.error)


@docker
async def test_calls_and_transfers_run_once_and_whole_through_dropped_streams():
    account, data = Account(), os.urandom(1_000_000)
    async with account.provider().open() as sandbox:
        account.configure(cut_after=12, input_faults=["unanswered", None, "half", None, "lost"])
        result = await sandbox.run_command("echo ran >>log; seq 100000")
        assert result.stdout == "".join(f"{n}\n" for n in range(1, 100_001))
        await sandbox.write_file_bytes("data.bin", data)
        assert await sandbox.read_file_bytes("data.bin") == data
        assert await sandbox.read_file_bytes("log") == b"ran\n"
    assert account.sandboxes()[0]["attachments"] > 3


@docker
async def test_sessions_past_the_plans_limit_wait_their_turn():
    account = Account(concurrent=1)
    provider = account.provider(sdk_options={**account.sdk_options, "retries": 0})
    async with anyio.create_task_group() as group, provider.open():
        group.start_soon(open_and_close, provider)
        await until(lambda: account.state()["refusals"] >= 2)
    assert endings(account) == ["request", "request"]


@docker
async def test_the_wait_for_a_place_has_an_end():
    with pytest.raises(SandboxStartError, match=r"no room .* within 0\.2 s .*maximum number of concurrent"):
        await open_and_close(Account(concurrent=0).provider(queue_timeout=0.2))


@docker
async def test_an_exception_comes_out_as_itself_and_kills_the_sandbox():
    account = Account()
    with pytest.raises(KeyError):
        async with account.provider().open():
            raise KeyError
    assert endings(account) == ["request"]


@docker
@pytest.mark.parametrize("moment", ["creating", "starting", "running"])
@pytest.mark.parametrize("library", ["anyio", "asyncio"])
async def test_a_cancellation_kills_the_sandbox(moment, library):
    account = Account(create_delay=0.3 * (moment == "creating"), stall_below=int(moment == "starting"))
    scope, running = anyio.CancelScope(), anyio.Event()

    async def session():
        with scope:
            async with account.provider().open() as sandbox:
                running.set()
                await sandbox.run_command("sleep 60")

    task = asyncio.create_task(session())
    reached = {
        "creating": lambda: account.state()["creations"],
        "starting": lambda: any(sandbox["attachments"] for sandbox in account.sandboxes()),
        "running": running.is_set,
    }
    await until(reached[moment])
    (scope if library == "anyio" else task).cancel()
    await asyncio.wait([task])
    assert task.cancelled() or (task.result() is None and scope.cancelled_caught)
    assert endings(account) == ["request"]


@docker
async def test_a_cancellation_while_the_sandbox_closes_does_not_spare_it(monkeypatch):
    e2b = pytest.importorskip("e2b")
    account, kill = Account(), e2b.AsyncSandbox.kill

    async def cancel_and_kill(machine):
        task.cancel()
        await anyio.sleep(0.01)
        await kill(machine)

    monkeypatch.setattr(e2b.AsyncSandbox, "kill", cancel_and_kill)
    task = asyncio.create_task(open_and_close(account.provider()))
    await asyncio.wait([task])
    assert task.cancelled()
    assert endings(account) == ["request"]


@docker
async def test_the_sandbox_of_a_killed_harness_expires():
    account = Account()
    code = """
import anyio, roundpen
async def main():
    async with roundpen.E2BCodeExecToolProvider(lifetime=2).open():
        print("open", flush=True)
        await anyio.sleep(60)
anyio.run(main)
"""
    async with await anyio.open_process(
        [sys.executable, "-c", code], env=os.environ | account.env
    ) as harness:
        assert (await harness.stdout.receive()).strip() == b"open"
        harness.kill()
    await until(lambda: endings(account) == ["expiry"])
