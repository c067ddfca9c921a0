"""The bubblewrap command line, and what to say when it does not work."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from roundpen.backends.local.interpreter import Interpreter
from roundpen.guest.tree import is_within

WORKSPACE = "/workspace"
UID = "1000"

# Listed one by one: under root, a read-only view of / or /etc would still show secrets and sockets.
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
SETTINGS = (
    "alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime os-release mime.types fonts matplotlibrc "
    "python3* java-* R ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates pki/tls/certs pki/ca-trust "
    "protocols services"
)
NAME_SERVICE = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf")
OWN_SETTINGS = {
    "passwd": f"agent:x:{UID}:{UID}::/tmp:/bin/sh\n",
    "group": f"agent:x:{UID}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
#: For a new mount namespace. A sandbox cannot make a device read-only, but it keeps one so that already is.
PROTECT_DEVICES = ("/bin/sh", "-c", 'command -p mount -o remount,bind,ro /dev && exec "$@"', "sh")
INSTALL = {
    "apt-get": "sudo apt-get install bubblewrap",
    "dnf": "sudo dnf install bubblewrap",
    "pacman": "sudo pacman -S bubblewrap",
    "zypper": "sudo zypper install bubblewrap",
    "apk": "sudo apk add bubblewrap",
}


def isolate(
    folder: Path, python: Interpreter, mounts: Mapping[str, Path], *, network: bool, spare_memory: bool
) -> list[str]:
    """What to put before a command so that it runs isolated. `folder` holds all that it can write."""
    command = [*_namespaces(), *(["--share-net"] if network else []), *_system()]
    for name, inside in (("tmp", "/tmp"), ("workspace", WORKSPACE)):
        (folder / name).mkdir(exist_ok=True)
        command += ["--bind", str(folder / name), inside]
    if spare_memory:  # files in /dev would be memory that no kill gives back
        (folder / "shm").mkdir()
        command += ["--bind", str(folder / "shm"), "/dev/shm", "--remount-ro", "/dev"]
    for name, text in OWN_SETTINGS.items():
        (folder / name).write_text(text)
        command += ["--ro-bind", str(folder / name), f"/etc/{name}"]
    settings = [path for name in SETTINGS.split() for path in glob.glob(f"/etc/{name}")]
    shown = [path for path in python.paths() if not any(is_within(path, system) for system in SYSTEM)]
    # Elsewhere the folders above a mount are read-only as part of /.
    in_tmp = sorted({prefix for prefix in python.prefixes if prefix.startswith("/tmp/")})
    command += [word for prefix in in_tmp for word in ("--tmpfs", prefix)]
    for path in (*settings, *(NAME_SERVICE if network else ()), *shown):
        command += ["--ro-bind-try", path, path]
    for link in python.links():
        if not any(is_within(link, path) for path in (*SYSTEM, *settings, *shown)):
            command += ["--symlink", os.path.realpath(link), link]
    for inside, host in mounts.items():
        command += ["--ro-bind", str(host), inside]
    command += [word for path in (*in_tmp, "/") for word in ("--remount-ro", path)]
    return [*command, "--chdir", "/", "--"]


def local_problem() -> str | None:
    """Why there is no isolation on this machine and what to do about it, or None if there is."""
    if problem := missing_bubblewrap():
        return problem
    trial = subprocess.run(
        [*_namespaces(), *_system(), "/bin/sh", "-c", ":"], capture_output=True, timeout=60
    )
    return explain(trial.stderr.decode(errors="replace").strip()) if trial.returncode else None


def missing_bubblewrap() -> str | None:
    if sys.platform != "linux":
        return "The local sandbox needs Linux. Use Docker here: --sandbox docker, or DockerCodeExecToolProvider()."
    if shutil.which("bwrap"):
        return None
    command = next((line for manager, line in INSTALL.items() if shutil.which(manager)), INSTALL["apt-get"])
    return f"Local isolation needs bubblewrap, which is not installed. Install it: {command}"


def explain(failure: str) -> str:
    """Add the likely cause to a complaint about namespaces."""
    if not any(word in failure for word in ("namespace", "uid map", "RTM_NEWADDR", "unshare", "mount proc")):
        return failure
    if _sysctl("kernel/apparmor_restrict_unprivileged_userns") == "1":
        cause = (
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Give bwrap an AppArmor profile that "
            "allows them, or run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"
        )
    elif _sysctl("kernel/unprivileged_userns_clone") == "0":
        cause = "User namespaces are turned off. Run: sudo sysctl -w kernel.unprivileged_userns_clone=1"
    elif _sysctl("user/max_user_namespaces") == "0":
        cause = "User namespaces are turned off. Run: sudo sysctl -w user.max_user_namespaces=15000"
    else:
        cause = "User namespaces are not allowed here, as in most containers. Use the Docker or E2B backend."
    return f"{failure}\n{cause}"


def _namespaces() -> list[str]:
    program = shutil.which("bwrap") or "bwrap"
    command = [
        program,
        *_no_nesting(program),
        *("--unshare-all", "--unshare-user", "--uid", UID, "--gid", UID, "--hostname", "sandbox"),
        *("--cap-drop", "ALL", "--new-session", "--as-pid-1", "--die-with-parent"),
        *("--proc", "/proc", "--dev", "/dev"),
    ]
    if os.geteuid() != 0:
        return command
    # Even without capabilities, root's processes own /proc/sys and the host's device nodes.
    unshare = [shutil.which("unshare") or "unshare", "--map-root-user", "--mount"]
    return [*unshare, *PROTECT_DEVICES, *command, "--remount-ro", "/proc"]


@cache
def _no_nesting(program: str) -> tuple[str, ...]:
    """In a user namespace of its own, code could mount the cgroups that its user owns. bubblewrap 0.8 forbids it."""
    usage = subprocess.run([program, "--help"], capture_output=True, timeout=60).stdout
    return ("--disable-userns",) if b"--disable-userns" in usage else ()


def _system() -> list[str]:
    command = []
    for path in SYSTEM:
        command += (
            ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
        )
    return command


def _sysctl(name: str) -> str:
    path = Path("/proc/sys", name)
    return path.read_text().strip() if path.exists() else ""
