"""Parses a large frame that is only relayed, and leaves its images and audio in the frame's own bytes.

To make a string of an image is to copy it in one go. On new pages that holds up every stream for up to 4 ms a MiB.
"""

import secrets
from typing import Any

import msgspec

from rawproxy.llm import sizes
from rawproxy.llm.jsonio import loads_clean

MAX_OUTLINE_BYTES = 64 * 1024  # We visit each value of the rest in Python, so the rest must be small.

_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def parse_around_media(data: bytes) -> Any:
    """Does what `loads_clean` does, but each large attached file may be left as a `Raw` view of `data`."""
    view = memoryview(data)
    files: dict[str, msgspec.Raw] = {}  # Each is under the random name that stands for it in the outline.
    pieces: list[bytes | memoryview] = []
    done = 0
    for opening, closing in sizes.attachments(data):
        string = view[opening : closing + 1]
        if len(string) > sizes.LARGE_EVENT_BYTES and _is_ascii_string(string):
            name = secrets.token_hex(16)
            files[name] = msgspec.Raw(string)
            pieces += view[done:opening], f'"{name}"'.encode()
            done = closing + 1
    pieces.append(view[done:])
    if sum(map(len, pieces)) > MAX_OUTLINE_BYTES:
        return loads_clean(data)
    try:
        return _with_files(loads_clean(b"".join(pieces)), files)
    except RecursionError:
        return loads_clean(data)


def _is_ascii_string(text: memoryview) -> bool:
    """Whether this is one valid JSON string. It must be ASCII, since msgspec does not check the UTF-8 that it skips."""
    try:
        _check_json(text)
    except ValueError:
        return False
    return all(bytes(text[at : at + sizes.SCAN_BYTES]).isascii() for at in range(0, len(text), sizes.SCAN_BYTES))


def _with_files(value: Any, files: dict[str, msgspec.Raw]) -> Any:
    if isinstance(value, dict):
        return {name: _with_files(member, files) for name, member in value.items()}
    if isinstance(value, list):
        return [_with_files(item, files) for item in value]
    return files.get(value, value) if isinstance(value, str) else value
