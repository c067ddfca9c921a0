"""A guest that says whatever it likes cannot make the host write elsewhere, grow without bound or hang."""

import json
import marshal
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import pytest
from anyio.abc import ByteStream

from roundpen import CodeExecToolProvider, SandboxLostError, SandboxStartError, TransferLimitError
from roundpen.core.concurrency import in_background
from roundpen.guest import archive, wire
from roundpen.sandbox import boot, channel
from roundpen.sandbox.files import systems, transfer

FILE = archive.RECORD.pack(archive.DATA, 3) + b"lie" + archive.RECORD.pack(archive.DONE, 0)


class Guest(ByteStream):
    """Answers each op with bytes, or with an async function of itself and the stream's number."""

    def __init__(self, answers):
        self.answers = {
            "main.configure": wire.message({"workspace": "/w", "scratch": "/s", "enforcers": {}}),
            **answers,
        }
        self.deaf = False
        self._decoder, self._opened = None, set()
        self._say, self._said = anyio.create_memory_object_stream(1)
        self._ask, self._asked = anyio.create_memory_object_stream(math.inf)

    async def say(self, kind, number, payload=b""):
        await self.say_raw(wire.HEADER.pack(kind, number, len(payload)) + payload)

    async def say_raw(self, data):
        await self._say.send(data)

    async def live(self):
        async for number, op in self._asked:
            if callable(answer := self.answers[op]):
                await answer(self, number)
            else:
                await self.say(wire.DATA, number, answer)
                await self.say(wire.END, number)

    async def send(self, data):
        if self.deaf:
            await anyio.sleep_forever()
        if self._decoder is None:
            self._decoder = wire.Decoder()
            await self.say_raw(
                self.answers.get("greeting", marshal.loads(marshal.loads(data)[1])["greeting"])
            )
            return
        for kind, number, payload in self._decoder.feed(data):
            if kind == wire.DATA and number not in self._opened:
                self._opened.add(number)
                self._ask.send_nowait((number, json.loads(payload[wire.LENGTH.size :])["op"]))

    async def receive(self, max_bytes=None):
        return await self._said.receive()

    async def send_eof(self):
        raise NotImplementedError

    async def aclose(self):
        for end in (self._say, self._said, self._ask, self._asked):
            end.close()


@dataclass(frozen=True, kw_only=True)
class Liar(CodeExecToolProvider):
    answers: dict

    @asynccontextmanager
    async def launch(self):
        with anyio.fail_after(20):
            async with Guest(self.answers) as guest, in_background(guest.live):
                yield guest


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(channel, "HEARTBEAT", 0.02)
    monkeypatch.setattr(channel, "CANCEL_WAIT", 0.1)


def entry(path, kind="file", size=3, detail=""):
    return [path, kind, size, 0o644, 0, 0, detail]


def offering(root, *entries, **answers):
    files = FILE * sum(kind == "file" for _, kind, *_ in entries)
    return Liar(answers={"files.scan": wire.message([root, entries]), "files.pack": files, **answers})


def repeating(kind, payload, *, to=None, pause=0):
    async def answer(guest, number):
        while True:
            await guest.say(kind, to or number, payload)
            await anyio.sleep(pause)

    return answer


@pytest.mark.parametrize(
    "answer",
    [
        lambda guest, number: guest.say_raw(wire.HEADER.pack(wire.DATA, number, 2**32 - 1)),
        lambda guest, number: guest.say_raw(b"not a frame at all"),
        lambda guest, number: guest.say(wire.OPEN, number),
        lambda guest, number: guest.say(wire.END, number, b"[" * 100_000),
        lambda guest, number: guest.say(wire.END, number, b'{"errno": 1e999, "message": "", "path": ""}'),
        repeating(wire.CREDIT, wire.LENGTH.pack(2**31)),
        repeating(wire.DATA, b"\xff" * wire.MAX_PAYLOAD),
        repeating(wire.DATA, bytes(wire.MAX_PAYLOAD)),
        b"\0\0\0\5cut",
        wire.blob(b"") * 2 + wire.message({"exit_code": "none"}),
        wire.blob(b"") * 2 + wire.blob(b"[" * 100_000),
    ],
    ids=range(11),
)
async def test_nonsense_ends_the_sandbox(answer):
    async with Liar(answers={"commands.run": answer}).open() as sandbox:
        for _ in range(2):
            with pytest.raises(SandboxLostError, match="broke the protocol"):
                await sandbox.run_command("true")


@pytest.mark.parametrize(
    "answer",
    [
        repeating(wire.PING, b"", to=999),
        repeating(wire.DATA, b""),
        repeating(wire.CREDIT, wire.LENGTH.pack(0)),
        repeating(wire.DATA, b"x", pause=0.005),
    ],
    ids=["other streams", "empty frames", "no credit", "a dribble"],
)
async def test_signs_of_life_do_not_keep_a_call_waiting(answer):
    async with Liar(answers={"files.read": answer}).open() as sandbox:
        with pytest.raises(SandboxLostError, match="unanswered"):
            async with sandbox._client.call("files.read", patience=0.1) as call:
                await call.receive_all(2**30)


