"""The Kubernetes sandbox beside the client's own ways.

It measures only in the test cluster: `scripts/platforms/run with kubernetes .venv/bin/python -m benchmarks kubernetes`.
"""

import os
import secrets
import time
from contextlib import asynccontextmanager

import anyio

from benchmarks.measure import Figure, medians
from roundpen import KubernetesCodeExecToolProvider

IMAGE, NAMESPACE = "roundpen-minimal", "default"


async def figures():
    if os.environ.get("ROUNDPEN_PLATFORM") != "kubernetes":
        return
    from kubernetes.aio import client, config, stream

    await config.load_kube_config(context="admin")
    async with client.ApiClient() as http, stream.WsApiClient() as sockets:
        yield await command(client.CoreV1Api(http), client.CoreV1Api(sockets))
        async for figure in opening(client.CoreV1Api(http)):
            yield figure


@asynccontextmanager
async def bare_pod(api):
    from kubernetes.aio.watch import Watch

    name = f"bare-{secrets.token_hex(4)}"
    container = {"name": "main", "image": IMAGE, "imagePullPolicy": "Never", "command": ["sleep", "600"]}
    await api.create_namespaced_pod(
        NAMESPACE, {"metadata": {"name": name}, "spec": {"containers": [container]}}
    )
    try:
        async with Watch() as watch:
            async for change in watch.stream(
                api.list_namespaced_pod, NAMESPACE, field_selector=f"metadata.name={name}"
            ):
                if change["object"].status.phase == "Running":
                    break
        yield name
    finally:
        await api.delete_namespaced_pod(name, NAMESPACE, grace_period_seconds=1)


async def command(api, sockets):
    async with KubernetesCodeExecToolProvider(IMAGE).open() as sandbox, bare_pod(api) as pod:

        async def ours():
            for _ in range(50):
                assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

        async def theirs():
            run = sockets.connect_get_namespaced_pod_exec
            assert await run(pod, NAMESPACE, command=["bash", "-c", "echo hi"], stdout=True) == "hi\n"

        times = await medians(ours, theirs, samples=15)
    return Figure("Kubernetes: one command", times[0] / 50, "the client's exec", times[1], at_most=1 / 10)


async def opening(api):
    def timed(start):
        async def subject():
            await anyio.sleep(
                3 + secrets.randbelow(1000) / 1000
            )  # the last pod goes; the kubelet polls each second
            started = time.perf_counter()
            async with start():
                return time.perf_counter() - started

        return subject

    online, offline = (KubernetesCodeExecToolProvider(IMAGE, network=each) for each in ("open", "none"))
    *ours, bare = await medians(
        timed(online.open), timed(offline.open), timed(lambda: bare_pod(api)), samples=7, warm_up=1
    )
    for kind, taken in zip(("with a network", "and verify that there is no network"), ours, strict=True):
        yield Figure(f"Kubernetes: open, {kind}", taken, "a bare pod's start", bare, at_most=1.3)
