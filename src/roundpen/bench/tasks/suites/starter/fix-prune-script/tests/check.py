import os
import subprocess
import tempfile
from pathlib import Path

OLDEST_FIRST = ["notes.bak.txt", "setback", "-f.bak", "z old.bak", "m.bak", "a new.bak", "k.bak"]


def prune(folder, keep):
    command = ["bash", "/app/prune.sh", folder, str(keep)]
    return subprocess.run(
        command, user="user", group="user", extra_groups=[], cwd="/tmp", timeout=20
    ).returncode


folder = Path(tempfile.mkdtemp(prefix="my backups "))
folder.chmod(0o777)
for age, name in enumerate(OLDEST_FIRST):
    (folder / name).touch()
    os.utime(folder / name, (1e9 + age * 60,) * 2)
assert prune(folder / "missing", 1) == 2
for keep, left in ((9, OLDEST_FIRST[2:]), (2, OLDEST_FIRST[-2:]), (0, []), (1, [])):
    assert prune(folder, keep) == 0
    assert {*os.listdir(folder)} == {*OLDEST_FIRST[:2], *left}, f"keeping {keep} left {os.listdir(folder)}"
