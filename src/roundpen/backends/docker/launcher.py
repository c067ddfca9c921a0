"""The first moments of a container: finding a Python for the guest, and lending one where there is none."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import anyio

from roundpen.backends.docker.container import Container, run_container
from roundpen.backends.docker.engine import socket_path
from roundpen.backends.docker.images import Images
from roundpen.backends.docker.pipes import TAKE_PIPES, engines_without_pipes
from roundpen.backends.locks import one_at_a_time
from roundpen.core.errors import SandboxStartError
from roundpen.guest.enforcement import GVISOR_DATE

if TYPE_CHECKING:
    from docker import APIClient

VOLUME = "roundpen-python-1"
LENT = "/.roundpen/python"
START_WAIT = 120.0
HOSTS = "127.0.0.1 localhost\n::1 localhost\n"

# It reports before it becomes the guest, so an ordinary image costs one start and no probe. A link named
# for its version saves running Python to ask.
SCRIPT = f"""
[ -w . ] || [ "$0" != needs-workspace ] || {{ echo "roundpen launcher: unwritable"; exit; }}
[ -s /etc/hosts ] || printf '{HOSTS}' 2>/dev/null >/etc/hosts
IFS=:
for folder in $PATH {LENT}/bin; do
    case $folder in /*) python=$folder/python3 ;; *) continue ;; esac
    [ -x "$python" ] || continue
    recent=
    for link in "$python".[89] "$python".[1-9][0-9]; do [ "$link" -ef "$python" ] && recent=yes; done
    [ "$recent" ] || "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' || continue
    read -r version </proc/version
    case $version in *"{GVISOR_DATE}"*) report=gvisor ;; *) report=ready ;; esac
    {TAKE_PIPES}
    echo "roundpen launcher: $report" >&4
    exec "$python" "$@" 4>&-
done
echo "roundpen launcher: no-python"
"""
REPORT = re.compile(rb"roundpen launcher: (ready|piped|gvisor|unwritable|no-python)\n")

#: "piped" is "ready", on the pipes of `pipes.py`, and "gvisor" is "ready", on gVisor.
Report = Literal["ready", "piped", "gvisor", "unwritable", "no-python"]


def launcher_command(guest: Sequence[str], *, needs_workspace: bool) -> list[str]:
    """`guest`, with its Python replaced by the one that the launcher finds."""
    return ["/bin/sh", "-c", SCRIPT, "needs-workspace" if needs_workspace else "launcher", *guest[1:]]


def lent_python_mount(*, read_only: bool = True) -> dict[str, Any]:
    return {
        "Type": "volume",
        "Source": VOLUME,
        "Target": str(Path(LENT).parent),
        "ReadOnly": read_only,
        "VolumeOptions": {"NoCopy": True},  # or an image could fill it for all the others
    }


@asynccontextmanager
async def start_launcher(
    api: "APIClient", config: Mapping[str, Any], files: Mapping[str, str], image: str, *, pipes: bool
) -> AsyncIterator[tuple[Container, Report]]:
    """Run a container up to its launcher's report. With `pipes`, those of `pipes.py` are tried first."""
    if has_tried := pipes and socket_path(api) not in engines_without_pipes:
        async with AsyncExitStack() as stack:
            try:
                container = await stack.enter_async_context(run_container(api, config, files, pipes=True))
            except SandboxStartError:  # the engine may not see our files
                pass
            else:
                report = await read_report(container, image)
                if report == "piped" and container.pipes:
                    await container.pipes.connect()
                if report != "ready" or not container.pipes:
                    yield container, report
                    return
    async with run_container(api, config, files) as container:
        if has_tried:
            engines_without_pipes.add(socket_path(api))
        yield container, await read_report(container, image)


async def read_report(container: Container, image: str) -> Report:
    """Skip whatever an entrypoint prints, up to the launcher's report."""
    seen = b""
    with anyio.move_on_after(START_WAIT):
        while not (match := REPORT.search(seen)):
            try:
                seen = seen[-100:] + await container.stream.receive()
            except (anyio.EndOfStream, anyio.BrokenResourceError):
                raise SandboxStartError(f"{image} did not start. {await container.explain_loss()}") from None
        container.stream.unread(seen[match.end() :])
        return cast(Report, match[1].decode())
    raise SandboxStartError(
        f"{image} did not start in {START_WAIT:g} s. Its entrypoint has to run its arguments."
    )


async def lend_python(images: Images) -> None:
    """Fill the volume that every sandbox mounts read-only, from the minimal image."""
    source = await images.named("roundpen-minimal")
    script = await anyio.Path(__file__).with_name("portable_python.py").read_text()
    config = {
        "Image": source.id,
        "User": "0",
        "Entrypoint": ["/bin/sh", "-c", f'[ -d {LENT} ] && echo lent || python3 -I -c "$0" {LENT}', script],
        "HostConfig": {
            "NetworkMode": "none",
            "CapDrop": ["ALL"],
            "Mounts": [lent_python_mount(read_only=False)],
        },
    }
    async with one_at_a_time(VOLUME), run_container(images.api, config) as container:
        if b"".join([chunk async for chunk in container.stream]).strip() != b"lent":
            reason = container.stream.last_words.rpartition("\n")[2]
            raise SandboxStartError(
                f"The image has no Python 3.8 or later, and lending it one failed: {reason}"
            )
