"""Changes a resolved config so that it keeps to a network policy, and so that many copies of it can run at once."""

from copy import deepcopy

from roundpen.backends.docker.compose.program import Config
from roundpen.core.errors import SetupError

#: An internal network still reaches the host at its gateway, unless the host has no address on it.
OFFLINE_NETWORK = {
    "internal": True,
    "enable_ipv6": False,
    "driver_opts": {"com.docker.network.bridge.inhibit_ipv4": "true"},
}
#: The older key of each limit. Compose refuses a service that has both kinds.
OLD_LIMITS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}


def confine(config: Config, *, offline: bool) -> Config:
    """Return a config whose services share nothing with another copy, and if `offline` reach only each other."""
    config = deepcopy(config)
    config.pop("name", None)
    for kind in ("networks", "volumes", "secrets", "configs"):
        for resource in config.get(kind, {}).values():
            if not resource.get("external"):
                resource.pop("name", None)
    for service in config["services"].values():
        _unshare(service)
    if offline:
        _take_offline(config)
    return config


def limits_of(service: Config) -> Config:
    """Return the table of a service's limits, for changing them."""
    limits: Config = service.setdefault("deploy", {}).setdefault("resources", {}).setdefault("limits", {})
    limits.update({new: service.pop(old) for new, old in OLD_LIMITS.items() if old in service})
    return limits


def host_names(config: Config) -> list[str]:
    """Return the names by which the services reach each other."""
    names = set(config["services"])
    for service in config["services"].values():
        names.update(link.rpartition(":")[2] for link in service.get("links", ()))
        names.update(filter(None, [service.get("hostname")]))
        for network in filter(None, service.get("networks", {}).values()):
            names.update(network.get("aliases", ()))
    return sorted(names)


def _unshare(service: Config) -> None:
    """A port of the host or a container's name can be had only once. The name stays as one on its networks."""
    for key in ("ports", "logging", "profiles", "env_file", "label_file"):
        service.pop(key, None)
    if name := service.pop("container_name", None):
        for key, network in service.get("networks", {}).items():
            service["networks"][key] = {
                **(network or {}),
                "aliases": [*(network or {}).get("aliases", ()), name],
            }
    environment = service.get("environment", {})
    service["environment"] = {key: value for key, value in environment.items() if value is not None}


def _take_offline(config: Config) -> None:
    advice = 'would get round the task\'s network_mode. Take it out, or set network_mode = "public".'
    for name, network in config.get("networks", {}).items():
        if network.get("external") or network.get("driver", "bridge") != "bridge":
            raise SetupError(f"The Compose network {name}, which is external or no bridge, {advice}")
        network.update(OFFLINE_NETWORK)
    for name, service in config["services"].items():
        if not (mode := service.get("network_mode")):
            # Some engines would pass the queries that they cannot answer to the host.
            service["dns"] = ["127.0.0.1"]
        elif mode != "none" and not mode.startswith("service:"):
            raise SetupError(f"The service {name} has `network_mode: {mode}`, which {advice}")
