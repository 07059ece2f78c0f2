"""Reads and writes HTTP/1.1 heads.

An ordinary head is read by a pattern. Any other is left to h11, which takes five times as long. We then refuse a few
things that h11 accepts, but that are unsafe in a proxy.

Text is Latin-1, so that every byte survives. Heads are always rebuilt, never relayed raw.
"""

import re
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TypeVar

import h11
from msgspec import Struct

from rawproxy.wire.body import LAST_CHUNK, Body, ChunkedBody, Fields, SizedBody

MAX_FIELDS = 100
# We refuse a larger Content-Length. h11 allows 20 digits, which could overflow the next server's integers.
MAX_LENGTH = 2**63 - 1
MAX_KNOWN_LINES = 1024
MAX_KNOWN_LINE_CHARS = 256

_MAX_LENGTH_DIGITS = len(str(MAX_LENGTH))
_BLANK_LINE = re.compile(rb"\n\r?\n")
# Matches a control character, or a CR with no LF after it. h11 would refuse such a CR too, but takes quadratic time to
# do so after a run of spaces.
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[-A-Za-z0-9._~%]*)(:[0-9]*)?")
_ABSOLUTE_TARGET = re.compile(r"https?://([^/?]*)/?(.*)", re.IGNORECASE)
_ORDINARY_REQUEST = re.compile(r"(GET|POST) (/[!-\"$-~]*+) HTTP/1\.1")
_ORDINARY_RESPONSE = re.compile(r"HTTP/1\.1 ([2-5][0-9][0-9]) ([ -~]*+)")
_ORDINARY_FIELD = re.compile(r"([-!#$%&'*+.^_`|~0-9A-Za-z]++): ([!-~][ -~]*+)(?<! )")
_REASONS = {status.value: status.phrase for status in HTTPStatus}
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("Host", "-")])
_UPGRADE_OFFER = h11.Request(method="GET", target="/", headers=[("Host", "-"), ("Upgrade", "-")])

T = TypeVar("T")


