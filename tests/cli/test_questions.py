import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.model_server import ModelServer, call


def command(server, folder):
    (folder / "a.yaml").write_text(f"model: {{name: mine, base_url: '{server.url}'}}\ntools: ask_user")
    roundpen = Path(sys.executable).with_name("roundpen")
    return [roundpen, "run", "Go.", "--config", "a.yaml", "--confirm", "-o", "out"]


def test_piped_answers_allow_refuse_and_inform_and_their_end_refuses(tmp_path):
    touches = [call("shell", command=f"touch {name}") for name in "abcd"]
    with ModelServer([*touches[:3], call("ask_user", question="Colour?"), touches[3], "Done."]) as server:
        done = subprocess.run(
            command(server, tmp_path),
            input="Y\r\n\nUse b2.\nyes\nbleu pâle\n",
            env={**os.environ, "ROUNDPEN_MODEL": "standing-default"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert os.listdir(tmp_path / "out") == ["a"]
    request = server.requests[-1]
    told = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    endings = ["(no output)", "not run.", "Use b2.", "bleu pâle", "Nobody is there to allow it."]
    assert all(text.endswith(ending) for text, ending in zip(told, endings, strict=True))
    assert request["model"] == "mine"


def test_on_a_terminal_the_live_view_makes_way_and_ctrl_c_ends_the_wait(tmp_path):
    long = "true\n" * 50 + "touch middle # \x1b[8m\n" + "true\n" * 50
    ours, theirs = pty.openpty()
    with (
        ModelServer([call("shell", command=long), call("shell", command="touch b")]) as server,
        open(ours, "r+b", buffering=0) as terminal,
    ):

        def shown_until_the_question():
            shown = b""
            while not shown.endswith(b"a reason to refuse] "):
                shown += terminal.read(4096)
            return shown

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = {**os.environ, "TERM": "xterm"}
        with subprocess.Popen(command(server, tmp_path), cwd=tmp_path, env=env, **streams) as process:
            os.close(theirs)
            try:
                terminal.write(b"typed too early\n")
                shown = shown_until_the_question()
                assert b"| touch middle # \\x1b[8m" in shown
                assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") >= 0  # the cursor is back
                terminal.write(b"y\n")
                assert b"\x1b[?25l" in shown_until_the_question()
                process.send_signal(signal.SIGINT)
                with suppress(OSError):
                    terminal.readall()
                assert process.wait(30) == 130
            finally:
                process.kill()
    assert os.listdir(tmp_path / "out") == ["middle"]
