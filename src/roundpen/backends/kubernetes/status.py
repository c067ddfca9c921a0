"""What a pod's status means, in words for the user."""

from roundpen.backends.kubernetes.manifests import SANDBOX, Object

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "RegistryUnavailable")
DELETED = (
    "The pod was deleted, by someone else or because this program was out of touch for all its lifetime."
)
ON_THE_WAY = ("ContainerCreating", "PodInitializing")


def is_running(pod: Object) -> bool:
    containers = pod.get("status", {}).get("containerStatuses")
    return bool(containers) and all("running" in each["state"] for each in containers)


def node_address(pod: Object) -> str:
    """It is empty until a node has taken the pod on."""
    return str(pod.get("status", {}).get("hostIP", ""))


def image_id(pod: Object) -> str:
    return str(
        next(each["imageID"] for each in pod["status"]["containerStatuses"] if each["name"] == SANDBOX)
    )


def condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod.get("status", {}).get("conditions", ()) if each["type"] == kind), {})


def failure(pod: Object) -> str | None:
    """Why the pod will never run, or runs no more."""
    status = pod.get("status", {})
    if (disruption := condition(pod, "DisruptionTarget")).get("status") == "True":
        return f"Kubernetes evicted the pod: {_cause(disruption)}"
    if status.get("reason"):
        return f"The node ended the pod: {_cause(status)}"
    if "deletionTimestamp" in pod.get("metadata", {}):
        return DELETED
    for container in reversed(status.get("containerStatuses", ())):  # the sandbox's comes last
        waiting, ended = container["state"].get("waiting", {}), container["state"].get("terminated")
        if _is_waiting_to_pull(waiting):
            continue
        if waiting.get("reason") in PULL_FAILURES:
            return (
                f"The node cannot pull the image {container['image']}: {_cause(waiting)} "
                "Push it to a registry that the cluster can read."
            )
        if waiting.get("reason") not in (None, *ON_THE_WAY):
            return f"The pod's container cannot start: {_cause(waiting)}"
        if ended:
            return _ending(ended, container["image"])
    return None


def _is_waiting_to_pull(state: Object) -> bool:
    """A kubelet limits its rate of pulls, and tries again by itself."""
    return "pull QPS exceeded" in state.get("message", "")


def _ending(state: Object, image: str) -> str:
    if state.get("reason") == "OOMKilled":
        return "The pod ran out of memory and was killed. Raise memory_mb."
    if "python3" in (message := state.get("message", "")) and "not found" in message:
        return f"The image {image} has no python3 on its PATH. Add Python 3.8 or later to it."
    if not state["exitCode"]:  # as the guest does at the end of its input
        return "The connection to the pod was dropped, or the image's entrypoint did not run its arguments."
    return f"The pod's container exited with status {state['exitCode']}. {message[-1000:]}".strip()


def _cause(state: Object) -> str:
    return f"{state.get('message', '')[:1000].strip().rstrip('.')} ({state.get('reason')}).".lstrip()