class BadHead(Exception):
    """A head that we refuse. The message never quotes the head, which may hold a key."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Head(Struct, gc=False):
    version: str  # Either "1.0" or "1.1".
    lines: list[str]  # Each field as `Name: value`, in the order and the letter case in which it was sent.
    headers: dict[str, str]  # The fields by lower-case name. Repeats are joined by commas.
    chunked: bool
    length: int | None

    @property
    def fields(self) -> Fields:
        return [line.partition(": ")[::2] for line in self.lines]

    def tokens(self, name: str) -> set[str]:
        """Returns the items of a header whose value is a list, in lower case."""
        value = self.headers.get(name)
        return {token.strip() for token in value.lower().split(",")} - {""} if value else set()

    @property
    def keep_alive(self) -> bool:
        is_usual = self.headers.get("connection", "keep-alive") == "keep-alive"
        return self.version == "1.1" and (is_usual or "close" not in self.tokens("connection"))


class Request(Head):
    method: str
    target: str  # The path and query, as they were sent.

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    def body(self) -> Body:
        return ChunkedBody() if self.chunked else SizedBody(self.length or 0)


class Response(Head):
    status: int
    reason: str

    def body(self, method: str) -> Body:
        """Returns a decoder for the body, by the rules of RFC 9112 §6.3."""
        if has_no_body(method, self.status):
            return SizedBody(0)
        if self.chunked:
            return ChunkedBody()
        return Body() if self.length is None else SizedBody(self.length)


def has_no_body(method: str, status: int) -> bool:
    return method == "HEAD" or status < 200 or status in (204, 304)


class HeadSplitter(Struct, eq=False, gc=False):
    """Collects bytes until a head is whole. It enforces the size limit, which h11 skips for a head in one read."""

    _max_bytes: int
    _buffer: bytearray | None = None  # Most heads come in one piece, and need none.

    @property
    def started(self) -> bool:
        # Some clients send an empty line after a body, so that line does not count as the start of a head.
        return bytes(self._buffer or b"") not in (b"", b"\r\n")

    def feed(self, data: bytes) -> tuple[bytes, bytes] | None:
        """Returns the head and the bytes after it, or None if the head is not whole yet.

        After returning a head, the splitter is ready for the next one.
        """
        if not self._buffer and data[:1] > b" " and (blank := _BLANK_LINE.search(data, 0, self._max_bytes)):
            end = blank.end()
            return data[:end], data[end:]
        buffer = self._buffer = self._buffer or bytearray()
        searched = max(len(buffer) - 2, 0)
        buffer += data
        if buffer and buffer[0] <= 0x20 and buffer[0] not in b"\r\n":
            raise BadHead(400, "this is not HTTP/1.1; is it TLS?")
        blank = _BLANK_LINE.search(buffer, searched)
        if (blank.end() if blank else len(buffer)) > self._max_bytes:
            raise BadHead(431, f"the head is over {self._max_bytes} bytes (limits.head)")
        if blank is None:
            return None
        self._buffer = None
        return bytes(buffer[: blank.end()]), bytes(buffer[blank.end() :])


class _Unusual(Exception):
    """The head is not plainly valid, so h11 must judge it."""


class _KnownLines(dict[str, T]):
    """Maps a line to what `read` makes of the pattern's match. Raises _Unusual for a line that does not match.

    A peer sends nearly the same lines in every head, so each is checked once and then remembered.
    """

    def __init__(self, pattern: re.Pattern[str], read: Callable[[re.Match[str]], T]) -> None:
        self._pattern = pattern
        self._read = read

    def __missing__(self, line: str) -> T:
        found = self._pattern.fullmatch(line)
        if found is None:
            raise _Unusual
        meaning = self._read(found)
        if len(line) <= MAX_KNOWN_LINE_CHARS:
            if len(self) >= MAX_KNOWN_LINES:
                self.clear()
            self[line] = meaning
        return meaning


_read_request_line = _KnownLines(_ORDINARY_REQUEST, lambda found: (found[1], found[2])).__getitem__
_read_status_line = _KnownLines(_ORDINARY_RESPONSE, lambda found: (int(found[1]), found[2])).__getitem__
_read_field = _KnownLines(_ORDINARY_FIELD, lambda found: (found[1].lower(), found[2])).__getitem__
_check_host = _KnownLines(_HOST, bool).__getitem__


def parse_request(raw: bytes) -> Request:
    lines = raw.decode("latin-1").split("\r\n")
    try:
        method, target = _read_request_line(lines.pop(0))
        headers, chunked, length = _read_fields(lines)
        _check_host(headers.get("host", " "))
        return Request("1.1", lines, headers, chunked, length, method, target)
    except _Unusual:
        pass
    return _parse_any_request(raw)


def parse_response(raw: bytes, *, upgrade_offered: bool = False) -> Response:
    lines = raw.decode("latin-1").split("\r\n")
    try:
        status, reason = _read_status_line(lines.pop(0))
        headers, chunked, length = _read_fields(lines)
        return Response("1.1", lines, headers, chunked, length, status, reason)
    except _Unusual:
        pass
    return _parse_any_response(raw, upgrade_offered)


def _read_fields(lines: list[str]) -> tuple[dict[str, str], bool, int | None]:
    """Returns a head's `headers`, `chunked` and `length`, or raises _Unusual.

    It removes the two empty items that the head's blank line has left at the end of `lines`.
    """
    if not 2 <= len(lines) <= MAX_FIELDS + 2 or lines.pop() or lines.pop():
        raise _Unusual
    headers = dict(map(_read_field, lines))
    if len(headers) < len(lines):
        # Some field is repeated. If it is a framing field, the comma that joins its values fails the checks below.
        headers = _by_name(map(_read_field, lines))
    length = headers.get("content-length")
    if "transfer-encoding" in headers:
        if headers["transfer-encoding"] != "chunked" or length is not None:
            raise _Unusual
        return headers, True, None
    if length is None:
        return headers, False, None
    if not length.isdigit() or len(length) >= _MAX_LENGTH_DIGITS:
        raise _Unusual
    return headers, False, int(length)


def _by_name(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in fields:
        name = name.lower()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _parse_any_request(raw: bytes) -> Request:
    if raw.startswith((b"\n", b"\r\n")):
        raw = raw.partition(b"\n")[2]  # RFC 9112 §2.2 advises skipping one empty line.
    event = _parse(h11.Connection(h11.SERVER), raw)
    assert isinstance(event, h11.Request)
    request = Request(*_common_parts(event), event.method.decode(), event.target.decode())
    # The host in an absolute target overrides the Host header (RFC 9112 §3.2.2).
    if absolute := _ABSOLUTE_TARGET.fullmatch(request.target):
        request.headers["host"] = absolute[1]
        request.target = "/" + absolute[2]
    if not _HOST.fullmatch(request.headers.get("host", "")):
        raise BadHead(400, "the Host header is malformed")
    if request.method == "CONNECT":
        raise BadHead(501, "CONNECT is not supported")
    if not request.target.startswith("/") or "#" in request.target:
        raise BadHead(400, "the request target is not a path")
    return request


def _parse_any_response(raw: bytes, upgrade_offered: bool) -> Response:
    parser = h11.Connection(h11.CLIENT)
    if raw.startswith(b"1", len(b"HTTP/1.1 ")):
        # h11 refuses a 1xx unless it has seen a request, and a 101 unless that offered an upgrade.
        parser.send(_UPGRADE_OFFER if upgrade_offered else _ANY_REQUEST)
    event = _parse(parser, raw)
    assert isinstance(event, h11.Response | h11.InformationalResponse)
    return Response(*_common_parts(event), event.status_code, event.reason.decode("latin-1"))


def _parse(parser: h11.Connection, raw: bytes) -> object:
    if raw.count(b"\n") > MAX_FIELDS + 2:
        raise BadHead(431, f"the head has over {MAX_FIELDS} fields")
    if _CONTROL.search(raw):
        raise BadHead(400, "the head holds a control character")
    parser.receive_data(raw)
    try:
        return parser.next_event()
    except h11.ProtocolError as error:
        if error.error_status_hint == 501:
            raise BadHead(501, "the only transfer coding supported is a lone `chunked`") from None
        raise BadHead(400, "the head is malformed") from None


def _common_parts(
    event: h11.Request | h11.Response | h11.InformationalResponse,
) -> tuple[str, list[str], dict[str, str], bool, int | None]:
    version = event.http_version.decode()
    if version not in ("1.0", "1.1"):
        raise BadHead(505, "only HTTP/1.0 and HTTP/1.1 are supported")
    fields = [(name.decode(), value.decode("latin-1")) for name, value in event.headers.raw_items()]
    headers = _by_name(fields)
    if "transfer-encoding" in headers and ("content-length" in headers or version == "1.0"):
        raise BadHead(400, "ambiguous framing: Transfer-Encoding with Content-Length, or in HTTP/1.0")
    length = int(headers["content-length"]) if "content-length" in headers else None
    if (length or 0) > MAX_LENGTH:
        raise BadHead(413, "the Content-Length is absurdly large")
    is_chunked = "transfer-encoding" in headers  # h11 accepts no other coding.
    return version, [*map(": ".join, fields)], headers, is_chunked, length


def request_head(method: str, target: str, fields: Iterable[tuple[str, str]]) -> bytes:
    return _head(f"{method} {target} HTTP/1.1", fields)


def response_head(status: int, fields: Iterable[tuple[str, str]], reason: str | None = None) -> bytes:
    return _head(f"HTTP/1.1 {status} {reason or _REASONS.get(status, '')}", fields)


def last_chunk(trailers: Fields) -> bytes:
    return _head("0", trailers) if trailers else LAST_CHUNK


def _head(first_line: str, fields: Iterable[tuple[str, str]]) -> bytes:
    lines = [first_line, *map(": ".join, fields), "", ""]
    text = "\r\n".join(lines)
    if not text.count("\r") == text.count("\n") == len(lines) - 1:
        raise ValueError("a line break inside a head's field")
    return text.encode("latin-1")
