"""Getting an image onto the engine: found there, pulled or built, once however many ask."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.backends.docker.build_log import BuildLog
from roundpen.backends.docker.context import Build, BuildContext
from roundpen.backends.docker.engine import connect, engine_failures, open_engine, starting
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
IMAGE_ID = r"(?:sha256:)?[0-9a-f]{12,64}"
BY_ID = "roundpen-by-id"
#: What BuildKit says on an engine that was started with `--bridge none`, whose containers have no network.
NO_BRIDGE = "network bridge not found"
#: A task's Dockerfile that declares this argument is built on Roundpen's minimal image.
BASE_ARGUMENT = re.compile(r"^ARG ROUNDPEN_BASE\b", re.MULTILINE)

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
    command: Sequence[str] = ()


@dataclass(frozen=True)
class Images:
    """The images of one engine. `timeout` is the time allowed for one pull or build."""

    api: "APIClient"
    timeout: float

    async def named(self, name: str) -> ContainerImage:
        if name in SHIPPED_IMAGES:
            return await self._shipped(name)
        return await self._get(name, f"pull {name}", partial(_pull, name))

    async def built(self, where: Build | StrPath, build_args: Mapping[str, str]) -> ContainerImage:
        """Build a user's Dockerfile with BuildKit, as `docker build` does, or refuse it."""
        build = where if isinstance(where, Build) else Build.of(where)
        build = replace(build, args=(*build_args.items(), *build.args))
        with starting(f"read the build context of {build.path}"):
            context = await in_own_thread(BuildContext.read, build)
            await in_own_thread(context.dockerfile.check, self.api)
            digest = await in_own_thread(context.digest, context.dockerfile.text, build.target)
        tag = f"roundpen-build:{digest}"
        return await self._get(tag, f"build {build.path}", partial(self._build_with_bases, context, tag))

    async def _build_with_bases(self, context: BuildContext, tag: str, job: "_Job") -> None:
        """BuildKit pulls through a session with the `docker` program. So we pull what it lacks, and try again."""
        buildkit = not context.dockerfile.needs_classic_builder()
        context = await in_own_thread(self._with_ids_named, context)
        while True:
            try:
                return await _build(context, tag, {}, job, buildkit=buildkit)
            except _BuildError as error:
                if NO_BRIDGE in str(error) and context.build.network != "none":
                    context = replace(context, build=replace(context.build, network="none"))
                    continue
                missing = [name for name in error.images if not await in_own_thread(self._find, name)]
                if not missing:
                    raise SandboxStartError(str(error)) from None
            for name in missing:
                await self._get(name, f"pull {name}", partial(_pull, name))

    def _with_ids_named(self, context: BuildContext) -> BuildContext:
        """BuildKit would take an image's id for a name in a registry, so each one is given a tag."""

        def named(word: str) -> str:
            if not (re.fullmatch(IMAGE_ID, word) and (image := self._find(word))):
                return word
            self.api.tag(image.id, BY_ID, tag := image.id.removeprefix("sha256:")[:16])
            return f"{BY_ID}:{tag}"

        text = re.sub(
            rf"(?im)(?<=^FROM ){IMAGE_ID}(?!\S)", lambda found: named(found[0]), context.dockerfile.text
        )
        build = replace(context.build, args=tuple((name, named(value)) for name, value in context.build.args))
        return replace(context, build=build, dockerfile=replace(context.dockerfile, text=text))

    async def generated(
        self, tag: str, what: str, write_context: Callable[[Path], Awaitable[Mapping[str, str]]]
    ) -> ContainerImage:
        """Unless `tag` exists, build it from a folder that `write_context` fills, with the labels that it returns."""

        async def build(job: _Job) -> None:
            with tempfile.TemporaryDirectory(prefix="roundpen-") as folder:
                labels = await write_context(Path(folder))
                await _build(await in_own_thread(BuildContext.read, Build(Path(folder))), tag, labels, job)

        return await self._get(tag, what, build)

    async def _shipped(self, name: str) -> ContainerImage:
        """The tag depends on the shipped files alone, so an image built once serves with no variable set."""
        context = await in_own_thread(
            BuildContext.read, Build(shipped("images") / name.removeprefix("roundpen-"))
        )
        tag = f"{name}:{context.digest()}"
        base = os.environ.get("ROUNDPEN_BASE_IMAGE", "")

        async def build(job: _Job) -> None:
            files = (
                {**context.files, **await in_own_thread(_wheels)}
                if name == "roundpen-data"
                else context.files
            )
            on_base = replace(context.build, args=(("BASE", base),) if base else ())
            adapted = replace(context, files=files, build=on_base)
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
            command=config.get("Cmd") or (),
        )


async def get_image(source: str | Path | Build, timeout: float) -> ContainerImage:
    """Get a task's image, by its name or by building it."""
    async with open_engine() as api:
        images = Images(api, timeout)
        if isinstance(source, str):
            return await images.named(source)
        build = Build(source) if isinstance(source, Path) else source
        wants_base = BASE_ARGUMENT.search((await in_own_thread(build.read_dockerfile)).text)
        arguments = {"ROUNDPEN_BASE": (await images.named("roundpen-minimal")).name} if wants_base else {}
        return await images.built(build, arguments)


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


class _BuildError(SandboxStartError):
    """A failed build, with the `images` that it asked for."""

    images: Sequence[str] = ()


async def _build(
    context: BuildContext, tag: str, labels: Mapping[str, str], job: _Job, *, buildkit: bool = False
) -> None:
    """Roundpen's own Dockerfiles are written for the classic builder, which every engine has."""

    def request(api: "APIClient") -> Iterator[Message]:
        api.params = {"version": "2"} if buildkit else {}  # the SDK has no argument for it
        with tempfile.TemporaryFile() as archive:
            context.write_archive(archive)
            yield from api.build(
                fileobj=archive,
                custom_context=True,
                dockerfile=context.build.name_in_context,
                buildargs=dict(context.build.args),
                target=context.build.target,
                network_mode=context.build.network,
                tag=tag,
                labels=dict(labels),
                rm=True,
                forcerm=True,
                decode=True,
            )

    def follow() -> None:
        output = BuildLog()
        with closing(job.messages(request)) as messages:
            for message in messages:
                if reason := message.get("error"):
                    lines = [f"Docker could not {job.what}: {printable(reason)}", *output.lines]
                    error = _BuildError("\n  ".join(lines))
                    error.images = sorted(output.images)
                    raise error
                output.add(message)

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
