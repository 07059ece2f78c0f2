"""The fuzzers' properties on seeded input, valid and damaged, and on what fuzzing has found."""

import random

import pytest

from fuzz import pump, reader, wire
from fuzz.seeds import SEEDS
from rawproxy.wire.body import ChunkedBody

CHECKS = {name: getattr({"reader": reader, "pump": pump, "lane": pump}.get(name, wire), name) for name in SEEDS}
SCRAPS = [
    b"\r",
    b"\n",
    b"\r\n",
    b"\n\n",
    b" ",
    b"\t",
    b":",
    b";",
    b"0",
    b"f",
    b"\0",
    b"\xe4\xbd",
    b'"',
    b"\\",
    b"a" * 190,
]

FOUND = [
    ("events", b"\xef\xbb\xbf" + b"a" * 199 + b"\n"),  # a BOM counted against the limit only in an unfinished line
]


def damaged(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        borrowed = data[rng.randint(0, len(data)) :][: rng.randint(0, 80)]
        data = data[:start] + rng.choice([b"", borrowed, *SCRAPS]) + data[start + rng.choice([0, 0, 1, 5]) :]
    return data


@pytest.mark.parametrize("name", CHECKS)
def test_on_valid_and_damaged_input(name):
    rng = random.Random(name)
    for seed in SEEDS[name]:
        CHECKS[name](seed)
        for _ in range({"reader": 30, "pump": 3}.get(name, 200)):
            CHECKS[name](damaged(seed, rng))


@pytest.mark.parametrize(("name", "data"), FOUND)
def test_on_what_fuzzing_found(name, data):
    CHECKS[name](data)


def valid_chunks(rng):
    """Plain ones, which the fast path takes, and those with all that the standard allows."""
    for _ in range(rng.randint(0, 12)):
        size = rng.choice([1, 2, 9, 10, 16, 171, 2047, 2048])
        plain = rng.random() < 0.7
        payload = b"".join(rng.choices([b"a", b"\n"] if plain else [b"\r\n", b"1", b"0", b"a"], k=size))[:size]
        size_line = b"%x" if plain else rng.choice([b"%X", b"00%x", b"%x;a=b", b'%x;a="1"', b"%x "])
        yield size_line % size + b"\r\n" + payload + b"\r\n"


@pytest.mark.parametrize("seed", range(4))
def test_the_chunk_decoder_agrees_with_h11_on_valid_input(seed):
    rng = random.Random(seed)
    for _ in range(100):
        ending = rng.choice([b"0\r\n\r\n", b"000;a\r\nA: b\r\nC:\r\n\r\n"]) + rng.choice([b"", b"1\r\na\r\n"])
        chunks = [*valid_chunks(rng), ending]
        data = b"".join(chunks)
        for pieces in [chunks, [b"".join(chunks[:-1]), ending], *wire.splits(data)]:
            body = ChunkedBody()
            payload = b"".join(map(body.feed, pieces))
            assert (body.ended, body.error) == (True, None)
            assert (payload, body.rest) == wire.dechunk_with_h11(data)


def test_plain_chunks_do_take_the_fast_path(monkeypatch):
    monkeypatch.delattr(ChunkedBody, "_feed_stepwise")
    assert ChunkedBody().feed(b"3\r\na\n\n\r\nA\r\n0123456789\r\n") == b"a\n\n0123456789"
