"""Inflates a body that came compressed although `identity` was asked for."""

import zlib


class Inflater:
    __slots__ = ("_max_bytes", "_queued", "_stream", "pending")

    def __init__(self, max_bytes: int) -> None:
        self.pending = False  # What has come may hold more output, which `feed(b"")` returns.
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It accepts a gzip or a zlib header.
        self._max_bytes = max_bytes
        self._queued = b""

    def feed(self, data: bytes) -> bytes:
        """Returns at most `max_bytes`. Raises ValueError if the body is corrupt."""
        if self._stream.eof:
            return b""  # zlib would keep whatever follows the end, without limit.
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
