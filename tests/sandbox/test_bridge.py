"""What the host makes of a cell's requests for tools, when they are not what `tools` would send."""

import json

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundpen import LocalCodeExecToolProvider, Tool
from roundpen.guest import bridge, values, wire
from roundpen.sandbox.bridge import parse_requests, serve
from roundpen.sandbox.values import decode_arguments, is_small, small_as_text, small_from_text
from roundpen.testing.conformance.cell_calls import ECHO, Echo
from roundpen.testing.conformance.support import value_of
from roundpen.tools.stubs import stub_for
from tests.support.pythons import other_python

FEW = settings(max_examples=100, deadline=None)
KINDS = [
    "list",
    "set",
    "dict",
    "fields",
    "bytes",
    "date",
    "datetime",
    "decimal",
    "timedelta",
    "complex",
    "path",
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


def json_with(words):
    words = st.sampled_from(words)
    return st.recursive(
        SCALARS | words,
        lambda inner: (
            st.lists(inner, max_size=3) | st.tuples(words, inner) | st.dictionaries(words, inner, max_size=3)
        ),
        max_leaves=8,
    )


def request_for(value):
    arguments = b"".join(values.encode({"value": value}))
    return (
        wire.message({"name": "echo", "calls": [["0" * 64, len(arguments)]], "is_main_thread": True})
        + arguments
    )


@FEW
@given(st.data())
def test_a_damaged_request_is_a_value_error_or_is_whole(data):
    request = bytearray(request_for([b"abc", {"a": 1.5}]))
    start = data.draw(st.integers(0, len(request)))
    request[start : start + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    try:
        (parsed,) = parse_requests(request)
        arguments = decode_arguments(parsed.arguments)
    except ValueError:
        return
    assert request.endswith(parsed.arguments)
    assert all(isinstance(name, str) for name in arguments)


@FEW
@given(json_with(["name", "calls", "is_main_thread", "kernel", "0" * 64]), json_with(KINDS))
def test_json_of_any_shape_is_a_value_error_or_is_data(header, tree):
    with pytest.raises(ValueError, match="request"):
        parse_requests(wire.message(header) + b"x" * 7)
    try:
        arguments = decode_arguments(small_from_text(json.dumps(["dict", [["value", tree]]])) + bytes(64))
    except ValueError:
        return
    assert values.encode(arguments)


def test_a_part_cannot_be_used_twice():
    with pytest.raises(ValueError, match="a part is missing"):
        decode_arguments(
            small_from_text('["dict", [["a", ["bytes", [0, 64]]], ["b", ["bytes", [0, 64]]]]]') + bytes(64)
        )


def test_a_small_request_cannot_hold_a_huge_table():
    pyarrow = pytest.importorskip("pyarrow")
    column = pyarrow.Array.from_buffers(pyarrow.null(), 2 * 10**9, [None])
    with pytest.raises(ValueError, match="more cells than its size allows"):
        decode_arguments(b"".join(values.encode({"table": pyarrow.table({"a": column})})))


@FEW
@given(json_with(["a", "b"]))
def test_a_small_value_comes_back_from_its_text(value):
    pieces = values.encode(value)
    assert is_small(pieces)
    assert repr(values.decode(small_from_text(small_as_text(pieces)), is_trusted=True)) == repr(value)


def test_only_equal_arguments_share_a_fingerprint():
    assert bridge.fingerprint({"a": {1, 9}, "b": 2}) == bridge.fingerprint({"b": 2, "a": {9, 1}})
    different = [1, 1.0, True, "1", b"1", [1], {1}, {1: 1}, [1, 2], [2, 1], None]
    assert len(set(map(bridge.fingerprint, different))) == len(different)


@FEW
@given(
    st.dictionaries(
        st.text(max_size=3), json_with(["type", "items", "anyOf", "$ref", "default", "enum", "array"])
    )
)
def test_any_schema_gives_a_signature(properties):
    stub = stub_for(
        "odd", Tool("odd", "", {"properties": properties, "required": list(properties)[1:]}, print)
    )
    assert len(bridge._signature(stub.model_dump()).parameters) == len(properties)


class Stream:
    """Stands in for the channel's call, with fixed bytes from the guest."""

    patience = waited = None

    def __init__(self, frames):
        self.incoming = b"".join(wire.FRAME.pack(number, len(data)) + data for number, data in frames)
        self.sent = b""

    async def receive_exactly(self, size):
        if not self.incoming:
            await anyio.wait_all_tasks_blocked()
            return wire.FRAME.pack(0, 0)
        data, self.incoming = self.incoming[:size], self.incoming[size:]
        return data

    async def send(self, data):
        self.sent += data


async def test_requests_past_a_limit_get_an_error_and_later_ones_an_answer(monkeypatch):
    monkeypatch.setattr(wire, "MAX_REQUEST", 1000)
    monkeypatch.setattr("roundpen.sandbox.bridge.MAX_HEADER", 1000)
    monkeypatch.setattr("roundpen.sandbox.bridge.MAX_CALLS", 1)
    frames = [*[(1, bytes(900))] * 50, (2, request_for("first")), (3, request_for("second"))]
    await serve(stream := Stream([*frames, (1, b""), (2, b""), (3, b"")]), Echo([ECHO]))
    assert [word in stream.sent for word in (b"Pass less", b"first", b"second", b"at most")] == [
        True,
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    "frames",
    [[(1, bytes(wire.MAX_PAYLOAD + 1))], [(number, b"x") for number in range(1, wire.MAX_CALLERS + 2)]],
)
async def test_a_guest_that_ignores_its_limits_breaks_the_protocol(frames):
    with pytest.raises(wire.ProtocolError):
        await serve(Stream(frames), Echo([ECHO]))


@pytest.fixture(scope="module")
async def calling():
    async with LocalCodeExecToolProvider().open() as sandbox:
        await value_of(sandbox := sandbox.with_bridge(Echo([ECHO])), RAW)
        yield sandbox


RAW = """
import os, socket, threading, time
guest = socket.socket(fileno=os.dup(4))
def connect():
    ours, theirs = socket.socketpair()
    socket.send_fds(guest, [b'+'], [theirs.fileno()])
    return ours
"""


async def test_nonsense_from_a_cell_gets_an_error_and_does_no_harm(calling):
    code = """
guest.send(b''); socket.send_fds(guest, [b'+'], [0]); unfinished = connect()
ours = connect(); ours.sendall(b'nonsense'); ours.shutdown(socket.SHUT_WR)
b'damaged' in ours.makefile('rb').read(), tools.echo(1)
"""
    assert await value_of(calling, code) == "(True, 1)"


@pytest.mark.parametrize(
    "code",
    [
        "ours = connect()\nwhile True: ours.sendall(bytes(1000)); time.sleep(0.01)",
        f"ours = connect(); ours.sendall({request_for(bytes(64))!r}[:9]); time.sleep(600)",
        "from roundpen_guest import bridge, values\n"
        "answers = bridge.exchange('echo', ['0' * 64] * 9, [values.encode({'value': bytes(10**6)})] * 9)\n"
        "next(answers); time.sleep(600)",
    ],
    ids=["an endless request", "half a request", "an answer that is never read"],
)
async def test_a_request_that_the_cell_holds_up_does_not_stop_its_clock(calling, code):
    assert (await calling.run_python(code, timeout=0.2)).timed_out
    assert await value_of(calling, "tools.echo(2)") == "2"


async def test_the_oldest_python_calls_too():
    async with LocalCodeExecToolProvider(python=other_python()).open() as sandbox:
        assert (
            await value_of(sandbox.with_bridge(Echo([ECHO])), "tools.map(tools.echo, [b'a', {2}])")
            == "[b'a', {2}]"
        )
