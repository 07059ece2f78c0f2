"""Rewrites Bedrock's binary event streams as server-sent events, so that one reader and one fast path serve both."""

import re
from binascii import a2b_base64
from collections.abc import Mapping

import msgspec

from rawproxy.llm.jsonio import dumps, loads
from rawproxy.wire.eventstream import MessageParser

WHOLE = "whole"  # A whole answer becomes one event of this name.

_LEADING_TYPE = re.compile(rb'\{"type": ?"(\w+)"')
# An SSE field must be one line. Replacing line breaks is safe, since in JSON they can only be white space.
_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")


class _Chunk(msgspec.Struct):
    encoded: str = msgspec.field(name="bytes")


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Unwrapper:
    """Turns one answer's bytes into SSE. Bad framing becomes an `error` event, as a vendor's exception does."""

    __slots__ = ("_max_event", "_parser", "_whole")

    def __init__(self, max_event: int) -> None:
        self._max_event = max_event
        self._parser = MessageParser(max_event)
        self._whole: bool | None = None  # Whether the body is one JSON document. The first byte tells.

    def feed(self, data: bytes) -> bytes:
        if self._whole is None and data:
            # A binary message starts with its length, and one that started with `{` would be two gigabytes long.
            self._whole = data.startswith(b"{")
            if self._whole:
                return b"event: %b\ndata: %b" % (WHOLE.encode(), data.translate(_ON_ONE_LINE))
        if self._whole:
            return data.translate(_ON_ONE_LINE)
        events = [_event(headers, payload) for headers, payload in self._parser.feed(data)]
        if self._parser.fault:
            events.append(_error(None, f"sent {self._parser.fault}"))
        return b"".join(events)

    def close(self) -> bytes:
        return b"\n\n" if self._whole else b""

    def rechunk(self, read: bytes) -> bytes:
        """Converts a read for the pump: each HTTP chunk with one message becomes a chunk with one SSE event.

        It returns no bytes if the read is anything else.

        It changes no state, so the same read may still go to `feed`.
        """
        if not self._parser.between_messages:
            return b""
        parser = MessageParser(self._max_event)
        chunks = []
        at = 0
        while at < len(read):
            start = read.find(b"\r\n", at) + 2
            end = start + int.from_bytes(read[start : start + 4])  # A message starts with its length.
            if read[at:start].lower() != b"%x\r\n" % (end - start) or read[end : end + 2] != b"\r\n":
                return b""
            if not (messages := parser.feed(read[start:end])):
                return b""
            event = _event(*messages[0])
            chunks.append(b"%x\r\n%b\r\n" % (len(event), event))
            at = end + 2
        return b"".join(chunks)


def _event(headers: Mapping[str, str], payload: bytes) -> bytes:
    name = headers.get(":event-type", "")
    if name == "chunk":  # The payload holds an event of the model's own API, in base64.
        try:
            payload = a2b_base64(_decode_chunk(payload).encoded)
        except (ValueError, RecursionError):
            return _error(None, "sent a malformed frame")
        found = _LEADING_TYPE.match(payload)
        if found is None:
            return b"data: %b\n\n" % payload.translate(_ON_ONE_LINE)
        return b"event: %b\ndata: %b\n\n" % (found[1], payload.translate(_ON_ONE_LINE))
    if name.isalnum() and not name.endswith("Exception"):
        return b"event: %b\ndata: %b\n\n" % (name.encode(), payload.translate(_ON_ONE_LINE))
    code = headers.get(":exception-type") or headers.get(":error-code") or name
    return _error(code, headers.get(":error-message") or _message(payload) or code or "sent a malformed frame")


def _message(payload: bytes) -> object:
    try:
        document = loads(payload)
        return document.get("message") or document.get("Message") or document.get("originalMessage")
    except (ValueError, AttributeError):
        return None


def _error(code: str | None, message: object) -> bytes:
    return b"event: error\ndata: %b\n\n" % dumps({"error": {"code": code, "message": message}})