async def test_silence_is_not_waited_out(monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_LIMIT", 0.3)
    async with Liar(answers={"commands.run": lambda *_: anyio.sleep_forever()}).open() as sandbox:
        with pytest.raises(SandboxLostError, match="silent"):
            await sandbox.run_command("true")
    monkeypatch.setattr(boot, "START_TIMEOUT", 0.1)
    with pytest.raises(SandboxStartError, match="No answer"):
        async with Liar(answers={"greeting": b"hello"}).open():
            pass


async def test_credit_for_data_that_was_never_read_does_not_pile_it_up_on_the_host():
    async def answer(guest, number):
        guest.deaf = True
        await repeating(wire.CREDIT, wire.LENGTH.pack(wire.MAX_PAYLOAD), pause=0.001)(guest, number)

    async with (
        Liar(answers={"files.write": answer}).open() as sandbox,
        sandbox._client.call("files.write") as call,
    ):
        with pytest.raises(SandboxLostError, match="window"):
            await call.send(bytes(20 * wire.WINDOW))


@pytest.mark.parametrize(
    ("root", "lie"),
    [
        *(
            ("/w", entry(path))
            for path in ("../x", "a/../../x", "/x", "a//b", "a\0", "\ud800", "a/" * 50_000 + "x")
        ),
        ("/w/../x", entry("")),
        ("../x", entry("")),
        ("/w", entry("a", "link", detail="..")),
        ("/w", entry("a", "device")),
        ("/w", entry("a", size=-1)),
    ],
)
async def test_a_listing_that_climbs_out_writes_nothing(tmp_path, root, lie):
    async with offering(root, lie).open() as sandbox:
        with pytest.raises(SandboxLostError, match="broke the protocol"):
            await sandbox.save_output_files(".", tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("entries", "limit"), [([], "MAX_FILES"), ([entry("a")], "MAX_FILES"), ([entry("a")], "MAX_LISTING")]
)
async def test_an_endless_listing_ends_the_sandbox(monkeypatch, entries, limit):
    monkeypatch.setattr(systems, limit, 200)
    endless = repeating(wire.DATA, wire.message(["/w", entries]))
    async with Liar(answers={"files.scan": endless}).open() as sandbox:
        with pytest.raises(SandboxLostError, match="past its limits"):
            await sandbox.files.snapshot()


@pytest.mark.parametrize("path", ["a", "a/x", "a/b/x"])
async def test_where_links_are_kept_nothing_may_be_listed_through_one(path):
    async with offering("/w", entry("a", "link", detail=".."), entry(path)).open() as sandbox:
        with pytest.raises(SandboxLostError, match="link"):
            await sandbox.files.scan(["."], exact=True)


async def test_an_odd_workspace_does_not_turn_a_name_into_a_way_up(tmp_path):
    folders = {"main.configure": wire.message({"workspace": "/w//", "scratch": "/s", "enforcers": {}})}
    async with offering("/w/a../x", entry(""), **folders).open() as sandbox:
        saved = await sandbox.save_output_files(".", tmp_path)
    assert saved.paths == [f"{tmp_path}/w/a../x"]


async def test_links_in_the_output_folder_are_not_written_through(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "out/up").symlink_to("..")
    (tmp_path / "out/file").symlink_to("../kept")
    async with offering("/w", entry("up/kept"), entry("file"), **{"files.pack": FILE}).open() as sandbox:
        saved = await sandbox.save_output_files(".", tmp_path / "out")
    assert list(saved.omitted) == ["up/kept"]
    assert [(tmp_path / name).read_text() for name in ("kept", "out/file")] == ["kept", "lie"]


async def test_a_path_that_is_too_deep_costs_only_its_file(tmp_path):
    async with offering("/w", entry("a/" * 1500 + "x"), entry("fine")).open() as sandbox:
        saved = await sandbox.save_output_files(".", tmp_path)
    assert (saved.paths, list(saved.omitted.values())) == ([f"{tmp_path}/fine"], ["File name too long"])


async def test_an_endless_file_is_given_up_and_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "GROWTH_ALLOWED", 100_000)
    endless = repeating(wire.DATA, archive.RECORD.pack(archive.DATA, 9000) + bytes(9000), pause=0.002)
    async with offering("/w", entry("a"), **{"files.pack": endless}).open() as sandbox:
        with pytest.raises(TransferLimitError):
            await sandbox.save_output_files(".", tmp_path)
    assert list(tmp_path.iterdir()) == []
