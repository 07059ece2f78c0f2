"""The three ways in which an HTTP/1.1 body ends (RFC 9112 §6), as decoders with one interface.

h11 takes 17 µs for a chunk, which is more than a whole token may cost, so bodies are decoded here.
"""

import re

from msgspec import Struct

Fields = list[tuple[str, str]]

LAST_CHUNK = b"0\r\n\r\n"
MAX_SIZE_LINE_BYTES = 1024  # The limit counts any chunk extensions on the line.
MAX_TRAILER_BYTES = 16 * 1024

_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t\x20-\x7e\x80-\xff]*)?\r\n")
_TRAILER_LINE = re.compile(rb"([-!#$%&'*+.^_`|~0-9A-Za-z]+):([\t\x20-\x7e\x80-\xff]*)\r\n")
_SMALL_READ_BYTES = 16 * 1024
_small_size = {form % size: size for size in range(1, 2048) for form in (b"%x", b"%X")}.get


def chunk(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def whole_chunks(data: bytes) -> bytes | None:
    """Returns the payload if `data` is a few small, whole chunks with no CRLF inside, or else None.

    Nearly every read of a stream is like that, so this is a shortcut past the stepwise decoder.
    """
    parts = data.split(b"\r\n")
    if parts.pop():
        return None
    payloads = parts[1::2]
    return b"".join(payloads) if [*map(_small_size, parts[::2])] == [*map(len, payloads)] else None


class Body(Struct, eq=False, gc=False, kw_only=True):
    """Decodes a body that ends when the connection does. The subclasses decode the other two kinds.

    `feed` never raises, so that the payload before a fault is not lost: check `ended` after each call.
    """

    ended: bool = False
    error: str | None = None  # What was wrong with the framing, if a fault ended the body.
    rest: bytes = b""  # These bytes came after the body's end.

    @property
    def trailers(self) -> Fields:
        return []

    @property
    def bulk_bytes(self) -> int:
        """How many of the next bytes are known to be payload."""
        return 0

    def feed(self, data: bytes) -> bytes:
        """Returns the payload in `data`."""
        return data


class SizedBody(Body):
    _remaining: int

    def __post_init__(self) -> None:
        self.ended = self._remaining == 0

    @property
    def bulk_bytes(self) -> int:
        return self._remaining

    def feed(self, data: bytes) -> bytes:
        wanted = self._remaining
        if len(data) <= wanted:
            self._remaining = wanted - len(data)
            self.ended = not self._remaining
            return data
        self._remaining = 0
        self.ended = True
        self.rest += data[wanted:]
        return data[:wanted]


class ChunkedBody(Body):
    """Decodes a chunked body strictly, since a proxy that guesses at framing can be made to smuggle a request."""

    between_chunks: bool = True
    _line: bytes = b""  # The start of a size line or a trailer whose end has not come yet.
    _remaining: int = 0  # The number of bytes of the current chunk that have yet to come.
    _wants_crlf: bool = False
    _trailers: Fields | None = None  # This is None until the last chunk has been read.
    _trailer_room: int = MAX_TRAILER_BYTES

    @property
    def trailers(self) -> Fields:
        return self._trailers or []

    def feed(self, data: bytes) -> bytes:
        if self.between_chunks and len(data) < _SMALL_READ_BYTES:
            chunks = data.removesuffix(LAST_CHUNK)
            if (payload := whole_chunks(chunks)) is not None:
                if len(chunks) < len(data):
                    self.ended = True
                    self.between_chunks = False
                return payload
        return self._feed_stepwise(data)

    def _feed_stepwise(self, data: bytes) -> bytes:
        pieces = []
        at = 0
        while at < len(data) and not self.ended:
            if self._remaining:
                piece = data[at : at + self._remaining]
                pieces.append(piece)
                self._remaining -= len(piece)
                at += len(piece)
            else:
                end = data.find(b"\n", at) + 1 or len(data)
                self._add_to_line(data[at:end])
                at = end
        if self.error is None:
            self.rest += data[at:]
        self.between_chunks = not (self._line or self._wants_crlf or self.ended) and self._trailers is None
        return b"".join(pieces)

    def _add_to_line(self, piece: bytes) -> None:
        line = self._line + piece
        self._line = b""
        if self._wants_crlf and not b"\r\n".startswith(line):
            self._fail("a chunk is longer than its size says")
        elif len(line) > (MAX_SIZE_LINE_BYTES if self._trailers is None else self._trailer_room):
            self._fail("a chunk's size line, or the trailers, are too long")
        elif not line.endswith(b"\n"):
            self._line = line
        elif self._wants_crlf:
            self._wants_crlf = False
        elif self._trailers is None:
            self._read_size(line)
        else:
            self._read_trailer(line, self._trailers)

    def _read_size(self, line: bytes) -> None:
        match = _SIZE_LINE.fullmatch(line)
        if match is None:
            self._fail("a chunk's size line is malformed")
        elif size := int(match[1], 16):
            self._remaining = size
            self._wants_crlf = True
        else:
            self._trailers = []

    def _read_trailer(self, line: bytes, trailers: Fields) -> None:
        if line == b"\r\n":
            self.ended = True
        elif match := _TRAILER_LINE.fullmatch(line):
            trailers.append((match[1].decode(), match[2].strip(b" \t").decode("latin-1")))
            self._trailer_room -= len(line)
        else:
            self._fail("a trailer is malformed")

    def _fail(self, reason: str) -> None:
        self.ended = True
        self.error = reason
