"""Getting an image onto the engine: found there, pulled or built, once however many ask."""

import logging
import os
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.backends.docker.context import BuildContext
from roundpen.backends.docker.engine import connect, engine_failures, starting
from roundpen.backends.locks import one_at_a_time
from roundpen.backends.shipped import shipped
from roundpen.core.concurrency import in_own_thread
from roundpen.core.errors import SandboxStartError, SetupError
from roundpen.core.text import format_size, printable
from roundpen.core.validation import StrPath

if TYPE_CHECKING:
    from docker import APIClient

SHIPPED_IMAGES = ("roundpen-minimal", "roundpen-data")
BASE_LABEL = "roundpen.base"
PROGRESS_INTERVAL = 2.0
BUILD_LINES_SHOWN = 15

Message = dict[str, Any]
log = logging.getLogger("roundpen")


@dataclass(frozen=True)
class ContainerImage:
    name: str
    id: str
    user: str
    workdir: str
    entrypoint: list[str]
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Images:
    """The images of one engine. `timeout` is the time allowed for one pull or build."""

    api: "APIClient"
    timeout: float

    async def named(self, name: str) -> ContainerImage:
        if name in SHIPPED_IMAGES:
            return await self._shipped(name)
        return await self._get(name, f"pull {name}", partial(_pull, name))

    async def built(self, dockerfile: StrPath, build_args: Mapping[str, str]) -> ContainerImage:
        with starting(f"read the build context of {dockerfile}"):
            context = await in_own_thread(BuildContext.read, dockerfile, build_args)
            tag = f"roundpen-build:{await in_own_thread(context.digest)}"
        return await self._get(tag, f"build {dockerfile}", partial(_build, context, tag, {}))

    async def generated(
        self, tag: str, what: str, write_context: Callable[[Path], Awaitable[Mapping[str, str]]]
    ) -> ContainerImage:
        """Unless `tag` exists, build it from a folder that `write_context` fills, with the labels that it returns."""

        async def build(job: _Job) -> None:
            with tempfile.TemporaryDirectory(prefix="roundpen-") as folder:
                labels = await write_context(Path(folder))
                await _build(await in_own_thread(BuildContext.read, folder, {}), tag, labels, job)

        return await self._get(tag, what, build)

    async def _shipped(self, name: str) -> ContainerImage:
        """The tag depends on the shipped files alone, so an image built once serves with no variable set."""
        context = await in_own_thread(
            BuildContext.read, shipped("images") / name.removeprefix("roundpen-"), {}
        )
        tag = f"{name}:{context.digest()}"
        base = os.environ.get("ROUNDPEN_BASE_IMAGE", "")

        async def build(job: _Job) -> None:
            files = (
                {**context.files, **await in_own_thread(_wheels)}
                if name == "roundpen-data"
                else context.files
            )
            adapted = replace(context, files=files, build_args={"BASE": base} if base else {})
            await _build(adapted, tag, {BASE_LABEL: base}, job)
            await in_own_thread(self.api.tag, tag, name, "latest")

        return await self._get(
            tag, f"build {name}", build, fits=lambda image: base in ("", image.labels.get(BASE_LABEL))
        )

    async def _get(
        self,
        name: str,
        what: str,
        make: Callable[["_Job"], Awaitable[None]],
        fits: Callable[[ContainerImage], bool] = lambda image: True,
    ) -> ContainerImage:
        with starting(what):
            if (image := await in_own_thread(self._find, name)) and fits(image):
                return image
            async with one_at_a_time(f"{self.api.base_url} {name}"):
                if (image := await in_own_thread(self._find, name)) and fits(image):
                    return image
                with anyio.move_on_after(self.timeout) as deadline, closing(_Job(what)) as job:
                    await make(job)
                if deadline.cancelled_caught:
                    raise SandboxStartError(
                        f"Docker did not {what} in {self.timeout:g} s. Raise build_timeout."
                    )
                if not (image := await in_own_thread(self._find, name)):
                    raise SandboxStartError(f"Docker could not {what}: it stopped without making the image.")
                return image

    def _find(self, name: str) -> ContainerImage | None:
        from docker.errors import NotFound

        try:
            found = self.api.inspect_image(name)
        except NotFound:
            return None
        config = found.get("Config") or {}
        return ContainerImage(
            name=name,
            id=found["Id"],
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "/",
            entrypoint=config.get("Entrypoint") or [],
            labels=config.get("Labels") or {},
        )


