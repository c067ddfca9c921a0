"""What a new process need not wait for. `benchmarks/bench_startup.py` has the times."""

import subprocess
import sys
from contextlib import asynccontextmanager
from importlib import import_module

import anyio
import pytest

from roundpen import Agent, LocalCodeExecToolProvider, SetupError
from roundpen.cli.lazy_packages import LazyPackages
from roundpen.testing import ScriptedClient
from tests.support.cli import roundpen
from tests.support.model_server import ModelServer, call

LIST_MODULES = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"


def modules_after(code, *arguments, cwd=None):
    command = [sys.executable, "-c", f"{LIST_MODULES}; {code}", *arguments]
    return set(subprocess.check_output(command, text=True, cwd=cwd).splitlines()[-1].split())


def test_importing_the_agent_loads_only_its_settings():
    loaded = modules_after("from roundpen import Agent")
    assert {name.removeprefix("roundpen.") for name in loaded if name.startswith("roundpen.")} == {
        *("agent", "agent.agent", "session", "session.settings"),
        *("core", "core.errors", "core.modes", "core.validation"),
    }
    assert "asyncio" not in loaded


def test_a_run_with_a_local_model_loads_nothing_that_it_does_not_use(tmp_path):
    (tmp_path / "n.txt").write_text("40\n2\n")
    with ModelServer([call("python", code="6 * 7"), "Done."]) as server:
        arguments = ["run", "Go.", "-i", "n.txt", "-m", "ollama/qwen3", "--base-url", server.url]
        loaded = modules_after("from roundpen.cli import main; main()", *arguments, cwd=tmp_path)
    assert "roundpen.cli.run" in loaded
    unused = {
        *("roundpen.bench", "roundpen.cli.bench", "roundpen.cli.chat", "roundpen.cli.doctor"),
        *("charset_normalizer", "docker", "genai_prices", "jinja2", "pandas", "PIL", "prompt_toolkit"),
        "openai.types.responses.response",
    }
    assert loaded & unused == set()


def test_a_run_on_a_table_starts_its_one_sandbox_before_it_imports_the_session(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,4\n")
    watch = """if True:
        import sys
        def hook(event, arguments):
            if event == "subprocess.Popen" and "--unshare-all" in arguments[1]:
                print("sandbox", {"roundpen.session.session", "rich"} & set(sys.modules))
        sys.addaudithook(hook)
        from roundpen.cli import main; main()"""
    with ModelServer(
        [call("python", code="import pandas; pandas.read_csv('t.csv').b.sum()"), "Done."]
    ) as server:
        command = [
            sys.executable,
            "-c",
            watch,
            "run",
            "Go.",
            "-i",
            "t.csv",
            "-m",
            "m",
            "--base-url",
            server.url,
        ]
        assert subprocess.check_output(command, text=True, cwd=tmp_path) == "sandbox set()\nDone.\n"
    assert "6" in server.requests[1]["messages"][-1]["content"]


def test_a_run_on_a_table_keeps_to_its_sandbox_flags_and_explains_a_missing_sandbox(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,4\n")
    with ModelServer(default="Done.") as server:
        command = ["run", "Go.", "-i", "t.csv", "-m", "m", "--base-url", server.url]
        roundpen(*command, "--timeout", 7, "--profile-inputs", "none", cwd=tmp_path)
        bare = {"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
        assert "This machine has no sandbox" in roundpen(*command, cwd=tmp_path, env=bare).stderr
    assert "time out after 7 s" in server.requests[0]["messages"][0]["content"]


def test_the_sdks_types_that_the_command_has_not_loaded_are_there_for_whoever_uses_them():
    code = """if True:
        import sys
        from roundpen.cli.lazy_packages import LazyPackages
        sys.meta_path.insert(0, LazyPackages("openai.types"))
        import openai
        assert "openai.types.responses.response" not in sys.modules
        from openai.types.responses import Response
        assert openai.types.responses.response.Response is Response
        assert openai.types.Model(id="m", created=1, object="model", owned_by="me").id == "m"
        assert openai.OpenAI(api_key="none").chat.completions.create"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_package_that_does_more_than_pass_names_on_is_imported_as_usual(tmp_path, monkeypatch):
    (tmp_path / "busy_package").mkdir()
    (tmp_path / "busy_package/part.py").write_text("one = 1")
    (tmp_path / "busy_package/__init__.py").write_text("from .part import one as one\ntwo = one + 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [LazyPackages("busy_package"), *sys.meta_path])
    assert import_module("busy_package").two == 2


def test_a_misspelt_command_gets_a_suggestion_though_commands_are_loaded_on_demand(tmp_path):
    assert "Did you mean 'resume'?" in roundpen("rezume", cwd=tmp_path).stderr


def test_a_file_that_a_users_tool_leaves_open_is_written_at_the_exit(tmp_path):
    tool = "class Log: file = open('log.txt', 'w')\ndef note(text: str): Log.file.write(text)"
    (tmp_path / "mine.py").write_text(tool)
    (tmp_path / "agent.yaml").write_text("tools: [mine.py:note]\nsandbox: false")
    with ModelServer([call("note", text="kept"), "Done."]) as server:
        roundpen("run", "Go.", "--config", "agent.yaml", "-m", "m", "--base-url", server.url, cwd=tmp_path)
    assert (tmp_path / "log.txt").read_text() == "kept"


def test_a_file_that_a_plug_in_leaves_open_is_written_at_the_exit(tmp_path):
    (about := tmp_path / "acme-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: acme\nVersion: 1")
    (about / "entry_points.txt").write_text("[roundpen.clients]\nacme = acme:make")
    (tmp_path / "acme.py").write_text("""if True:
        from roundpen.testing import ScriptedClient
        class Log: file = open("log.txt", "w")
        def make(name):
            Log.file.write("kept")
            return ScriptedClient(["Done."])""")
    roundpen("run", "Go.", "-m", "acme/big", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert (tmp_path / "log.txt").read_text() == "kept"


def agent_with(connected, launch):
    class Provider(LocalCodeExecToolProvider):
        @asynccontextmanager
        async def launch(self):
            await launch()
            async with super().launch() as connection:
                yield connection

    client = ScriptedClient(["Done."])
    client.connected = asynccontextmanager(connected)
    return Agent(client, "agent", tools=[Provider()])


async def test_the_sandbox_starts_while_the_client_connects(tmp_path):
    connecting, launching = anyio.Event(), anyio.Event()

    async def connected():
        connecting.set()
        await launching.wait()
        yield

    async def launch():
        launching.set()
        await connecting.wait()

    with anyio.fail_after(60):
        async with agent_with(connected, launch).session(output_dir=tmp_path) as session:
            assert (await session.run("Go.")).answer == "Done."


async def test_a_client_that_cannot_connect_does_not_wait_for_the_sandbox(tmp_path):
    launching, given_up = anyio.Event(), anyio.Event()

    async def connected():
        await launching.wait()
        raise SetupError("No key.")
        yield

    async def launch():
        launching.set()
        try:
            await anyio.sleep_forever()
        finally:
            given_up.set()

    with anyio.fail_after(60), pytest.raises(SetupError, match="No key"):
        async with agent_with(connected, launch).session(output_dir=tmp_path):
            pass
    assert given_up.is_set()
