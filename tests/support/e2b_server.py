"""A stand-in for E2B's control plane and for envd, as far as commands need them. Runs in a container.

Each API key is an account with its own limits and faults, which a test sets through `/test/`.
"""

import base64
import json
import os
import queue
import random
import re
import signal
import struct
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from e2b_machines import MEMORY_GROUPS, TEMPLATES, Machine, limits_memory, start_thread

TEMPLATE_SIZE = {"cpuCount": 2, "memoryMB": 512}


@dataclass
class Account:
    concurrent: int = 100
    create_delay: float = 0
    ignores_size: bool = False
    failing_renewals: int = 0
    unreachable: bool = False  # envd's proxy answers 502, without saying that the sandbox is gone
    cut_after: int = 0  # events that a command's stream carries before it breaks
    swallow: int = 0  # data events to drop from a stream that stays open
    stall_below: int = (
        0  # attachments up to this count take nothing more, and never notice that the client left
    )
    input_faults: list = field(default_factory=list)  # for the next requests: "lost", "half" or "unanswered"
    creations: int = 0
    refusals: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Refusal(Exception):
    """An HTTP status, a message and, from envd, a Connect code."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.read_body()
        for pattern, action in ROUTES.items():
            if match := re.fullmatch(pattern, f"{self.command} {self.path}"):
                try:
                    return action(self, *match.groups())
                except Refusal as refusal:
                    status, message, *code = refusal.args
                    return self.reply(status, {"code": code[0] if code else status, "message": message})
        return self.reply(501, {"code": 501, "message": f"the stand-in has no {self.command} {self.path}"})

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, status, content=None):
        body = b"" if content is None else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    # The control plane

    def account(self):
        if not (self.headers["X-API-KEY"] or "").startswith("e2b_"):
            raise Refusal(401, "Invalid API key")
        return self.server.accounts[self.headers["X-API-KEY"]]

    def machines(self):
        account = self.account()
        return [machine for machine in list(self.server.machines.values()) if machine.account is account]

    def running(self, sandbox_id):
        for machine in self.machines():
            if machine.id == sandbox_id and not machine.ended_by:
                return machine
        raise Refusal(404, f"sandbox {sandbox_id} doesn't exist")

    def create(self):
        account, request = self.account(), json.loads(self.body)
        if request["templateID"] not in TEMPLATES:
            raise Refusal(404, f"template '{request['templateID']}' not found")
        if request.get("cpuCount", 1) > 8 and not account.ignores_size:
            raise Refusal(400, "cpuCount is outside the template's range")
        with account.lock:
            if sum(not machine.ended_by for machine in self.machines()) >= account.concurrent:
                account.refusals += 1
                raise Refusal(429, "you have reached the maximum number of concurrent E2B sandboxes")
            account.creations += 1
            time.sleep(account.create_delay)
            machine = Machine(request, account)
            self.server.machines[machine.id] = machine
        self.reply(201, summary(machine))

    def info(self, sandbox_id):
        machine = self.running(sandbox_id)
        asked = {} if machine.account.ignores_size else machine.request
        size = {name: asked.get(name, default) for name, default in TEMPLATE_SIZE.items()}
        times = dict.fromkeys(["startedAt", "endAt"], time.strftime("%Y-%m-%dT%H:%M:%SZ"))
        rest = {"diskSizeMB": 1024, "state": "running", "pausedRetentionSeconds": None, "expiresAt": None}
        self.reply(200, summary(machine) | size | times | rest)

    def renew(self, sandbox_id):
        machine = self.running(sandbox_id)
        if machine.account.failing_renewals:
            machine.account.failing_renewals -= 1
            raise Refusal(500, "internal error")
        machine.renew(json.loads(self.body)["timeout"])
        self.reply(204)

    def kill(self, sandbox_id):
        self.running(sandbox_id).kill("request")
        self.reply(204)

    # envd

    def machine(self):
        machine = self.server.machines.get(self.headers["E2b-Sandbox-Id"])
        if machine is None or machine.ended_by:
            raise Refusal(502, "The sandbox was not found")
        if machine.account.unreachable:
            raise Refusal(502, "The sandbox is running but port is not open")
        if self.headers["X-Access-Token"] != machine.token and self.path != "/health":
            raise Refusal(401, "unauthorized access", "unauthenticated")
        return machine

    def process(self, request):
        if process := self.machine().processes.get(request["process"]["pid"]):
            return process
        raise Refusal(404, "process not found", "not_found")

    def health(self):
        self.machine()
        self.reply(204)

    def start(self):
        request = json.loads(self.body[5:])
        basic = self.headers["Authorization"]
        user = base64.b64decode(basic.split()[1]).decode().rstrip(":") if basic else "user"
        process = self.machine().spawn(request["process"], user=user, stdin=request.get("stdin"))
        if deadline := self.headers["Connect-Timeout-Ms"]:
            process.machine.command_deadlines.append(int(deadline) / 1000)
            threading.Timer(int(deadline) / 1000, process.child.kill).start()
        events = process.listen()
        start_thread(process.run)
        self.stream(process, events)

    def connect(self):
        process = self.process(json.loads(self.body[5:]))
        self.stream(process, process.listen())

    def stream(self, process, events):
        account, number = process.machine.account, process.machine.attachments
        self.close_connection = True
        self.send_response(200)
        self.send_header("Content-Type", "application/connect+json")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        event, count = {"start": {"pid": process.child.pid}}, 0
        with suppress(OSError):
            while events in process.listeners and not 0 < account.cut_after < count:
                if number <= account.stall_below:
                    time.sleep(0.1)
                    continue
                if account.swallow and "data" in event:
                    account.swallow -= 1
                else:
                    self.send_message(0, {"event": event})
                if "end" in event:
                    self.send_message(2, {})
                    self.wfile.write(b"0\r\n\r\n")
                    break
                try:
                    event, count = events.get(timeout=50), count + 1
                except queue.Empty:
                    event = {"keepalive": {}}
        with suppress(ValueError):
            process.listeners.remove(events)

    def send_message(self, flag, content):
        body = json.dumps(content).encode()
        self.wfile.write(b"%x\r\n%b%b\r\n" % (5 + len(body), struct.pack(">BI", flag, len(body)), body))

    def send_input(self):
        request = json.loads(self.body)
        process, data = self.process(request), base64.b64decode(request["input"]["stdin"])
        faults = process.machine.account.input_faults
        fault = faults.pop(0) if faults else None
        try:
            process.write({"lost": b"", "half": data[: len(data) // 2]}.get(fault, data))
        except (OSError, ValueError) as error:
            raise Refusal(500, f"error writing to stdin: {error}", "internal") from None
        if fault:
            self.close_connection = True
        else:
            self.reply(200, {})

    def send_signal(self):
        request = json.loads(self.body)
        self.process(request).child.send_signal(getattr(signal, request["signal"].removeprefix("SIGNAL_")))
        self.reply(200, {})

    # For tests

    def configure(self):
        vars(self.account()).update(json.loads(self.body))
        self.reply(204)

    def cut_streams(self):
        for machine in self.machines():
            machine.cut_streams()
        self.reply(204)

    def state(self):
        account = {name: value for name, value in vars(self.account()).items() if name != "lock"}
        shown = ("id", "request", "ended_by", "attachments", "command_deadlines")
        sandboxes = [{name: getattr(machine, name) for name in shown} for machine in self.machines()]
        self.reply(200, account | {"sandboxes": sandboxes, "limits_memory": limits_memory()})

    def lifeline(self):
        """The container ends with this connection, and so with the tests, however they end."""
        signal.alarm(0)
        self.reply(204)
        with suppress(OSError):
            self.rfile.read()
        os._exit(0)


ROUTES = {
    "POST /v2/sandboxes": Handler.create,
    r"GET /sandboxes/(\w+)": Handler.info,
    r"POST /sandboxes/(\w+)/timeout": Handler.renew,
    r"DELETE /sandboxes/(\w+)": Handler.kill,
    "GET /health": Handler.health,
    "POST /process.Process/Start": Handler.start,
    "POST /process.Process/Connect": Handler.connect,
    "POST /process.Process/SendInput": Handler.send_input,
    "POST /process.Process/SendSignal": Handler.send_signal,
    "POST /test/configure": Handler.configure,
    "POST /test/cut-streams": Handler.cut_streams,
    "GET /test/state": Handler.state,
    "GET /test/lifeline": Handler.lifeline,
}


def summary(machine):
    return {
        "templateID": machine.request["templateID"],
        "sandboxID": machine.id,
        "clientID": "stand-in",
        "envdVersion": "0.6.13",
        "envdAccessToken": machine.token,
    }


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("", port), Handler)
        self.accounts = defaultdict(Account)
        self.machines = {}


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
    signal.alarm(60)  # for tests that die before they take hold of the lifeline
    # Linux counts a user's processes across containers, so the id is one that no other is likely to use.
    subprocess.run(
        ["useradd", "--create-home", f"--uid={random.randrange(10_000, 60_000)}", "user"], check=True
    )
    # E2B gives that account sudo with no password. The image has no sudo, so a setuid program takes its place.
    subprocess.run(["install", "--mode=4755", "/usr/bin/env", "/usr/bin/sudo"], check=True)
    subprocess.run(["mount", "-o", "remount,bind,rw", MEMORY_GROUPS], check=False)  # see `limits_memory`
    server = Server(int(sys.argv[1]))
    print("listening", flush=True)
    server.serve_forever()
