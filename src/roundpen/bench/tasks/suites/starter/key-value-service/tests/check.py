import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

FOLDER = tempfile.mkdtemp()
VALUE = os.urandom(5000)


@contextmanager
def service(port):
    def ask(method, key, body=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request(method, f"/{key}", body)
            reply = connection.getresponse()
            return reply.read() if reply.status == 200 else reply.status

    command = ["bash", "/app/serve.sh", str(port), FOLDER]
    process = subprocess.Popen(command, user="user", group="user", extra_groups=[], start_new_session=True)
    try:
        deadline = time.monotonic() + 20
        while not is_listening(port):
            assert process.poll() is None, "serve.sh ended"
            assert time.monotonic() < deadline, "nothing listens"
            time.sleep(0.05)
        yield ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


os.chmod(FOLDER, 0o777)
with service(8431) as ask:
    assert ask("GET", "a") == 404
    assert [ask("PUT", "a", b"old"), ask("PUT", "a", VALUE), ask("PUT", "b2", b"two")] == [204] * 3
    assert ask("GET", "b2") == b"two"
    assert [ask("DELETE", "b2"), ask("DELETE", "b2")] == [204, 404]
with service(8432) as ask:
    assert [ask("GET", "a"), ask("GET", "b2")] == [VALUE, 404], "a restart changed the data"
