import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathways_plugin.common.errors import StatusError
from pathways_plugin.protocol import messages
from pathways_plugin.rpc import framing

PAYLOADS = st.lists(st.binary(max_size=40) | st.integers(120, 20000).map(bytes), max_size=5)


def framed(message):
    return framing.prefix(len(message)) + message


def feed_in_pieces(reader, stream, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=12)))
    for start, end in itertools.pairwise([0, *cuts, len(stream)]):
        reader.feed(stream[start:end])
    reader.check_complete()


@given(PAYLOADS, st.data())
def test_messages_come_whole_however_the_bytes_are_cut(payloads, data):
    got = []
    feed_in_pieces(framing.MessageReader(got.append, 20000), b"".join(map(framed, payloads)), data)
    assert got == payloads


@given(PAYLOADS, st.data())
def test_chunks_agree_with_protobuf_however_the_bytes_are_cut(payloads, data):
    chunks = [framed(messages.HostBufferChunk(data=p).SerializeToString()) for p in payloads]
    for payload, chunk in zip(payloads, chunks, strict=True):
        assert not payload or framing.chunk_prefix(len(payload)) + payload == chunk
    got = []
    feed_in_pieces(framing.ChunkReader(got.append), b"".join(chunks), data)
    assert b"".join(got) == b"".join(payloads)


@given(
    st.lists(st.sampled_from([0, 0, 0, 0, 1, 3, 10, 128, 255]), max_size=40).map(bytes), st.data()
)
def test_noise_is_read_or_refused_and_never_invents_data(noise, data):
    for make in (framing.ChunkReader, lambda deliver: framing.MessageReader(deliver, 100)):
        got = []
        with contextlib.suppress(StatusError):
            feed_in_pieces(make(got.append), noise, data)
        assert all(bytes(part) in noise for part in got)


def test_a_message_over_the_limit_is_refused_at_its_prefix():
    with pytest.raises(StatusError, match="101 bytes exceeds 100"):
        framing.MessageReader(print, 100).feed(framing.prefix(101))


@given(PAYLOADS, st.data())
def test_a_judge_sees_the_start_of_a_large_message_and_may_skip_it(payloads, data):
    got, judged = [], []

    def judge(head, size):
        judged.append(head)
        return size % 2

    reader = framing.MessageReader(got.append, 30, judge)
    feed_in_pieces(reader, b"".join(map(framed, payloads)), data)
    assert got == [payload for payload in payloads if len(payload) <= 30 or len(payload) % 2]
    assert set(judged) == {payload[:256] for payload in payloads if len(payload) > 30}
