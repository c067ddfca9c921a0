"""A pod's life: making it, following it, and seeing that it goes even if this program is killed."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio

from roundpen.backends.kubernetes import manifests, status
from roundpen.backends.kubernetes.api import Api, ApiError
from roundpen.backends.kubernetes.manifests import Object
from roundpen.core.concurrency import in_background, uninterrupted
from roundpen.core.errors import SandboxStartError
from roundpen.core.text import printable

PAUSE = 1.0
#: The kubelet reports a container's end a moment after the connection to it has closed.
REPORT_WAIT = 10.0
QUEUE_REMEDY = "If room will come, raise queue_timeout."


class Pod:
    """`latest` is the pod as the cluster last described it. Until `queue_ends`, it may wait for room."""

    def __init__(self, api: Api, name: str, queue_ends: float) -> None:
        self.api, self.name, self._queue_ends = api, name, queue_ends
        self.latest: Object = {}
        self._failure: str | None = None
        self._changed = anyio.Event()

    def check(self) -> None:
        if self._failure:
            raise SandboxStartError(printable(self._failure))

    async def explain_loss(self) -> str | None:
        with anyio.move_on_after(REPORT_WAIT):
            while not self._failure:
                await self._changed.wait()
        return self._failure

    async def create(self, manifest: Object) -> None:
        while True:
            try:
                await self.api.request("POST", "pods", manifest)
                return
            except ApiError as error:
                is_full = "exceeded quota" in str(error)
                is_busy = error.status in (409, 429)  # many pods at once contend for a quota's counters
                if not (is_full or is_busy):
                    raise
                if anyio.current_time() >= self._queue_ends:
                    raise SandboxStartError(f"{error} {QUEUE_REMEDY}") from error
            await anyio.sleep(PAUSE)

    async def follow(self) -> None:
        while not self._failure:
            try:
                async with self.api.watch("pods", self.name) as lines:
                    async for line in lines:
                        if (change := json.loads(line))["type"] != "ERROR":
                            self.latest = change["object"]
                            gone = status.DELETED if change["type"] == "DELETED" else None
                            self._report(status.failure(self.latest) or gone)
            except ApiError as error:
                if error.status in (401, 403) and not self.latest:
                    self._report(str(error))
            await anyio.sleep(PAUSE)

    async def wait_until(self, holds: Callable[[Object], object]) -> None:
        while not holds(self.latest):
            self.check()
            with anyio.move_on_after(2 * PAUSE) as quiet:
                await self._changed.wait()
            if (
                quiet.cancelled_caught
                and anyio.current_time() >= self._queue_ends
                and (reason := await self._obstacle())
            ):
                raise SandboxStartError(printable(f"{reason[:1000].rstrip('. ')}. {QUEUE_REMEDY}"))

    async def _obstacle(self) -> str | None:
        """What the cluster keeps trying to get past."""
        if (scheduled := status.condition(self.latest, "PodScheduled")).get("status") == "False":
            return f"The pod cannot be scheduled: {scheduled.get('message')}"
        if status.condition(self.latest, "PodReadyToStartContainers").get("status") != "True":
            # A runtime or a network that fails on the node shows in no status.
            selector = f"involvedObject.name={self.name},reason=FailedCreatePodSandBox"
            events = (await self.api.request("GET", "events", fieldSelector=selector))["items"]
            if events:
                return f"The node cannot set the pod up: {events[-1]['message']}"
        return None

    def _report(self, failure: str | None) -> None:
        self._failure = self._failure or failure
        self._changed.set()
        self._changed = anyio.Event()


@asynccontextmanager
async def create_pod(api: Api, spec: Object, *, lifetime: int, queue_ends: float) -> AsyncIterator[Pod]:
    """The Job that owns the pod comes first, so that a pod never exists with nothing to delete it."""
    name = f"roundpen-{secrets.token_hex(6)}"
    started = time.time()  # this clock runs on while a laptop sleeps

    async def renew() -> None:
        deadline = max(0, round(time.time() - started)) + lifetime
        await api.request("PATCH", f"jobs/{name}", {"spec": {"activeDeadlineSeconds": deadline}})

    async def keep_renewing() -> None:
        while True:
            await anyio.sleep(lifetime / 4)
            with suppress(ApiError):
                await renew()

    try:
        job = await api.request("POST", "jobs", manifests.job(name, spec, lifetime))
        pod = Pod(api, name, queue_ends)
        async with in_background(keep_renewing):
            await pod.create(manifests.pod(job, spec))
            async with in_background(pod.follow):
                await renew()  # a missing right shows now, and not as a pod that vanishes later
                yield pod
    finally:
        await uninterrupted(_delete(api, name))


async def _delete(api: Api, name: str) -> None:
    """The pod is deleted directly, which is sooner than through its owner. What fails is left to the deadline."""
    with anyio.move_on_after(10):
        for resource in ("pods", "jobs"):
            with suppress(ApiError):
                await api.request("DELETE", f"{resource}/{name}", propagationPolicy="Background")
