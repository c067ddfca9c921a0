"""What a trial costs beyond its container, and whether a long job grows."""

import tempfile
import time
from contextlib import closing
from pathlib import Path

import anyio
import docker
import psutil

from benchmarks.bench_docker import ROOT_IMAGE, bare_container
from benchmarks.measure import Figure
from roundpen.bench import CommandAgent, Question, run_job

CONCURRENCY = 4
DOCKER_TRIALS, ROUNDS = 200, 4
LOCAL_TRIALS = 2000


async def figures():
    with closing(docker.from_env()) as client, tempfile.TemporaryDirectory() as scratch:
        client.images.get(ROOT_IMAGE)  # a benchmark pulls nothing
        yield await docker_rate(client, Path(scratch))
        yield await local_memory(Path(scratch))


async def docker_rate(client, scratch):
    """Whole Harbor trials: the oracle's script, the tests, the reward and the bundle. The two take turns."""
    task, batch = trivial_task(scratch / "task"), DOCKER_TRIALS // ROUNDS

    def bare():
        with bare_container(client, ROOT_IMAGE, ["sleep", "infinity"]):
            pass

    ours = floor = 0
    for number in range(ROUNDS):
        started, places = time.perf_counter(), anyio.CapacityLimiter(CONCURRENCY)
        async with anyio.create_task_group() as group:
            for _ in range(batch):
                group.start_soon(lambda places: anyio.to_thread.run_sync(bare, limiter=places), places)
        between = time.perf_counter()
        job = await run_job(
            task, "oracle", scratch / f"docker-{number}", epochs=batch, concurrency=CONCURRENCY
        )
        floor, ours = floor + between - started, ours + time.perf_counter() - between
        assert job.summary().passed == batch
    name = f"Bench: {DOCKER_TRIALS} trivial Docker trials, {CONCURRENCY} at once"
    rates = DOCKER_TRIALS / ours, DOCKER_TRIALS / floor
    return Figure(name, rates[0], "bare create, start and remove", rates[1], at_least=0.8, unit="a second")


def trivial_task(folder):
    files = {
        "task.toml": f'[environment]\ndocker_image = "{ROOT_IMAGE}"\nnetwork_mode = "no-network"\nworkdir = "/app"\n',
        "instruction.md": "Make a file named done.",
        "solution/solve.sh": "#!/bin/sh\n: >done\n",
        "tests/test.sh": "#!/bin/sh\n[ -e done ] && echo 1 >/logs/verifier/reward.txt\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


async def local_memory(scratch):
    process, resident = psutil.Process(), []
    job = await run_job(
        [
            Question(str(number), f"Say {number}.", str(number), scorer="numeric")
            for number in range(LOCAL_TRIALS)
        ],
        CommandAgent("cat"),
        scratch / "local",
        concurrency=CONCURRENCY,
        on_trial=lambda trial: resident.append(process.memory_info().rss / 2**20),
    )
    assert job.summary().passed == LOCAL_TRIALS
    early = LOCAL_TRIALS // 10
    name = f"Bench: memory at local trial {LOCAL_TRIALS:,}"
    return Figure(name, resident[-1], f"at trial {early}", resident[early - 1], at_most=1.1, unit="MiB")
