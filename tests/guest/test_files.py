import anyio
import pytest

from roundpen import LocalCodeExecToolProvider
from roundpen.guest.archive import BATCH
from roundpen.guest.files import LISTING_BATCH
from roundpen.sandbox import channel
from roundpen.sandbox.files import systems
from roundpen.testing.conformance.support import output_of, running


@pytest.fixture
async def sandbox():
    async with LocalCodeExecToolProvider().open() as sandbox:
        yield sandbox


async def test_an_excerpt_starts_at_its_line_wherever_the_blocks_end(sandbox):
    lines = [b"a\n", b"b" * (BATCH - 3) + b"\n", b"\n", b"c" * 2 * BATCH + b"\n", b"d\n", b"end"]
    await sandbox.write_file_bytes("lines", b"".join(lines))
    for skip in range(len(lines) + 2):
        excerpt = await sandbox.files.excerpt("lines", size=4, skip_lines=skip)
        assert excerpt == b"".join(lines[skip:])[:4]


async def test_looking_for_a_line_in_a_huge_file_holds_up_nothing_and_can_be_cancelled(sandbox):
    await output_of(sandbox, "truncate -s 200G hollow")
    async with running(lambda: sandbox.files.excerpt("hollow", size=1, skip_lines=1)):
        await anyio.wait_all_tasks_blocked()
        with anyio.fail_after(20):
            assert await output_of(sandbox, "sleep .1; echo next") == "next\n"


async def test_a_listing_arrives_whole_and_in_order_though_no_one_reply_could_hold_it(sandbox, monkeypatch):
    monkeypatch.setattr(channel, "MAX_MESSAGE", 100 * LISTING_BATCH)
    names = [f"{number:05}" for number in range(3 * LISTING_BATCH)]
    await output_of(sandbox, f"mkdir many; touch one; cd many; seq -f %05g 0 {len(names) - 1} | xargs touch")
    listing = await sandbox.files.scan(["many", "one", "one"])
    assert [(root, [entry.path for entry in entries]) for root, entries in listing] == [
        ("/workspace/many", ["", *names]),
        ("/workspace/one", [""]),
        ("/workspace/one", [""]),
    ]


async def test_a_listing_that_is_too_long_is_refused_and_the_sandbox_lives(sandbox, monkeypatch):
    monkeypatch.setattr(systems, "MAX_LISTING", 1000)
    await output_of(sandbox, "seq 100 | xargs touch")
    with pytest.raises(OSError, match="names come to over 1,000 bytes"):
        await sandbox.files.snapshot()
    assert await output_of(sandbox, "ls | wc -l") == "100\n"
