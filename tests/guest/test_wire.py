from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundpen.guest import wire

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
frames = st.tuples(st.sampled_from(wire.KINDS), st.integers(0, 2**32 - 1), st.binary(max_size=40))
cuts = st.lists(st.integers(0, 400), max_size=8)


def encode(kind, number, payload):
    return wire.HEADER.pack(kind, number, len(payload)) + payload


def decode(data, cuts):
    decoder = wire.Decoder()
    pieces = (data[start:end] for start, end in pairwise([0, *sorted(cuts), None]))
    return [frame for piece in pieces for frame in decoder.feed(piece)]


@seeded
@given(st.lists(frames, max_size=10), cuts)
def test_frames_arrive_whole_however_they_are_cut_with_control_first(sent, cuts):
    outbox = wire.Outbox()
    for frame in sent:
        outbox.put(*frame)
    assert decode(outbox.take(), cuts) == sorted(sent, key=lambda frame: frame[0] in (wire.DATA, wire.END))


@seeded
@given(
    st.lists(frames, min_size=1, max_size=5), st.lists(st.tuples(st.integers(0), st.integers(0, 255))), cuts
)
def test_damaged_bytes_are_refused_or_read_as_just_the_frames_that_they_spell(sent, damage, cuts):
    data = bytearray(b"".join(encode(*frame) for frame in sent))
    for place, byte in damage:
        data[place % len(data)] = byte
    try:
        read = decode(data, cuts)
    except wire.ProtocolError:
        with pytest.raises(wire.ProtocolError):
            decode(data, [])
    else:
        assert all(kind in wire.KINDS for kind, _, _ in read)
        assert data.startswith(b"".join(encode(*frame) for frame in read))


@seeded
@given(st.integers(wire.MAX_PAYLOAD + 1, 2**32 - 1))
def test_a_huge_frame_is_refused_by_its_header(length):
    with pytest.raises(wire.ProtocolError):
        wire.Decoder().feed(wire.HEADER.pack(wire.DATA, 1, length))


@settings(seeded, max_examples=20)
@given(st.integers(0, 3 * wire.WINDOW), st.lists(st.integers(1, 2 * wire.WINDOW), max_size=6))
def test_a_stream_never_stalls_or_overruns_its_window_at_any_pace_of_reading(size, pulls):
    data, received = (bytes(range(251)) * (size // 251 + 1))[:size], b""
    out, back = wire.Outbox(), wire.Outbox()
    sender, receiver, rest = wire.Flow(1, out), wire.Flow(1, back), memoryview(data)
    for limit in [*pulls, *[wire.WINDOW] * 4]:
        rest = sender.push(rest)
        for outbox, flow in ((out, receiver), (back, sender)):
            while outbox:
                for kind, _, payload in wire.Decoder().feed(outbox.take()):
                    flow.accept(kind, payload)
            assert len(receiver.inbox) <= wire.WINDOW
            received += receiver.pull(limit) if flow is receiver else b""
    assert (len(received), received == data) == (size, True)
