"""Inflates a response body that came compressed, although we asked for `Accept-Encoding: identity`."""

import zlib


class Inflater:
    __slots__ = ("_max_bytes", "_queued", "_stream", "pending")

    def __init__(self, max_bytes: int) -> None:
        self.pending = False  # Whether the input so far may hold more output, which `feed(b"")` would return.
        # Adding 32 makes zlib accept either a gzip or a zlib header.
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._max_bytes = max_bytes
        self._queued = b""

    def feed(self, data: bytes) -> bytes:
        """Returns up to `max_bytes` of inflated data, and keeps unread input. Raises ValueError if it is corrupt."""
        if self._stream.eof:
            return b""  # Bytes after the end are dropped, since zlib would keep them without limit.
        try:
            inflated = self._stream.decompress(self._queued + data, self._max_bytes)
        except zlib.error:
            raise ValueError("a corrupt compressed body") from None
        self._queued = self._stream.unconsumed_tail
        self.pending = len(inflated) == self._max_bytes and not self._stream.eof
        return inflated

    def queue(self, data: bytes) -> None:
        """Keeps `data` for a later `feed`."""
        self._queued += data
