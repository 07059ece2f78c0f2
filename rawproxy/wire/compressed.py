"""Inflates a request's body a step at a time, so that its caller can stop at a limit, and let other work in between."""

import importlib
import sys
import zlib
from collections.abc import Iterator
from typing import Any

STEP_BYTES = 256 * 1024  # One step of `inflate` takes in, and gives out, at most this many bytes.
MAX_MEMBERS = 1024  # A body may be several compressed members in a row, and each costs a step.


def _gzip() -> tuple[Any, type[Exception]]:
    return zlib.decompressobj(zlib.MAX_WBITS | 16), zlib.error


def load_zstd() -> Any:
    """Imports and returns the zstd module. The import is put off because few clients send zstd, and it takes memory."""
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def _zstd() -> tuple[Any, type[Exception]]:
    return load_zstd().ZstdDecompressor(), load_zstd().ZstdError


DECOMPRESSORS = {"gzip": _gzip, "x-gzip": _gzip, "zstd": _zstd}  # Each returns a decompressor and its kind of error.


def inflate(body: bytes, coding: str) -> Iterator[bytes]:
    """Yields the inflated body in pieces, which may be empty. Raises ValueError if it is not valid in `coding`."""
    at = 0
    for _ in range(MAX_MEMBERS):
        decompressor, corrupt = DECOMPRESSORS[coding]()
        piece = b""
        while not decompressor.eof:
            # The output hit the limit, so some input may be unread. zlib hands that input back, and zstd keeps it.
            if len(piece) == STEP_BYTES:
                given = getattr(decompressor, "unconsumed_tail", b"")
            elif given := body[at : at + STEP_BYTES]:
                at += len(given)
            else:
                raise ValueError("is cut short")
            try:
                piece = decompressor.decompress(given, STEP_BYTES)
            except corrupt:
                raise ValueError("is corrupt") from None
            yield piece
        at -= len(decompressor.unused_data)
        if at == len(body):
            return
    raise ValueError(f"has over {MAX_MEMBERS} members")
