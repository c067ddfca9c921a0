"""A cgroup from the user's systemd, for a machine on which we may not make one ourselves.

A scope is a group that systemd makes for a running process. So its limits are set from within, by a script that
goes on to start the sandbox only if it reads each of them back.
"""

import os
import secrets
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from shlex import join, quote

ROOT = Path("/sys/fs/cgroup")
SLICE = "app.slice"
#: How `systemd-run` finds the user's systemd.
BUS = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")

# A group that hands controllers down can hold no process, so the script moves first.
ENTER = """\
set -e
unset INVOCATION_ID {bus}
cd {scope}
command -p mkdir -p limits/sandbox
echo $$ >limits/sandbox/cgroup.procs
echo {controllers} >cgroup.subtree_control
limit() {{
    [ "$1" != memory.swap.max ] || [ -e "limits/$1" ] || return 0
    echo "$2" >"limits/$1" && read -r found <"limits/$1" && [ "$found" = "$2" ] && return
    echo "The cgroup $PWD did not take $1=$2." >&2
    exit 1
}}
{limits}
cd /; unset OLDPWD
exec {command}
"""


@dataclass
class Scope:
    """A scope to be made in `parent`. `values` has the limits, by the name of their file."""

    parent: Path
    values: dict[str, object] = field(default_factory=dict)
    name: str = field(default_factory=lambda: f"roundpen-{secrets.token_hex(6)}.scope")

    @property
    def group(self) -> Path:
        """The group that has the limits. systemd removes it, with the scope, when its last process ends."""
        return self.parent / self.name / "limits"

    def run(self, command: list[str], folder: Path) -> list[str]:
        """A command that runs `command` within the limits."""
        script = ENTER.format(
            bus=join(BUS),
            scope=quote(str(self.group.parent)),
            controllers=join(sorted({f"+{name.partition('.')[0]}" for name in self.values})),
            limits="\n".join(join(["limit", name, str(value)]) for name, value in self.values.items()),
            command=join(command),
        )
        (folder / "scope.sh").write_bytes(os.fsencode(script))  # systemd would expand a $ in an argument
        bus = [f"{name}={os.environ[name]}" for name in BUS if name in os.environ]
        options = ["--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes", f"--slice={SLICE}"]
        program = shutil.which("systemd-run") or "systemd-run"
        # Full paths, since this runs with the sandbox's PATH, which on the host starts in the shared /tmp.
        shell = ["/bin/sh", str(folder / "scope.sh")]
        return ["/usr/bin/env", *bus, program, *options, f"--unit={self.name}", *shell]

    def works(self) -> bool:
        with tempfile.TemporaryDirectory(prefix="roundpen-") as folder:
            command = self.run(["true"], Path(folder))
            try:
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
            except subprocess.SubprocessError:
                return False
        return True


def find_slice(memberships: str) -> Path | None:
    """Where the user's systemd puts scopes. None for a service or a cluster's job, whose limits a scope would leave."""
    user = f"user.slice/user-{os.getuid()}.slice"
    if not any(line.startswith(f"0::/{user}/") for line in memberships.splitlines()):
        return None
    manager = ROOT / user / f"user@{os.getuid()}.service"
    return manager / SLICE if manager.is_dir() else None
