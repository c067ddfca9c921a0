"""What Harbor adds to a task's Compose file, which is only a fragment: the service `main`, variables and limits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from roundpen.backends.docker.compose.config import resolve
from roundpen.backends.docker.compose.confine import confine, limits_of
from roundpen.backends.docker.compose.consent import Consent
from roundpen.backends.docker.compose.program import Config
from roundpen.backends.docker.compose.project import IDLE
from roundpen.backends.docker.images import ContainerImage
from roundpen.backends.docker.provider import CPU_PERIOD, cpu_quota
from roundpen.bench.tasks.harbor.config import MAIN, MAX_PROCESSES, Environment, Network
from roundpen.core.errors import SetupError

COMPOSE_FILE = "docker-compose.yaml"
MAIN_IMAGE = "roundpen-main"
#: Harbor mounts these from the host, and gives both paths in variables. Here a volume stands in for the host's.
LOG_FOLDERS = {"VERIFIER_LOGS": "/logs/verifier", "AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts"}


def read_compose(
    folder: Path, environment: Environment, env: Mapping[str, str], network: Network, consent: Consent
) -> Config:
    """Return the whole config for the Compose file in `folder`, or raise `SetupError`. It blocks."""
    volumes = {f"roundpen-{name.lower()}": path for name, path in LOG_FOLDERS.items()}
    main: Config = {"image": environment.docker_image or MAIN_IMAGE, "command": IDLE}
    if not environment.docker_image and (folder / "Dockerfile").is_file():
        main["build"] = {"context": str(folder)}
    variables = {
        **env,
        "MAIN_IMAGE_NAME": main["image"],
        "PREBUILT_IMAGE_NAME": main["image"],
        "CONTEXT_DIR": str(folder),
        "CPUS": str(environment.cpus or 0),
        "MEMORY": f"{environment.memory_mb or 0}M",
        **{f"ENV_{name}_PATH": path for name, path in LOG_FOLDERS.items()},
        **{f"HOST_{name}_PATH": volume for name, volume in zip(LOG_FOLDERS, volumes, strict=True)},
    }
    base = {"services": {MAIN: main}, "volumes": dict.fromkeys(volumes)}
    config = confine(resolve(folder / COMPOSE_FILE, base, variables, consent), offline=network != "open")
    main = config["services"].get(MAIN, {})
    if main.get("image") == environment.docker_image:
        main.pop("build", None)
    if not main or (main.get("image") == MAIN_IMAGE and "build" not in main):
        raise SetupError("Its service `main` has no image. Add a Dockerfile, a docker_image or an `image`.")
    _share_logs(config, volumes)
    _limit(config, environment)
    return config


def as_configured(image: ContainerImage, service: Config) -> ContainerImage:
    """Return an image with the user, folder, entrypoint and command that a service gives it."""
    entrypoint, command = service.get("entrypoint"), service.get("command")
    if command is None:
        command = image.command if entrypoint is None else ()
    return replace(
        image,
        user=service.get("user") or image.user,
        workdir=service.get("working_dir") or image.workdir,
        entrypoint=image.entrypoint if entrypoint is None else entrypoint,
        command=command,
    )


def _share_logs(config: Config, volumes: Mapping[str, str]) -> None:
    """Give `main` each log folder that another service mounts."""
    used = {
        each.get("source") for service in config["services"].values() for each in service.get("volumes", ())
    }
    mounts = config["services"][MAIN].setdefault("volumes", [])
    for volume, path in volumes.items():
        if volume in used and path not in {each["target"] for each in mounts}:
            mounts.append({"type": "volume", "source": volume, "target": path})


def _limit(config: Config, environment: Environment) -> None:
    """Give `main` the limits of task.toml, where the file sets none of its own."""
    for service in config["services"].values():
        limits_of(service).setdefault("pids", MAX_PROCESSES)
    limits = limits_of(main := config["services"][MAIN])
    if environment.cpus and not (limits.get("cpus") or main.get("cpu_quota")):
        # As a quota, since `cpus` is refused above the engine's number of cores.
        main.update(cpu_period=CPU_PERIOD, cpu_quota=cpu_quota(environment.cpus))
    if environment.memory_mb:
        limits.setdefault("memory", f"{environment.memory_mb}M")
    if "memory" in limits:
        main.setdefault("memswap_limit", limits["memory"])
    if environment.gpus:
        gpus = {"capabilities": ["gpu"], "count": environment.gpus}
        main["deploy"]["resources"].setdefault("reservations", {}).setdefault("devices", [gpus])
