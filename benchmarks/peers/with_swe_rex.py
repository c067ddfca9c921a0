"""SWE-ReX, with its server already in the image."""

import secrets
import socket
import subprocess
from contextlib import asynccontextmanager

from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest, UploadRequest
from swerex.runtime.remote import RemoteRuntime

from benchmarks.peers.driver import PANDAS_STEP, PYTHON, Driver, serve


class SweRex(Driver):
    @asynccontextmanager
    async def open(self, image):
        """The steps of its `DockerDeployment`, which would publish the port on every interface."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        name, token = f"swe-rex-{secrets.token_hex(6)}", secrets.token_hex()
        start = [
            "docker",
            "run",
            "--rm",
            "--pull=never",
            f"--publish=127.0.0.1:{port}:8000",
            f"--name={name}",
        ]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen([*start, image, "swerex-remote", "--auth-token", token], **quiet):
            try:
                runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)
                await runtime.wait_until_alive(timeout=60)
                yield runtime
                await runtime.close()
            finally:
                subprocess.run(["docker", "kill", name], **quiet)

    async def run(self, box, command):
        return (await box.execute(Command(command=command, shell=True))).stdout

    async def send(self, box, folder, to):
        await box.upload(UploadRequest(source_path=folder, target_path=f"/workspace/{to}"))

    async def start_sessions(self):
        """A shell that keeps its state, and a Python prompt that keeps its variables."""
        for session in ("default", "python"):
            await self.boxes[0].create_session(CreateBashSessionRequest(session=session, startup_timeout=30))
        await self._type(f"{PYTHON} -q")

    async def command_in_session(self):
        assert (await self.boxes[0].run_in_session(BashAction(command="echo hi"))).output.strip() == "hi"

    async def pandas_step_in_session(self):
        assert (await self._type(PANDAS_STEP)).split()[-1] == "6"

    async def _type(self, line):
        action = BashAction(command=line, session="python", is_interactive_command=True, expect=[">>> "])
        return (await self.boxes[0].run_in_session(action)).output


if __name__ == "__main__":
    serve(SweRex())
