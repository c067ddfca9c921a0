"""A task's environment as a pod, in a job whose sandbox is Kubernetes."""

from collections.abc import Mapping
from dataclasses import replace

from roundpen.backends.description import settings_of
from roundpen.backends.kubernetes.provider import KubernetesCodeExecToolProvider
from roundpen.bench.tasks.harbor.config import MAX_PROCESSES, Environment, Network
from roundpen.core.errors import SetupError

#: These say where and when pods run. All other settings are the task's.
CLUSTER_SETTINGS = {"namespace", "context", "runtime_class", "queue_timeout", "start_timeout", "lifetime"}


def pod_for(
    cluster: KubernetesCodeExecToolProvider,
    config: Environment,
    network: Network,
    user: str | None,
    env: Mapping[str, str],
) -> KubernetesCodeExecToolProvider:
    """Raises `SetupError` if the task cannot run in a pod, or if `cluster` has a setting that would be ignored."""
    given = settings_of(cluster)
    if given.get("network") == "none":  # which is the default
        del given["network"]
    if ignored := given.keys() - CLUSTER_SETTINGS:
        raise SetupError(
            f"A Harbor task's pod is as its task.toml says, so the sandbox cannot set {min(ignored)}."
        )
    if not config.docker_image:
        raise SetupError("Kubernetes builds no image. Push one, and name it as docker_image in task.toml.")
    if config.gpus:
        raise SetupError("A task with gpus needs Docker.")
    return replace(
        cluster,
        image=config.docker_image,
        network=network,
        user=user,
        workdir=config.workdir,
        env=env,
        cpus=config.cpus,
        memory_mb=config.memory_mb,
        max_processes=MAX_PROCESSES,
        root_guest=True,
        use_entrypoint=True,
    )
