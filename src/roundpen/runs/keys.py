"""Finding the keys that a user has given to a command, and taking them out of the files that it left."""

import json
import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path

from roundpen.runs.bundle import ARTIFACTS, MANIFEST, sha256_of
from roundpen.runs.redaction import KEY_MARK, SHORTEST_KEY, Redactor
from roundpen.runs.writer import replace_file

# Any other "key" that is set to one plain word, as in `--sort-key timestamp`, is no secret.
_OTHER_KEY = r"[_?&-]key(?!\W+(?-i:[a-z_]{1,15})(?![\w.-]))"
_SECRET_NAME = rf"(?:api[_-]?key|{_OTHER_KEY}|token|secret|password|passwd|credentials?|authorization)"
_VALUE = r"""([^\s"'`;&|<>(),{}\\]+)"""
#: The places where a command holds a key: after a name that says so, in a URL, or with a provider's prefix.
_PLACES = [
    re.compile(rf"""{_SECRET_NAME}\\?["']?(?:=|:(?!-) *)\\?["']?(?:(?:bearer|basic) +)?{_VALUE}""", re.I),
    re.compile(rf"""(?<!\S)-[\w-]*?{_SECRET_NAME} +["']?(?!-){_VALUE}""", re.I),
    re.compile(r"://[^/@\s:]*:([^/@\s]+)@"),
    re.compile(r"(?<![\w-])((?:sk-|hf_|gsk_|xai-|gh[opsu]_|github_pat_|AIza)(?=[a-z_-]*[A-Z\d])[\w-]{12,})"),
]
#: Ten or more letters and digits in a row, with a digit among them. Words, paths and model names have none.
_RANDOM = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*\d)[A-Za-z\d]{10}")


def keys_in_command(command: str) -> set[str]:
    """The keys that are written out in a shell command. A reference such as `$MY_KEY` is not one."""
    found = {value for place in _PLACES for value in place.findall(command)}
    return {
        value for value in found if len(value) >= SHORTEST_KEY and not value.startswith(("$", "/", "~", "."))
    }


def keys_in_variables(variables: Mapping[str, str]) -> set[str]:
    """The values that are named like keys or look like keys, and the keys within the others."""
    keys = set()
    for name, value in variables.items():
        is_key = _is_named_like_a_key(name) or _RANDOM.search(value)
        is_place = value.startswith(("/", "~", "./")) or "://" in value
        keys |= {value.strip()} if is_key and not is_place else keys_in_command(value)
    return {key for key in keys if len(key) >= SHORTEST_KEY}


def keys_on_host() -> set[str]:
    """The keys in this machine's variables. A shell puts them into a command that is typed in double quotes."""
    return keys_in_variables(
        {name: value for name, value in os.environ.items() if _is_named_like_a_key(name)}
    )


def mask_keys(command: str) -> str:
    """A shell command with `[key]` in the place of each key in it."""
    for key in sorted({*keys_in_command(command), *keys_on_host()}, key=len, reverse=True):
        command = command.replace(key, KEY_MARK)
    return command


def remove_keys(folder: Path, redactor: Redactor) -> list[str]:
    """Put `[key]` in the place of the redactor's keys in a trial's files. Returns a warning if any file changed."""
    if not redactor.keys:
        return []
    pattern = re.compile(b"|".join(map(re.escape, sorted(redactor.keys, key=len, reverse=True))))
    paths = [Path(place, name) for place, _, names in os.walk(folder) for name in names]
    changed = [path for path in paths if path.is_file() and not path.is_symlink() and _rewrite(path, pattern)]
    if not changed:
        return []
    for bundle in (folder, *folder.glob("steps/*")):
        _update_manifest(bundle, changed, redactor)
    names = ", ".join(sorted(redactor.without_keys(str(path.relative_to(folder))) for path in changed)[:5])
    return [f"After grading, a key was replaced by {KEY_MARK} in {names}."]


def _is_named_like_a_key(name: str) -> bool:
    return bool(re.search(rf"{_SECRET_NAME}(_?\d+)?$", f"_{name}", re.I))


def _rewrite(path: Path, pattern: re.Pattern[bytes]) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not pattern.search(content):
            return False
        replace_file(path, pattern.sub(KEY_MARK.encode(), content))
    return True


def _update_manifest(bundle: Path, changed: list[Path], redactor: Redactor) -> None:
    outputs = {
        redactor.without_keys(path.relative_to(bundle / ARTIFACTS).as_posix()): path
        for path in changed
        if path.is_relative_to(bundle / ARTIFACTS)
    }
    if outputs and (bundle / MANIFEST).is_file():
        manifest = json.loads((bundle / MANIFEST).read_bytes())
        for output in manifest["outputs"]:
            if path := outputs.get(output["path"]):
                output.update(size=path.stat().st_size, sha256=sha256_of(path))
        replace_file(bundle / MANIFEST, redactor.encode(manifest, indent=2))
