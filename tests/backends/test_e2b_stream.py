"""The transport alone, with `cat` and the like in the guest's place."""

import os
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from hypothesis import given
from hypothesis import strategies as st

from roundpen.backends.e2b import relay
from tests.support.e2b_stand_in import Account

e2b = pytest.importorskip("e2b")

from roundpen.backends.e2b.stream import connect_relay  # noqa: E402

docker = pytest.mark.docker


@asynccontextmanager
async def machine_of(account):
    async with await e2b.AsyncSandbox.create(
        timeout=60, api_key=account.key, **account.sdk_options
    ) as machine:
        yield machine


@asynccontextmanager
async def relayed(account, *command, **options):
    async with machine_of(account) as machine, connect_relay(machine, command, **options) as stream:
        yield stream


async def echoed(stream, data):
    async def send():
        for start in range(0, len(data), 50_000):
            await stream.send(data[start : start + 50_000])

    async with anyio.create_task_group() as group:
        group.start_soon(send)
        return await BufferedByteReceiveStream(stream).receive_exactly(len(data))


async def rest_of(stream):
    return b"".join([chunk async for chunk in stream])


@given(st.binary(max_size=60), st.data())
def test_a_line_that_lost_its_start_or_its_end_is_passed_over(payload, data):
    line = relay.encode(relay.DATA, 7, payload)
    cut = data.draw(st.integers(1, len(line) - 2))
    text = line[cut:] + line[:cut] + b"\n" + line
    split = data.draw(st.integers(0, len(text)))
    decoder = relay.Decoder()
    assert [*decoder.feed(text[:split]), *decoder.feed(text[split:])] == [(relay.DATA, 7, payload)]


@pytest.mark.parametrize(("offset", "fresh"), [(0, b""), (2, b""), (3, b"c"), (5, b"abc"), (6, b"")])
def test_only_bytes_that_continue_the_stream_are_taken(offset, fresh):
    assert relay.unseen(5, offset, b"abc") == fresh


@docker
async def test_the_stand_in_has_the_habits_that_the_relay_exists_for():
    async with machine_of(Account()) as machine:
        assert (await machine.commands.run(r"printf '\377'")).stdout == "\ufffd"

        cat = await machine.commands.run("tee /tmp/said; :", background=True, stdin=True, timeout=0)
        await cat.disconnect()
        await cat.send_stdin("dropped\n")
        await machine.commands.run("until grep -q dropped /tmp/said; do sleep .02; done; sleep .1")
        again = await machine.commands.connect(cat.pid)
        await again.kill()  # reaches the shell and not its child, which holds the pipes open
        await again.send_stdin("kept\n")
        while not again.stdout:
            await anyio.sleep(0.02)
        assert (again.stdout, again.exit_code) == ("kept\n", None)
        await again.disconnect()

        with pytest.raises((e2b.TimeoutException, e2b.CommandExitException)):
            await machine.commands.run("exec sleep 4321", timeout=0.2)
        await machine.commands.run("while pgrep -f 'sleep 432[1]'; do sleep .02; done", timeout=10)


@docker
async def test_binary_data_larger_than_the_window_comes_back_whole():
    data = os.urandom(2 * relay.WINDOW)
    async with relayed(Account(), "cat") as stream:
        assert await echoed(stream, data) == data


@docker
async def test_nothing_is_lost_or_doubled_when_streams_and_requests_keep_breaking():
    faults = ["half", "unanswered", None, "lost", None, "half", None, "unanswered", "unanswered"]
    account, data = Account(cut_after=11, input_faults=faults), os.urandom(1_500_000)
    async with relayed(account, "cat") as stream:
        assert await echoed(stream, data) == data
        assert await echoed(stream, b"and no more") == b"and no more"
    assert account.sandboxes()[0]["attachments"] > 5
    assert account.state()["input_faults"] == []


@docker
async def test_output_made_while_nobody_was_attached_arrives():
    account = Account()
    async with relayed(account, "sh", "-c", "echo before; sleep .2; echo during") as stream:
        assert await stream.receive() == b"before\n"
        account.configure(unreachable=True)
        account.cut_streams()
        await anyio.sleep(0.4)
        account.configure(unreachable=False)
        assert await rest_of(stream) == b"during\n"


@docker
async def test_output_dropped_from_a_stream_that_stays_open_is_asked_for_again():
    account = Account()
    async with relayed(account, "cat") as stream:
        await echoed(stream, b"first")
        account.configure(swallow=1)
        assert await echoed(stream, b"second") == b"second"
    assert account.sandboxes()[0]["attachments"] == 1


@docker
async def test_a_connection_that_stalls_during_much_output_is_replaced_each_time():
    account, data = Account(), os.urandom(1_000_000)
    async with relayed(account, "cat", silence=1, patience=20) as stream:
        await echoed(stream, b"first")
        for _ in range(2):
            account.configure(stall_below=account.sandboxes()[0]["attachments"])
            assert await echoed(stream, data) == data


@docker
async def test_a_reader_that_waits_holds_the_writer_back():
    async with (
        machine_of(Account()) as machine,
        connect_relay(machine, ["sh", "-c", "head -c 6000000 /dev/zero; touch /tmp/done"]) as stream,
    ):
        first = await stream.receive()
        await anyio.sleep(0.5)
        assert (await machine.commands.run("ls /tmp")).stdout == ""
        assert first + await rest_of(stream) == bytes(6_000_000)
        assert (await machine.commands.run("ls /tmp")).stdout == "done\n"


@docker
async def test_the_end_comes_after_the_last_byte_and_says_why():
    async with relayed(Account(), "sh", "-c", "echo bye; echo it broke >&2; exit 3") as stream:
        assert await rest_of(stream) == b"bye\n"
        assert await stream.explain_loss() == "it broke (exit status 3)"
        with pytest.raises(anyio.BrokenResourceError):
            await stream.send(b"more")


@docker
async def test_a_relay_that_is_killed_ends_the_stream():
    async with relayed(Account(), "sh", "-c", "kill -9 $PPID") as stream:
        assert await rest_of(stream) == b""
        assert await stream.explain_loss() == "(the relay ended with status -1)"


@docker
async def test_a_relay_that_is_killed_ends_a_stream_that_was_attached_again():
    account = Account()
    async with relayed(account, "sh", "-c", "head -c 2; head -c 1; kill -9 $PPID") as stream:
        account.cut_streams()
        assert await echoed(stream, b"up") == b"up"
        await stream.send(b"!")
        await rest_of(stream)
        assert "the relay is no longer running" in await stream.explain_loss()


@docker
async def test_a_service_that_stays_out_of_reach_ends_the_stream():
    account = Account()
    async with relayed(account, "cat", patience=0.5) as stream:
        account.configure(unreachable=True)
        account.cut_streams()
        assert await rest_of(stream) == b""
        assert "out of reach" in await stream.explain_loss()
