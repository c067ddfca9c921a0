"""The stand-in's sandboxes: namespaces with their own files, processes and ports. Runs in its container.

Commands behave as under envd, E2B's daemon: output is dropped while nobody is attached, and waits for each
attachment in turn. A deadline or a signal reaches one PID only, and the end is reported once both output pipes have
closed. A machine's memory is limited in a cgroup below the top one.
"""

import base64
import ctypes
import fcntl
import os
import pwd
import queue
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

CLONE_NEWPID = 0x20000000
SIOCSIFFLAGS = 0x8914
BUFFERED_EVENTS = 8  # what a connection holds before its writer has to wait
MEMORY_GROUPS = Path("/sys/fs/cgroup/memory")  # the container's own group, with cgroup v1

TEMPLATES = {
    "base": None,
    "no-python": "rm /usr/bin/python3",
    "with-venv": "python3 -m venv --without-pip /opt/venv",
}

# An overlay gives each sandbox a root of its own. Its upper layer is memory, which goes with the namespace.
BOOT = """
set -e
mount -t tmpfs layers /mnt
mkdir /mnt/upper /mnt/work /mnt/root
mount -t overlay -o lowerdir=/,upperdir=/mnt/upper,workdir=/mnt/work root /mnt/root
mount --rbind /dev /mnt/root/dev
mount -t tmpfs shm /mnt/root/dev/shm
mount -t proc proc /mnt/root/proc
mount --rbind /sys /mnt/root/sys
exec "$@"
"""


def start_thread(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def limits_memory():
    return os.access(MEMORY_GROUPS, os.W_OK)


class Machine:
    def __init__(self, request, account):
        self.id = "i" + os.urandom(10).hex()
        self.token = os.urandom(16).hex()
        self.request = request
        self.account = account
        self.processes = {}
        self.attachments = 0
        self.command_deadlines = []
        self.ended_by = None
        self.join_group = self.make_group() if "memoryMB" in request and limits_memory() else []
        self.renew(request["timeout"])
        namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]
        self.holder = subprocess.Popen(
            [*namespaces, "sh", "-c", BOOT, "boot", sys.executable, "-I", "-S", __file__],
            stdout=subprocess.PIPE,
        )
        with self.holder.stdout as ready:
            self.init = int(ready.readline())
        if build := TEMPLATES[request["templateID"]]:
            self.spawn({"cmd": "sh", "args": ["-c", build]}, user="root", stdin=False).run()
        start_thread(self.expire)

    def make_group(self):
        """Return the prefix that puts a command in it. envd keeps an eighth of the memory back, up to 128 MB."""
        group, size = MEMORY_GROUPS / self.id / "user", self.request["memoryMB"]
        group.mkdir(parents=True)
        (group / "memory.limit_in_bytes").write_text(f"{size - min(size // 8, 128)}M")
        (group / "memory.swappiness").write_text("0")
        return ["sh", "-c", f'echo 0 >{group}/cgroup.procs && exec "$@"', "join"]

    def renew(self, seconds):
        self.deadline = time.monotonic() + seconds

    def expire(self):
        while not self.ended_by:
            time.sleep(0.1)
            if time.monotonic() > self.deadline:
                self.kill("expiry")

    def kill(self, reason):
        if not self.ended_by:
            self.ended_by = reason
            self.cut_streams()
            self.holder.kill()
            self.holder.wait()

    def cut_streams(self):
        for process in list(self.processes.values()):
            process.cut_streams()

    def spawn(self, config, *, user, stdin):
        account = pwd.getpwnam(user)
        enter = ["nsenter", f"--target={self.init}", "--mount", "--net", "--root", "--wd"]
        become = [f"--setuid={account.pw_uid}", f"--setgid={account.pw_gid}"]
        command = [
            "env",
            "--chdir",
            config.get("cwd") or account.pw_dir,
            config["cmd"],
            *config.get("args", []),
        ]
        env = {"PATH": os.environ["PATH"], "HOME": account.pw_dir, "USER": user, "LOGNAME": user}
        env |= self.request.get("envVars", {}) | config.get("envs", {})
        # Left to nsenter, entering the PID namespace would put a second process between us and the command.
        put_children_in(self.init)
        try:
            child = subprocess.Popen(
                [*self.join_group, *enter, *become, *command],
                env=env,
                stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        finally:
            put_children_in(os.getpid())
        self.processes[child.pid] = Process(child, self)
        return self.processes[child.pid]


class Process:
    def __init__(self, child, machine):
        self.child = child
        self.machine = machine
        self.listeners = []
        self.input_lock = threading.Lock()

    def listen(self):
        self.machine.attachments += 1
        self.listeners.append(events := queue.Queue(BUFFERED_EVENTS))
        return events

    def publish(self, event):
        for events in list(self.listeners):
            while events in self.listeners:
                with suppress(queue.Full):
                    events.put(event, timeout=0.05)
                    break

    def cut_streams(self):
        listeners, self.listeners = self.listeners, []
        for events in listeners:
            with suppress(queue.Full):
                events.put_nowait(None)

    def write(self, data):
        with self.input_lock:
            self.child.stdin.write(data)
            self.child.stdin.flush()

    def run(self):
        for pump in [start_thread(self.pump, "stdout"), start_thread(self.pump, "stderr")]:
            pump.join()
        status = self.child.wait()
        del self.machine.processes[self.child.pid]
        end = {"exited": status >= 0, "status": f"exit status {status}", "exitCode": max(status, -1)}
        self.publish({"end": {name: value for name, value in end.items() if value}})
        if self.child.stdin:
            with suppress(OSError):
                self.child.stdin.close()

    def pump(self, name):
        with getattr(self.child, name) as pipe:
            while data := os.read(pipe.fileno(), 32 * 1024):
                self.publish({"data": {name: base64.b64encode(data).decode()}})


def put_children_in(pid):
    """Have this thread's children start in the PID namespace of that process."""
    with open(f"/proc/{pid}/ns/pid") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWPID):
            raise OSError(ctypes.get_errno(), "setns")


def init():
    """Be a sandbox's PID 1."""
    outer_pid = os.readlink("/proc/self")
    os.chroot("/mnt/root")
    os.chdir("/")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", 1))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(outer_pid, flush=True)
    signal.pause()


if __name__ == "__main__":
    init()
