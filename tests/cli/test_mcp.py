import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

ROUNDPEN = str(Path(sys.executable).with_name("roundpen"))
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}


async def test_the_official_client_works_on_the_inputs_and_the_outputs_are_saved(tmp_path):
    (tmp_path / "in.txt").write_text("3 4")
    server = StdioServerParameters(command=ROUNDPEN, args=["mcp", "-i", "in.txt", "-o", "out"], cwd=tmp_path)
    async with Client(server) as client:
        assert "'in.txt'" in client.instructions
        assert {"shell", "python", "view_image"} < {tool.name for tool in (await client.list_tools()).tools}
        await client.call_tool("python", {"code": "total = sum(map(int, open('in.txt').read().split()))"})
        assert (await client.call_tool("python", {"code": "total"})).content[0].text == "7"
        await client.call_tool("write_file", {"path": "a.gif", "content": "GIF89a" + "é" * 100_000})
        assert (await client.call_tool("view_image", {"path": "a.gif"})).content[1].mime_type == "image/gif"
        for name, arguments, reason in [
            ("shell", {"command": "exit 3"}, "Exit code 3"),
            ("shell", {}, "Field required"),
            ("read_file", {"path": "gone"}, "No such file"),
            ("finish", {}, "Unknown tool"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert reason in result.content[0].text
    assert {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir()} == {"a.gif": 200_006}


@contextmanager
def host(folder):
    """Speaks the protocol by hand, in its older form, so that it sees every byte of standard output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([ROUNDPEN, "mcp", "-o", "out"], cwd=folder, text=True, **pipes) as server:

        def send(method, params, **more):
            message = {"jsonrpc": "2.0", "method": method, "params": params, **more}
            print(json.dumps(message), file=server.stdin, flush=True)

        try:
            send("initialize", HELLO, id=0)
            assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "roundpen"
            send("notifications/initialized", {})
            yield server, lambda id, command: send("tools/call", shell(command), id=id)
        finally:
            server.kill()


def shell(command):
    return {"name": "shell", "arguments": {"command": command}}


@pytest.mark.parametrize(("ending", "status"), [("disconnect", 0), ("SIGTERM", 130), ("crash", 0)])
def test_outputs_are_saved_however_the_host_leaves_in_the_middle_of_a_call(tmp_path, ending, status):
    with host(tmp_path) as (server, run):
        run(1, "echo kept > a.txt; sleep 600")
        run(2, "until test -s a.txt; do sleep 0.01; done; echo noise")
        assert json.loads(server.stdout.readline())["result"]["content"][0]["text"] == "noise"
        if ending == "crash":
            server.stdout.close()
            run(3, "true")
            time.sleep(0.2)
        server.send_signal(signal.SIGTERM) if ending == "SIGTERM" else server.stdin.close()
        assert server.wait(30) == status
        assert "Traceback" not in server.stderr.read()
        assert server.stdout.closed or all(json.loads(line)["id"] == 1 for line in server.stdout)
    assert (tmp_path / "out/a.txt").read_text() == "kept\n"


def test_a_missing_input_is_an_error_before_anything_is_served(tmp_path):
    done = subprocess.run(
        [ROUNDPEN, "mcp", "-i", "gone"], cwd=tmp_path, input="", capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "No file matches the input 'gone'" in done.stderr
