"""What a Compose file may ask for without the user's consent: whatever stays within its own containers and files.

The keys are listed, so one that a later Compose adds needs consent until it is listed too.
"""

import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from roundpen.backends.docker.compose.program import Config
from roundpen.backends.docker.compose.references import referenced_files
from roundpen.core.errors import SetupError
from roundpen.core.text import printable

#: The word for consent to mount the task's own files so that a trial can change them.
WRITABLE = "writable"
#: confine.py takes out `container_name`, `logging` and `ports`.
SERVICE_KEYS = {
    *("attach", "build", "cap_drop", "command", "configs", "container_name", "cpu_period"),
    *("cpu_quota", "cpu_shares", "cpus", "cpuset", "depends_on", "deploy", "dns", "dns_opt", "dns_search"),
    *("domainname", "entrypoint", "env_file", "environment", "expose", "extra_hosts", "group_add"),
    *("healthcheck", "hostname", "image", "init", "label_file", "labels", "links", "logging", "mac_address"),
    *("mem_limit", "mem_reservation", "memswap_limit", "networks", "pids_limit", "platform", "ports"),
    *("profiles", "pull_policy", "read_only", "restart", "scale", "secrets", "shm_size", "stdin_open"),
    *("stop_grace_period", "stop_signal", "sysctls", "tmpfs", "tty", "ulimits", "user", "volumes"),
    "working_dir",
}
#: The keys that need no consent if each of their values matches this pattern.
SERVICE_VALUES = {
    "network_mode": "service:.+|none|bridge",
    "pid": "service:.+",
    "ipc": "service:.+|none|private|shareable",
    "cgroup": "private",
    "security_opt": "no-new-privileges([:=].+)?",
}
#: The keys of each network, volume, secret and config at the top of a file.
RESOURCE_KEYS = {
    "networks": {"name", "labels", "internal", "attachable", "enable_ipv4", "enable_ipv6"},
    "volumes": {"name", "labels"},
    "secrets": {"name", "labels", "file", "environment"},
    "configs": {"name", "labels", "file", "environment", "content"},
}
USUAL_DRIVERS = {"networks": "bridge", "volumes": "local"}

#: A key or a host path that needs consent, and the part of the file that asks for it.
Request = tuple[str, str]


@dataclass(frozen=True)
class Consent:
    """What a file may use: its `own` folders, the host's `variables`, and the keys and host paths in `allowed`."""

    own: Sequence[Path]
    variables: Collection[str] = ()
    allowed: Collection[str] = ()

    def check_files(self, file: Path) -> None:
        """Check the files that Compose will read. They leave no trace in the resolved config."""
        for key, path in referenced_files(file):
            self._refuse(self._path(path, key) if path else [(key, "it names no plain path of a file")])

    def check_variables(self, names: Iterable[str]) -> None:
        if lacking := sorted({*names} - {*self.variables}):
            flags = " ".join(f"--allow-env {name}" for name in lacking)
            message = f"Its Compose file reads {', '.join(lacking)} from the host. To let it, pass {flags}."
            raise SetupError(printable(message))

    def check_config(self, config: Config) -> None:
        requests = [
            (key, "the top of the file") for key in _keys(config) - {"name", "services", *RESOURCE_KEYS}
        ]
        variables: list[str] = []
        for name, service in config["services"].items():
            requests += self._service(service, f"the service {name}")
            variables += [each for each, value in service.get("environment", {}).items() if value is None]
        for kind, known in RESOURCE_KEYS.items():
            for name, resource in config.get(kind, {}).items():
                where = f"{kind}.{name}"
                usual = {"driver"} if resource.get("driver") == USUAL_DRIVERS.get(kind) else set()
                requests += [(f"{kind}.{key}", where) for key in _keys(resource) - known - usual]
                requests += self._path(resource["file"], where) if "file" in resource else ()
                variables += filter(None, [resource.get("environment")])
        self._refuse(requests)
        self.check_variables(variables)

    def _service(self, service: Config, where: str) -> Iterator[Request]:
        for key in _keys(service) - SERVICE_KEYS - {"volumes_from"}:
            values = service[key] if isinstance(service[key], list) else [service[key]]
            if not (
                key in SERVICE_VALUES and all(re.fullmatch(SERVICE_VALUES[key], each) for each in values)
            ):
                yield key, where
        if any(each.startswith("container:") for each in service.get("volumes_from", ())):
            yield "volumes_from", where
        if service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
            yield "devices", where
        if build := service.get("build"):
            dockerfile = os.path.join(build["context"], build.get("dockerfile", ""))
            yield from self._path(build["context"], where) or self._path(dockerfile, where)
            if build.get("network", "none") not in ("none", "default"):
                yield "build.network", where
        for volume in service.get("volumes", ()):
            if volume["type"] == "bind":
                yield from self._path(volume["source"], where)
                if not volume.get("read_only") and _is_within(volume["source"], self.own):
                    yield WRITABLE, f"{where} mounts the task's own {Path(volume['source']).name} without :ro"
            elif volume["type"] not in ("volume", "tmpfs"):
                yield f"volumes.{volume['type']}", where

    def _path(self, path: str, where: str) -> list[Request]:
        granted = [os.path.realpath(os.path.expanduser(each)) for each in self.allowed if os.sep in each]
        # Compose takes ".." out of some paths before a link is followed, and out of others afterwards.
        places = {os.path.realpath(path), os.path.realpath(os.path.normpath(path))}
        return [(each, where) for each in places if not _is_within(each, [*self.own, *granted])]

    def _refuse(self, requests: Iterable[Request]) -> None:
        if lacking := {word: where for word, where in sorted(requests) if word not in self.allowed}:
            asked = ", ".join(f"{word} ({where})" for word, where in lacking.items())
            flags = " ".join(f"--allow-compose {shlex.quote(word)}" for word in lacking)
            message = f"Its Compose file reaches the host through {asked}. If you trust it, pass {flags}."
            raise SetupError(printable(message))


def _keys(table: Config) -> set[str]:
    """The keys that ask for something. Those that start with "x-" are the author's notes."""
    return {key for key, value in table.items() if value and not key.startswith("x-")}


def _is_within(path: str, folders: Iterable[str | Path]) -> bool:
    return any(Path(os.path.realpath(path)).is_relative_to(each) for each in folders)
