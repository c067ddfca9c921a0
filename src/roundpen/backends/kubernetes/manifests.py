"""The objects that one sandbox consists of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from roundpen.backends.kubernetes.connector import RECEIVER

Object = dict[str, Any]

SANDBOX, CONNECTOR = "sandbox", "connector"
MANAGER = "app.kubernetes.io/managed-by"
WORKSPACE = "/workspace"
#: With cgroup v2 the kubelet has all of a container killed at its limit. So the limit is this much higher than
#: `memory_mb`, at which the guest ends just the job that is to blame.
MEMORY_MARGIN_MB = 256
CONNECTOR_RESOURCES = {
    "requests": {"cpu": "10m", "memory": "16Mi"},
    "limits": {"cpu": "500m", "memory": "64Mi"},
}
IDLE = "import os, signal; signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); signal.pause()"
#: An empty volume belongs to root, and git refuses a repository that is not its user's.
GIT_SETTINGS = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "safe.directory",
    "GIT_CONFIG_VALUE_0": WORKSPACE,
}


@dataclass(frozen=True, kw_only=True)
class PodSettings:
    """`ids` are the user and group of all that runs in the pod. Without them the guest is root."""

    image: str
    guest: Sequence[str]
    ids: tuple[int, int] | None
    workdir: str | None
    use_entrypoint: bool
    runtime_class: str | None
    memory_mb: int | None
    cpus: float | None

    def spec(self) -> Object:
        python = [self.guest[0], "-I", "-S", "-c"]
        has_volume = self.ids and (self.workdir or "").rstrip("/") == WORKSPACE
        folders = {"shm": "/dev/shm"} | ({"workspace": WORKSPACE} if has_volume else {})
        container = {
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "securityContext": self._security(),
        }
        sandbox = container | {
            "name": SANDBOX,
            "args" if self.use_entrypoint else "command": [*python, RECEIVER, *self.guest[1:]],
            "env": [{"name": k, "value": v} for k, v in GIT_SETTINGS.items() if "workspace" in folders],
            "workingDir": self.workdir,
            "resources": self._resources(),
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        if not self.ids:
            sandbox["securityContext"] = self._security() | {"runAsUser": 0, "runAsGroup": 0}
        connector = container | {
            "name": CONNECTOR,
            "command": [*python, IDLE],
            "resources": CONNECTOR_RESOURCES,
        }
        return {
            "containers": [connector, sandbox],
            # What is stored in /dev/shm counts towards the memory limit. Its default size is only 64 MB.
            "volumes": [
                {"name": name, "emptyDir": {"medium": "Memory" * (name == "shm")}} for name in folders
            ],
            "runtimeClassName": self.runtime_class,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }

    def _security(self) -> Object:
        seccomp = {"seccompProfile": {"type": "RuntimeDefault"}}
        if not self.ids:  # with raw sockets, root could pose as a pod that has another network policy
            return seccomp | {"capabilities": {"drop": ["NET_RAW"]}}
        return seccomp | {
            "runAsNonRoot": True,
            "runAsUser": self.ids[0],
            "runAsGroup": self.ids[1],
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }

    def _resources(self) -> Object:
        requests = {"cpu": f"{max(1, round(self.cpus * 1000))}m"} if self.cpus else {}
        limits = dict(requests)
        if self.memory_mb:
            requests["memory"] = f"{int(self.memory_mb)}Mi"
            limits["memory"] = f"{int(self.memory_mb) + MEMORY_MARGIN_MB}Mi"
        return {"requests": requests, "limits": limits}


def job(name: str, spec: Object, lifetime: int) -> Object:
    """The pod's owner. It starts nothing itself, but at its deadline the cluster deletes it, and all that it owns."""
    return {
        "metadata": {"name": name, "labels": _labels(name)},
        "spec": {
            "parallelism": 0,
            "activeDeadlineSeconds": lifetime,
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": spec},
        },
    }


def pod(job: Object, spec: Object) -> Object:
    return {"metadata": _owned_by(job), "spec": spec}


def deny_all(pod: Object) -> Object:
    """It belongs to the pod, and so outlasts a pod that Roundpen deletes."""
    selector = {"matchLabels": _labels(pod["metadata"]["name"])}
    return {
        "metadata": _owned_by(pod),
        "spec": {"podSelector": selector, "policyTypes": ["Ingress", "Egress"]},
    }


def _owned_by(owner: Object) -> Object:
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid}
    return {"name": name, "labels": _labels(name), "ownerReferences": [reference]}


def _labels(name: str) -> dict[str, str]:
    return {MANAGER: "roundpen", "app.kubernetes.io/instance": name}
