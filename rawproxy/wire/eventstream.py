"""AWS's binary event streams (application/vnd.amazon.eventstream), split into messages however the bytes were cut.

A message is its total length, its headers' length, a CRC-32 of those two, the headers, the payload, and a CRC-32 of
all that. Numbers are big-endian.
"""

import functools
import struct
from collections.abc import Mapping
from zlib import crc32

Message = tuple[Mapping[str, str], bytes]  # A message's headers (only those with string values) and its payload.

MAX_HEADER_BYTES = 4096  # The format allows 128 KiB, but Bedrock sends about 100 bytes.

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_BYTES, _STRING = 6, 7  # A header value of these two types starts with its length.
# The size in bytes of each other type of header value: true, false, four integers, a time and a UUID.
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class MessageParser:
    """Splits a stream into messages.

    `feed` never raises, so that the messages before a bad one are not lost. Check `fault` after each call.
    """

    __slots__ = ("_held", "_max_bytes", "_wanted", "fault")

    def __init__(self, max_bytes: int) -> None:
        self.fault: str | None = None  # What was wrong with the first bad message. Nothing after it is read.
        self._max_bytes = max_bytes
        self._held = bytearray()
        self._wanted = 0  # The next message cannot be complete until this many bytes are held.

    @property
    def between_messages(self) -> bool:
        return not self._held

    def feed(self, data: bytes) -> list[Message]:
        if self.fault:
            return []
        if self._held:
            self._held += data
            if len(self._held) < self._wanted:
                return []
            data = bytes(self._held)
            self._held.clear()
        messages: list[Message] = []
        try:
            self._held += data[self._split(data, messages) :]
        except ValueError as error:
            self.fault = str(error)
        return messages

    def _split(self, data: bytes, messages: list[Message]) -> int:
        """Appends the whole messages in `data` to `messages`, and returns the offset at which the last one ends."""
        start = 0
        size = len(data)
        self._wanted = _PRELUDE.size
        while size - start >= _PRELUDE.size:
            total, header_bytes, checksum = _PRELUDE.unpack_from(data, start)
            if crc32(data[start : start + 8]) != checksum:
                raise ValueError("an event with a wrong checksum")
            if total > self._max_bytes:
                raise ValueError(f"an event of over {self._max_bytes} bytes (limits.event)")
            headers_start = start + _PRELUDE.size
            payload_start = headers_start + header_bytes
            payload_end = start + total - _CHECKSUM_BYTES
            if payload_start > payload_end or header_bytes > MAX_HEADER_BYTES:
                raise ValueError("an event with impossible lengths")
            if start + total > size:
                self._wanted = total
                break
            if crc32(data[start:payload_end]) != int.from_bytes(data[payload_end : start + total]):
                raise ValueError("an event with a wrong checksum")
            messages.append((_headers(data[headers_start:payload_start]), data[payload_start:payload_end]))
            start += total
        return start


# The result is cached, since nearly every message has the same headers as the one before.
@functools.lru_cache(maxsize=64)
def _headers(block: bytes) -> Mapping[str, str]:
    found = {}
    at = 0
    try:
        while at < len(block):
            type_at = at + 1 + block[at]
            name = block[at + 1 : type_at]
            kind = block[type_at]
            value_at = type_at + 1
            if kind in (_BYTES, _STRING):
                value_at += 2
                at = value_at + int.from_bytes(block[value_at - 2 : value_at])
            else:
                at = value_at + _FIXED_SIZES[kind]
            if kind == _STRING:
                found[name.decode()] = block[value_at:at].decode()
    except (LookupError, UnicodeDecodeError):
        at = -1
    if at != len(block):
        raise ValueError("an event with malformed headers")
    return found
