"""Finds where UTF-8 may be cut, so that no write ends inside a character."""


def unfinished_tail(data: bytes | bytearray) -> int:
    """Returns how many of the last bytes, 0 to 3, are the start of a character whose rest has not come."""
    for back in range(1, min(len(data), 3) + 1):
        byte = data[-back]
        if byte < 0x80:
            return 0
        if byte >= 0xC0:
            if not 0xC2 <= byte <= 0xF4:
                return 0  # No character starts with this byte, so there is nothing to wait for.
            length = 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
            return back if back < length else 0
    return 0


class BoundaryBuffer:
    """Passes every byte on unchanged, but holds an unfinished character back until the rest of it comes."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = b""

    def feed(self, data: bytes) -> bytes:
        data = self.held + data
        if not data or data[-1] < 0x80:
            self.held = b""
            return data
        whole = len(data) - unfinished_tail(data)
        self.held = data[whole:]
        return data[:whole]
