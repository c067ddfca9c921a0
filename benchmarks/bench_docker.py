"""The Docker sandbox beside its floors. It needs the images that `images/build.sh --no-registry` makes."""

import filecmp
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import anyio
import docker

from benchmarks.measure import Figure, medians
from benchmarks.workloads import ANALYSIS, analyse, write_files, write_sales
from roundpen import DockerCodeExecToolProvider

ROOT_IMAGE = "roundpen-base:local"
DATA_IMAGE = "roundpen-data"


async def figures():
    provider = DockerCodeExecToolProvider(ROOT_IMAGE)
    with closing(docker.from_env()) as client, tempfile.TemporaryDirectory() as scratch:
        for image in (ROOT_IMAGE, DATA_IMAGE):
            client.images.get(image)  # a benchmark pulls nothing
        async with provider.open() as sandbox, provider.open() as child:
            yield await big_file(sandbox, Path(scratch))
            async for figure in commands(sandbox, client):
                yield figure
            yield await empty_cell(sandbox, client)
            async for figure in small_files(sandbox, child, Path(scratch)):
                yield figure
        yield await life_cycle(client, ROOT_IMAGE, "root")
        yield await life_cycle(client, DATA_IMAGE, "no root")
        yield await analysis(client, Path(scratch))


@contextmanager
def bare_container(client, image, command, **options):
    container = client.containers.create(image, command, network_mode="none", **options)
    try:
        container.start()
        yield container
    finally:
        container.remove(force=True)


async def commands(sandbox, client):
    container = client.containers.get(sandbox.details["container_id"])

    async def ours():
        for _ in range(50):  # back to back, so that no work of ours hides in another's time
            assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

    def on_the_host():
        for _ in range(50):
            subprocess.run(["bash", "-c", "echo hi"], capture_output=True, check=True)

    async def inside():
        loop = "for _ in range(50): subprocess.run(['bash', '-c', 'echo hi'], capture_output=True)"
        cell = await sandbox.run_python(
            f"import subprocess, time\nstarted = time.perf_counter()\n{loop}\ntime.perf_counter() - started"
        )
        return float(cell.value)

    def exec_run():
        assert container.exec_run(["bash", "-c", "echo hi"]).output == b"hi\n"

    time_ours, host, container_floor, sdk = await medians(ours, on_the_host, inside, exec_run, samples=9)
    name, one = "Docker: one command", time_ours / 50
    yield Figure(name, one, "the SDK's `exec_run`", sdk, at_most=1 / 10)
    yield Figure(name, one, "`bash -c` inside the container", container_floor / 50, at_most=1.3)
    yield Figure(name, one, "`bash -c` on the host", host / 50)


async def empty_cell(sandbox, client):
    async def ours():
        for _ in range(200):
            assert (await sandbox.run_python("pass")).error is None

    with bare_container(client, ROOT_IMAGE, "cat", stdin_open=True) as container:
        attached = container.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})

        def floor():
            for _ in range(200):
                os.write(attached.fileno(), b"x")
                assert attached.read(9).endswith(b"x")

        with closing(attached._response):
            times = await medians(ours, floor, samples=9)
    return Figure("Docker: an empty cell", times[0] / 200, "a byte to `cat` and back", times[1] / 200)


async def life_cycle(client, image, kind):
    async def ours():
        async with DockerCodeExecToolProvider(image).open() as sandbox:
            assert (await sandbox.run_command("echo hi")).stdout == "hi\n"

    def floor():
        with bare_container(client, image, "sleep 60"):
            pass

    times = await medians(ours, floor, samples=9)
    name = f"Docker: open, one command, close ({kind})"
    return Figure(name, times[0], "create, start, remove", times[1], at_most=1.25)


async def small_files(sandbox, child, scratch):
    folder = write_files(scratch / "many")

    async def copy(target, *paths, **options):
        started = time.perf_counter()
        await target.upload_files(*paths, dest_dir=(where := os.urandom(4).hex()), **options)
        taken = time.perf_counter() - started
        assert (await target.run_command(f"cat {where}/many/* | wc -c")).stdout == "4096000\n"
        return taken

    def floor():
        pipe = 'tar -c many | tar -x -C "$0"'
        subprocess.run(["sh", "-c", pipe, tempfile.mkdtemp(dir=scratch)], cwd=scratch, check=True)

    await sandbox.upload_files(folder)
    upload, hand_over, tar = await medians(
        lambda: copy(sandbox, folder), lambda: copy(child, "many", source_env=sandbox), floor, samples=9
    )
    yield Figure("Docker: upload 1,000 files of 4 KiB", upload, "tar piped to tar", tar, at_most=2)
    yield Figure("Docker: hand those to a child", hand_over, "tar piped to tar", tar, at_most=3)


async def big_file(sandbox, scratch):
    with (original := scratch / "big.bin").open("wb") as file:
        block = os.urandom(2**20 + 1)  # of an odd size, so that a misplaced frame shows
        file.writelines([block] * 1024)
    await anyio.Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = memory_mb("VmRSS")
    await sandbox.upload_files(original)
    await sandbox.save_output_files("big.bin", scratch / "back")
    growth = memory_mb("VmHWM") - before
    assert filecmp.cmp(original, scratch / "back/big.bin", shallow=False)
    await sandbox.run_command("rm big.bin")
    original.unlink()
    shutil.rmtree(scratch / "back")
    return Figure("Docker: memory growth for 1 GiB in and out", growth, "allowed", 100, at_most=1, unit="MB")


def memory_mb(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


async def analysis(client, scratch):
    last_line = write_sales(sales := scratch / "sales.csv")

    def floor():
        mounted = {str(sales): {"bind": "/workspace/sales.csv", "mode": "ro"}}
        script = ["python", "-c", "\n".join(ANALYSIS)]
        with bare_container(client, DATA_IMAGE, script, volumes=mounted) as container:
            container.wait()
            assert last_line in container.logs().decode()

    times = await medians(lambda: analyse(DATA_IMAGE, sales, last_line), floor, samples=15, warm_up=1)
    name = "Docker: a 10-step analysis of a 100 MB CSV"
    return Figure(name, times[0], "one script in a container", times[1], at_most=1.15)
