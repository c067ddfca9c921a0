"""A model that runs on this machine, in a llama.cpp server that lives as long as the client is connected."""

import json
import re
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Unpack

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from roundpen.clients.chat_completions import ChatCompletionsClient
from roundpen.clients.endpoint import Endpoint
from roundpen.clients.options import ClientOptions
from roundpen.clients.prices import Prices
from roundpen.core.concurrency import in_own_process, in_own_thread
from roundpen.core.errors import SetupError, describe, missing_extra
from roundpen.core.text import printable

if TYPE_CHECKING:
    from openai import AsyncOpenAI

#: Memory for the whole window is taken at the start, and many models allow far more than a laptop has.
EMBEDDED_CONTEXT_WINDOW = 16_384

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):(.+)")


class EmbeddedClient(ChatCompletionsClient):
    """The model in a GGUF file, named by its path or as "HUB_REPO:FILE"."""

    def __init__(self, model: str, **options: Unpack[ClientOptions]) -> None:
        if options.get("base_url"):
            raise SetupError("A gguf/ model starts a server of its own. Leave out the base URL.")
        options["base_url"] = "http://127.0.0.1"  # so that no key is asked for
        super().__init__(model, **options)
        self._endpoint = Endpoint(url=None)  # each start of the server makes its own
        if find_spec("xllamacpp") is None:
            raise missing_extra("A gguf/ model", "local")
        path = Path(self.model_slug).expanduser()
        self._path = (
            None if _ON_HUB.fullmatch(self.model_slug) and not path.exists() else _checked(path.absolute())
        )
        self._wanted_window = self._window = self._window or EMBEDDED_CONTEXT_WINDOW
        self._chooses_tool_calling = options.get("tool_calling") is None
        self._prices = self._prices or Prices(input=0, output=0)
        self._asked_for_window = True
        self.supports_images = False
        self.provider = "llama.cpp"

    @asynccontextmanager
    async def _open(self) -> AsyncIterator["AsyncOpenAI"]:
        path = self._path or await in_own_thread(self._download)
        async with _serving(path, self._wanted_window) as endpoint, self._connect(endpoint) as sdk:
            facts: Any = await sdk.get(str(sdk.base_url.join("/props")), cast_to=object)
            self._window = facts["default_generation_settings"]["n_ctx"]
            if self._chooses_tool_calling:  # a template with no place for tools drops them without a word
                self.supports_tools = facts["chat_template_caps"]["supports_tools"]
            yield sdk

    def _download(self) -> Path:
        from huggingface_hub import hf_hub_download

        repository, _, name = self.model_slug.partition(":")
        try:
            return _checked(Path(hf_hub_download(repository, name)))
        except Exception as error:
            cause = " ".join(describe(error).split())[:300]
            raise SetupError(f"Could not get {name} from {repository}. Check both names. {cause}") from error

    def _who(self) -> str:
        return Path(self.model_slug).name

    def _find_listing(self) -> None:
        return None


def _checked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}. Write gguf/PATH (gguf//abs/path) or gguf/HUB_REPO:FILE."
        ) from None
    if magic != b"GGUF":
        raise SetupError(f"{path} is not a GGUF file. Download a model that is converted for llama.cpp.")
    return path


@asynccontextmanager
async def _serving(path: Path, context_window: int) -> AsyncIterator[Endpoint]:
    key = secrets.token_hex(16)  # loopback is open to every user and web page on the machine
    settings = json.dumps({"path": str(path), "context_window": context_window, "key": key})
    command = [sys.executable, "-P", str(Path(__file__).with_name("llama_server.py"))]
    with tempfile.TemporaryFile() as log:
        async with in_own_process(command, _stop, stderr=log) as process:
            assert process.stdin is not None
            assert process.stdout is not None
            await process.stdin.send(f"{settings}\n".encode())
            try:
                address = await BufferedByteReceiveStream(process.stdout).receive_until(b"\n", 1024)
            except anyio.IncompleteRead:
                raise SetupError(f"llama.cpp could not load {path}: {_cause(log)}") from None
            yield Endpoint(url=f"{address.decode()}/v1", given_key=key)


async def _stop(server: Process) -> None:
    assert server.stdin is not None
    with suppress(anyio.BrokenResourceError):
        await server.stdin.send(b"stop\n")
    await server.aclose()


def _cause(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines() or [
        "it ended without a word. Is there enough memory?"
    ]
    return printable(next((line for line in lines if "error" in line.lower()), lines[-1]).strip())