class _Job:
    """A pull or a build, followed in a thread. Closing it hangs up, which tells the engine to stop."""

    def __init__(self, what: str) -> None:
        self.what = what
        self._response: Any = None
        self._closed = False

    def messages(self, request: Callable[["APIClient"], Iterator[Message]]) -> Generator[Message]:
        with closing(connect()) as api:
            api.hooks["response"].append(self._remember)
            try:
                yield from request(api)
            finally:
                if self._response is not None:
                    self._response.close()

    def close(self) -> None:
        from docker.types import CancellableStream

        self._closed = True
        if self._response is not None:
            with suppress(AttributeError, *engine_failures()):  # the thread may be closing it too
                CancellableStream(None, self._response).close()

    def _remember(self, response: Any, **_: object) -> None:
        self._response = response
        if self._closed:
            self.close()


async def _pull(name: str, job: _Job) -> None:
    def follow() -> None:
        layers: dict[str, tuple[int, int]] = {}
        next_report = 0.0
        with closing(job.messages(lambda api: api.pull(name, stream=True, decode=True))) as messages:
            for message in messages:
                if error := message.get("error"):
                    raise SandboxStartError(f"Docker could not pull {name}: {printable(error)}")
                layer, progress = message.get("id", ""), message.get("progressDetail") or {}
                if message.get("status") == "Downloading" and progress.get("total"):
                    layers[layer] = (progress.get("current", 0), progress["total"])
                elif layer in layers:
                    layers[layer] = (layers[layer][1],) * 2
                if layers and time.monotonic() >= next_report:
                    next_report = time.monotonic() + PROGRESS_INTERVAL
                    done, total = (format_size(sum(sizes)) for sizes in zip(*layers.values(), strict=True))
                    log.info("Pulling %s: %s of %s", name, done, total)

    log.info("Pulling the image %s", name)
    await in_own_thread(follow)


async def _build(context: BuildContext, tag: str, labels: Mapping[str, str], job: _Job) -> None:
    def request(api: "APIClient") -> Iterator[Message]:
        with tempfile.TemporaryFile() as archive:
            context.write_archive(archive)
            yield from api.build(
                fileobj=archive,
                custom_context=True,
                dockerfile=context.dockerfile,
                buildargs=dict(context.build_args),
                tag=tag,
                labels=dict(labels),
                rm=True,
                forcerm=True,
                decode=True,
            )

    def follow() -> None:
        output: deque[str] = deque(maxlen=BUILD_LINES_SHOWN)
        with closing(job.messages(request)) as messages:
            for message in messages:
                if error := message.get("error"):
                    lines = [f"Docker could not {job.what}: {printable(error)}", *output]
                    raise SandboxStartError("\n  ".join(lines))
                text = message.get("stream", "").replace("\x1b[91m", "").replace("\x1b[0m", "")
                for line in filter(str.strip, text.splitlines()):
                    output.append(printable(line[:200]))
                    log.log(logging.INFO if line.startswith("Step ") else logging.DEBUG, "%s", output[-1])

    log.info("Building the image %s. Later runs reuse it.", tag)
    await in_own_thread(follow)


def _wheels() -> dict[str, Path]:
    """The wheels that ROUNDPEN_WHEELS offers in place of a package index."""
    if not (folder := os.environ.get("ROUNDPEN_WHEELS")):
        return {}
    if not (wheels := sorted(Path(folder).glob("*.whl"))):
        raise SetupError(
            f"ROUNDPEN_WHEELS names {folder}, which holds no wheels. Fill it with `pip download`."
        )
    return {f"wheels/{wheel.name}": wheel.resolve() for wheel in wheels}
