"""What must hold of each parser in `rawproxy.wire` for any bytes at all. Each function raises if it does not."""

import codecs
import contextlib
import gzip
import itertools
import random
import re
import struct
import zlib

import h11

from rawproxy.wire import compressed, eventstream, heads, sse
from rawproxy.wire.body import ChunkedBody
from rawproxy.wire.utf8 import BoundaryBuffer

SMALL_LIMIT = 200  # It is small so that short inputs reach it.


def splits(data: bytes) -> list[list[bytes]]:
    """Returns ways to cut `data` into reads: at random, at line ends and, if it is short, after every byte.

    The same data always gets the same cuts.
    """
    rng = random.Random(zlib.crc32(data))
    line_ends = [found.end() for found in re.finditer(rb"\n", data)]
    ways = [
        [rng.randint(0, len(data)) for _ in range(rng.randint(1, 8))],
        [end for end in line_ends if rng.random() < 0.5],
    ]
    if len(data) <= 2 * SMALL_LIMIT:
        ways.append(list(range(len(data))))
    return [[data[start:end] for start, end in itertools.pairwise(sorted({0, len(data), *cuts}))] for cuts in ways]


def chunked(data: bytes) -> None:
    """Any split gives the same result, the fast path agrees with the slow one, and h11 agrees with what we accept."""
    whole = _dechunk([data], ChunkedBody._feed_stepwise)
    for pieces in [[data], *splits(data)]:
        assert _dechunk(pieces, ChunkedBody.feed) == whole
    payload, ended, failed, _, rest = whole
    if ended and not failed:
        with contextlib.suppress(_KnownRefusal):
            assert dechunk_with_h11(data) == (payload, rest)


def _dechunk(pieces, feed):
    body = ChunkedBody()
    payload = b"".join(feed(body, piece) for piece in pieces)
    return payload, body.ended, body.error is not None, body.trailers, body.rest


class _KnownRefusal(Exception):
    """h11 refuses something that we accept on purpose."""


_KNOWN_REFUSALS = (
    # It checks framing fields among trailers as if they were in a head. We never pass those on.
    r"Content-Length|Transfer-Encoding",
    # RFC 9112 §7.1.1 allows blanks before a chunk's extension.
    r"illegal chunk header: bytearray\(b.[0-9A-Fa-f]+( |\\t)+;",
)


def dechunk_with_h11(data: bytes) -> tuple[bytes, bytes]:
    parser = h11.Connection(h11.SERVER)
    payload = b""
    parser.receive_data(b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + data)
    parser.next_event()
    try:
        while isinstance(event := parser.next_event(), h11.Data):
            payload += event.data
    except h11.RemoteProtocolError as error:
        if any(re.search(refusal, str(error)) for refusal in _KNOWN_REFUSALS):
            raise _KnownRefusal from None
        raise
    assert isinstance(event, h11.EndOfMessage)
    return payload, parser.trailing_data[0]


def events(data: bytes) -> None:
    """Any split gives the same events, and reaches the size limit at the same point."""
    for parser in (sse.EventParser, sse.LineParser):
        for limit in (SMALL_LIMIT, len(data) + 1):
            whole = _events(parser(limit), [data])
            for pieces in splits(data):
                assert _events(parser(limit), pieces) == whole


def _events(parser, pieces):
    found = []
    for piece in pieces:
        found += parser.feed(piece)
        if parser.overflowed:
            return [*found, "overflow"]
    return found + parser.close()


def messages(data: bytes) -> None:
    """Any split gives the same messages and the same fault, also where the checksums are right and the rest is not."""
    for stream in (data, signed_message(data[1:], data[0] if data else 0) * 2):
        for limit in (SMALL_LIMIT, len(stream)):
            whole = _messages(limit, [stream])
            for pieces in splits(stream):
                assert _messages(limit, pieces) == whole


def _messages(limit, pieces):
    parser = eventstream.MessageParser(limit)
    return [message for piece in pieces for message in parser.feed(piece)], parser.fault


def signed_message(content: bytes, header_bytes: int) -> bytes:
    """A message of an AWS event stream, with its lengths and checksums. `content` is its headers, then its payload."""
    lengths = struct.pack(">II", len(content) + 16, header_bytes)
    message = lengths + zlib.crc32(lengths).to_bytes(4) + content
    return message + zlib.crc32(message).to_bytes(4)


def head(data: bytes) -> None:
    """Any split finds the same head, BadHead is the only error, and a rebuilt head means what the first did."""
    whole = _find_head([data])
    for pieces in splits(data):
        assert _find_head(pieces) == whole
    if not isinstance(whole, tuple):
        return
    if request := _parsed(heads.parse_request, whole[0]):
        assert not (request.chunked and request.length is not None)
        fields = [("Host", "a"), *[field for field in request.fields if field[0].lower() != "host"]]
        again = heads.parse_request(heads.request_head(request.method, request.target, fields[: heads.MAX_FIELDS]))
        assert (again.method, again.target, again.fields) == (
            request.method,
            request.target,
            fields[: heads.MAX_FIELDS],
        )
    if response := _parsed(heads.parse_response, whole[0]):
        again = heads.parse_response(heads.response_head(response.status, response.fields, response.reason))
        assert (again.status, again.fields) == (response.status, response.fields)


def _find_head(pieces):
    splitter = heads.HeadSplitter(2 * SMALL_LIMIT)
    for index, piece in enumerate(pieces):
        try:
            if found := splitter.feed(piece):
                return found[0], b"".join([found[1], *pieces[index + 1 :]])
        except heads.BadHead as error:
            return error.status
    return None


def _parsed(parse, raw):
    with contextlib.suppress(heads.BadHead):
        return parse(raw)
    return None


def utf8(data: bytes) -> None:
    """No byte changes, at most three are held, and no write ends inside a character, whatever surrounds it."""
    text = data.decode(errors="surrogateescape")
    boundaries = {0, *itertools.accumulate(len(each.encode(errors="surrogateescape")) for each in text)}
    for pieces in splits(data):
        buffer = BoundaryBuffer()
        written = b""
        for piece in pieces:
            written += buffer.feed(piece)
            assert len(written) in boundaries
            assert len(buffer.held) <= 3
        assert written + buffer.held == data
        assert not buffer.held or codecs.decode(data, errors="replace").endswith("\ufffd")


def inflating(data: bytes) -> None:
    """`inflate` gives bounded pieces or raises ValueError. For gzip, it agrees with the standard library."""
    for coding in "gzip", "zstd":
        with contextlib.suppress(ValueError):
            pieces = list(itertools.islice(compressed.inflate(data, coding), 64))
            assert max(map(len, pieces)) <= compressed.STEP_BYTES
            if coding == "gzip" and len(pieces) < 64:
                assert b"".join(pieces) == gzip.decompress(data)
