"""Requests to one namespace of a cluster, through the official client.

Objects stay plain dicts, since the client's generated classes take longer to import than a pod takes to start.
"""

import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import anyio
import yaml
from anyio.abc import ByteStream
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from roundpen.backends.kubernetes.manifests import Object
from roundpen.core.concurrency import uninterrupted
from roundpen.core.errors import SandboxStartError, SetupError
from roundpen.core.text import printable

GROUPS = {"jobs": "apis/batch/v1", "networkpolicies": "apis/networking.k8s.io/v1"}
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
REQUEST_TIMEOUT = 30.0
STDIN, STDOUT, STDERR = b"\0", b"\1", b"\2"
#: What to do about a refusal, by words in the API server's message.
REMEDIES = {
    " in API group ": "Bind the Role of deploy/kubernetes.yaml to that user, or set another namespace.",
    "RuntimeClass": "`kubectl get runtimeclass` lists the values for runtime_class.",
    "must specify": "Set cpus and memory_mb.",
    "violates PodSecurity": "root_guest and Harbor tasks need a namespace at the level baseline.",
    "Unauthorized": "The credentials are wrong, or have expired.",
}


class ApiError(SandboxStartError):
    """A request failed. `status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(printable(message))
        self.status = status


class ExecStream(ByteStream):
    """The input and output of a command in a container. The first byte of a message says which it is."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.last_words = ""
        self._socket = socket
        self._unread = b""

    async def send(self, item: bytes) -> None:
        await self._socket.send_bytes(STDIN + item)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._unread:
            message = await self._socket.receive()
            if message.type is not aiohttp.WSMsgType.BINARY:
                raise anyio.EndOfStream
            if message.data.startswith(STDOUT):
                self._unread = message.data[1:]
            elif message.data.startswith(STDERR):
                self.last_words = (self.last_words + message.data[1:].decode(errors="replace"))[-2000:]
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return data

    async def send_eof(self) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        with anyio.move_on_after(2):
            await self._socket.close()


@dataclass(frozen=True)
class Api:
    """`resource` is a plural such as "pods", to which a slash and a name may be added."""

    client: ApiClient
    namespace: str
    refresh_credentials: Callable[[], Awaitable[None]] | None

    async def request(self, method: str, resource: str, body: Object | None = None, **query: str) -> Object:
        async with self._response(method, resource, body, query, REQUEST_TIMEOUT) as response:
            return dict(json.loads(await response.read()))

    @asynccontextmanager
    async def watch(self, resource: str, name: str) -> AsyncIterator[aiohttp.StreamReader]:
        """Yield lines of JSON: the object as it is, and then each change, for some minutes."""
        query = {"watch": "true", "fieldSelector": f"metadata.name={name}", "timeoutSeconds": "240"}
        async with self._response("GET", resource, None, query, 300) as response:
            yield response.content

    @asynccontextmanager
    async def execute(self, pod: str, container: str, command: Sequence[str]) -> AsyncIterator[ExecStream]:
        query = {
            "container": container,
            "command": command,
            "stdin": "true",
            "stdout": "true",
            "stderr": "true",
        }
        url, headers = await self._address("GET", f"pods/{pod}/exec", query)
        settings, session = self.client.configuration, self.client.rest_client.pool_manager
        assert session is not None, "the pod was made through this client"
        with self._failures():
            try:
                # The client's own WebSocket class would ignore a kubeconfig's proxy-url and tls-server-name.
                socket = await session.ws_connect(
                    url,
                    headers=headers,
                    protocols=["v4.channel.k8s.io"],
                    proxy=settings.proxy,
                    server_hostname=settings.tls_server_name,
                )
            except aiohttp.WSServerHandshakeError as error:
                remedy = " The Role needs get and create on pods/exec." * (error.status == 403)
                message = f"Kubernetes refused a connection to the pod, with status {error.status}.{remedy}"
                raise ApiError(message, error.status) from error
        stream = ExecStream(socket)
        try:
            yield stream
        finally:
            await uninterrupted(stream.aclose())

    @asynccontextmanager
    async def _response(
        self, method: str, resource: str, body: Object | None, query: Object, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, headers = await self._address(method, resource, query)
        headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._failures():
            answer = await self.client.call_api(method, url, headers, body, _request_timeout=timeout)
            async with answer.response as response:
                if not response.ok:
                    raise ApiError(describe_refusal(await response.text(errors="replace")), response.status)
                yield response

    async def _address(self, method: str, resource: str, query: Object) -> tuple[str, dict[str, str]]:
        if self.refresh_credentials:  # a cloud's token may last for less time than a session
            try:
                await self.refresh_credentials()
            except Exception as error:  # each way to log in fails in ways of its own
                raise ApiError(f"Cannot renew the credentials for Kubernetes. {error}") from error
        group = GROUPS.get(resource.partition("/")[0], "api/v1")
        _, url, headers, _, _ = await self.client.param_serialize(
            method,
            f"/{group}/namespaces/{self.namespace}/{resource}",
            query_params=list(query.items()),
            collection_formats={"command": "multi"},
            auth_settings=["BearerToken"],
        )
        return url, headers

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
            host, cause = self.client.configuration.host, str(error) or "No answer came in time."
            raise ApiError(f"Cannot talk to Kubernetes at {host}. {cause}") from error


def describe_refusal(body: str) -> str:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):  # from a proxy, for one
        message = body
    remedy = next((remedy for words, remedy in REMEDIES.items() if words in message), "")
    return f"Kubernetes refused: {message[:1000].strip().rstrip('.')}. {remedy}".strip()


@asynccontextmanager
async def open_api(context: str | None, namespace: str | None) -> AsyncIterator[Api]:
    """Use the kubeconfig if there is one, as kubectl does, or else the service account of this pod."""
    settings, refresh = Configuration(), None
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = [path for name in listed.split(os.pathsep) if os.path.isfile(path := os.path.expanduser(name))]  # noqa: ASYNC240
    if not files and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise SetupError(f"There is no kubeconfig at {listed}. Set KUBECONFIG to the file for your cluster.")
    try:
        if files:
            loader = await config.load_kube_config(
                os.pathsep.join(files), context or _current_context(files), settings, persist_config=False
            )
            namespace = namespace or loader.current_context["context"].get("namespace") or "default"

            async def refresh() -> None:
                await loader.load_and_set(settings)
        else:
            config.load_incluster_config(settings)
            namespace = namespace or (await anyio.Path(OWN_NAMESPACE).read_text()).strip()
        client = ApiClient(settings)
    except Exception as error:  # the client does not check a file's shape, and so fails in many ways
        source = f"the kubeconfig {listed}" if files else "this pod's service account"
        cause = (
            "It is not valid YAML." if isinstance(error, yaml.YAMLError) else error
        )  # which quotes the file
        raise SetupError(f"Cannot use {source}. {cause}") from None
    try:
        yield Api(client, namespace, refresh)
    finally:
        await uninterrupted(client.close())


def _current_context(files: Sequence[str]) -> str | None:
    """For kubectl the first file that names one decides. The client would take the last, and so another cluster."""
    named = ((yaml.safe_load(Path(file).read_bytes()) or {}).get("current-context") for file in files)
    return next(filter(None, named), None)
