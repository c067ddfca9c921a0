"""What the tests share. Their shell code keeps to what busybox has."""

from contextlib import asynccontextmanager

import anyio
import pytest

AWKWARD_NAMES = (
    "売上.csv",
    "費用.csv",
    "Q1 (final).csv",
    "it's $x.txt",
    "-n",
    "a#b%20.txt",
    "two\nlines.txt",
    "[1]*.txt",
    'back\\slash "quoted"',
    "n" * 251 + ".txt",
)


async def output_of(sandbox, command, **options):
    """What a command that has to succeed prints."""
    result = await sandbox.run_command(command, **{"timeout": 30, **options})
    assert (result.exit_code, result.stderr, result.timed_out) == (0, "", False)
    return result.stdout


async def value_of(sandbox, code):
    """The value of a cell that has to succeed."""
    cell = await sandbox.run_python(code, timeout=60)
    assert (cell.error, cell.timed_out) == (None, False)
    return cell.value


async def wait_until(sandbox, condition):
    await output_of(sandbox, f"until {condition}; do sleep .02; done 2>/dev/null")


async def survivors(sandbox, file="pids"):
    """Which of the processes that a file lists still run."""
    pids = (await sandbox.read_file_bytes(file)).decode().split()
    assert pids
    alive = f"for pid in {' '.join(pids)}; do if kill -0 $pid 2>/dev/null; then echo $pid; fi; done"
    return (await output_of(sandbox, alive)).split()


async def run_past_timeout(run, code):
    """Time out code that prints "stage1" and never ends. A busy machine gets more time to reach the print."""
    for timeout in (0.2, 1, 5):
        result = await run(code, timeout=timeout)
        assert result.timed_out
        assert result.duration >= timeout
        if result.stdout.startswith("stage1\n"):
            return result
    pytest.fail(f"What was printed before the timeout is missing: {result}")


@asynccontextmanager
async def running(call, *arguments):
    """Have a call under way during the block, and cancel it at the end."""
    async with anyio.create_task_group() as group:
        group.start_soon(call, *arguments)
        yield
        group.cancel_scope.cancel()


async def need_program(sandbox, name):
    if (await sandbox.run_command(f"command -v {name}")).exit_code:
        pytest.skip(f"the sandbox has no {name}")


async def need_module(sandbox, name):
    if await value_of(sandbox, f"__import__('importlib.util').util.find_spec({name!r})") is None:
        pytest.skip(f"the sandbox has no {name}")


def make_tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read_tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def write_files(sandbox, files):
    for name, content in files.items():
        await sandbox.write_file_bytes(name, content)


async def files_in(sandbox):
    """The workspace's files and their contents, listed by the shell and not by a transfer."""
    listing = await output_of(sandbox, "find . -type f -print0", cwd=sandbox.workspace)
    return {path[2:]: await sandbox.read_file_bytes(path) for path in listing.split("\0") if path}
