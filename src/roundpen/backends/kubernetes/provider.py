"""Settings for sandboxes in a Kubernetes cluster. The client is imported when the first one opens."""

import importlib
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated

import anyio
from pydantic import Field

from roundpen.backends.kubernetes.manifests import WORKSPACE, PodSettings
from roundpen.backends.kubernetes.status import image_id, is_running
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SandboxStartError, SetupError, missing_extra
from roundpen.core.validation import Positive, WholeNumber, check_fields
from roundpen.sandbox.connection import Connection

DEFAULT_USER = 1000
NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True, kw_only=True)
class KubernetesCodeExecToolProvider(CodeExecToolProvider):
    """Runs the agent's code in a pod of its own, one for each session.

    It needs the `kubernetes` extra, and uses your kubeconfig, or inside a cluster the service account of its own
    pod. It also takes the settings of `CodeExecToolProvider`. Memory defaults to 2,048 MB and processes to 1,024.

    Args:
        image: An image that the cluster can pull, with Python 3.8 or later as `python3`.
        namespace: The namespace for the pods. The default is that of the context.
        context: A context of the kubeconfig. The default is the current one.
        runtime_class: The name of a RuntimeClass, such as "gvisor".
        workdir: The folder in which the agent works. None is the image's WORKDIR.
        user: The user that the agent is, as "uid[:gid]". The default is 1000. With `root_guest` it may also be
            root or a name, and the default is the image's USER.
        root_guest: Run Roundpen's own program in the pod as root, so that `run_command(user=...)` works. The
            pod then meets the Pod Security level "baseline", and not "restricted": setuid programs work.
        use_entrypoint: Run the image's entrypoint first. It has to end by running its arguments, and does not
            get `env`.
        queue_timeout: Seconds to wait while a quota is used up, or no node can take the pod.
        start_timeout: Seconds that a start may take beyond that, mostly to pull the image.
        lifetime: Seconds until the cluster deletes the pod, if your program is killed or loses its connection.
            It is renewed all through the session, so it does not limit a run.

    Raises:
        SetupError: A setting is wrong.

    Example:
        ```python
        from roundpen import KubernetesCodeExecToolProvider

        sandbox = KubernetesCodeExecToolProvider("python:3.12-slim", namespace="roundpen", cpus=1)
        ```
    """

    image: str = field(default="python:3.12-slim", kw_only=False)
    namespace: str | None = None
    context: str | None = None
    runtime_class: str | None = None
    memory_mb: WholeNumber | None = 2048
    max_processes: WholeNumber | None = 1024
    workdir: str | None = WORKSPACE
    user: str | int | None = None
    root_guest: bool = False
    use_entrypoint: bool = False
    queue_timeout: Annotated[float, Field(ge=0)] = 10.0
    start_timeout: Positive = 600.0
    lifetime: Annotated[int, Field(ge=20)] = 120

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, KubernetesCodeExecToolProvider)
        if self.image.split() != [self.image]:
            raise SetupError(f"image must be a name such as 'python:3.12-slim'. It is {self.image!r}.")
        if self.namespace is not None and not NAMESPACE.fullmatch(self.namespace):
            raise SetupError(
                f"namespace must be lower-case letters, digits and dashes. It is {self.namespace!r}."
            )
        if self.workdir is not None and not PurePosixPath(self.workdir).is_absolute():
            raise SetupError(
                f"workdir must be an absolute path, or None for the image's. It is {self.workdir!r}."
            )
        self._ids()

    def enforces(self) -> set[str]:
        return {"network", "allow_list", "memory_mb", "cpus", "max_processes"}

    async def prepare(self) -> None:
        """Check that the client is installed, and that the kubeconfig can be used. The nodes pull the image.

        Raises:
            SetupError: One of them is missing or wrong.
        """
        await _import_client()
        from roundpen.backends.kubernetes.api import open_api

        async with open_api(self.context, self.namespace):
            pass

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        await _import_client()
        from roundpen.backends.kubernetes.api import open_api
        from roundpen.backends.kubernetes.handover import open_connector
        from roundpen.backends.kubernetes.network import cut_off
        from roundpen.backends.kubernetes.pod import create_pod

        queue_ends, spec = anyio.current_time() + self.queue_timeout, self._pod_settings().spec()
        async with (
            open_api(self.context, self.namespace) as api,
            create_pod(api, spec, lifetime=self.lifetime, queue_ends=queue_ends) as pod,
            AsyncExitStack() as stack,
        ):
            with anyio.CancelScope(deadline=queue_ends + self.start_timeout) as start:
                connector = await stack.enter_async_context(open_connector(pod))
                facts = await connector.call("describe")
                if self.network != "open":
                    await cut_off(connector, facts)
                await connector.hand_over()
                await pod.wait_until(is_running)
            if start.cancelled_caught:
                raise SandboxStartError(
                    f"The pod did not start in {self.start_timeout:g} s. For a large image, raise start_timeout. "
                    "An entrypoint has to end by running its arguments."
                )
            yield Connection(
                connector.stream,
                workspace=self.workdir or facts["workdir"],
                user=str(facts["user"] if self.user is None else self.user) if self.root_guest else None,
                lease=self.lifetime / 2,  # so the guest ends before the cluster deletes its policy
                watchdog=True,
                check_limits=True,
                proxy=True,
                explain_loss=connector.explain_loss,
                details={
                    "backend": "kubernetes",
                    "image": self.image,
                    "image_id": image_id(pod.latest),
                    **({"image_user": facts["user"]} if self.root_guest else {}),
                    "namespace": api.namespace,
                    "pod": pod.name,
                },
            )

    def _pod_settings(self) -> PodSettings:
        return PodSettings(
            image=self.image,
            guest=self.guest_command(),
            ids=self._ids(),
            workdir=self.workdir,
            use_entrypoint=self.use_entrypoint,
            runtime_class=self.runtime_class,
            memory_mb=self.memory_mb,
            cpus=self.cpus,
        )

    def _ids(self) -> tuple[int, int] | None:
        if self.root_guest:
            return None
        user = str(DEFAULT_USER if self.user is None else self.user)
        if not (match := re.fullmatch(r"([1-9][0-9]*)(?::([0-9]+))?", user)):
            raise SetupError(
                f"user must be 'uid[:gid]', and not root, unless root_guest is set. It is {user!r}."
            )
        return int(match[1]), int(match[2] or match[1])


async def _import_client() -> None:
    try:
        await anyio.to_thread.run_sync(importlib.import_module, "kubernetes.aio")  # most of a second
    except ImportError as error:
        raise missing_extra("The Kubernetes sandbox", "kubernetes") from error
