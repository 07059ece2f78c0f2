"""Finds the messages in one direction of a WebSocket (RFC 6455) that has no extensions, and writes new ones."""

from typing import NamedTuple

CONTINUATION = 0
TEXT = 1
CLOSE = 8  # This and the higher opcodes are control frames, which may come between the fragments of a message.

_FINAL = 0x80
_RESERVED = 0x70
_OPCODE = 0x0F
_MASKED = 0x80
_MASK_BYTES = 4
_LENGTH_BYTES = {126: 2, 127: 8}  # These two values say that the real length follows.


class Message(NamedTuple):
    opcode: int
    payload: bytes  # The content, unmasked and with its fragments joined.
    frames: bytes  # The message as it was on the wire.


class MessageReader:
    __slots__ = ("_frames", "_max_bytes", "_opcode", "_payload", "_unread")

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._unread = bytearray()
        # The next three hold an unfinished message, whose fragments are still coming.
        self._opcode = CONTINUATION
        self._payload = bytearray()
        self._frames = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._unread) + len(self._payload) + len(self._frames)

    def feed(self, data: bytes) -> list[Message]:
        """Returns the messages that are now whole. Raises ValueError, naming the fault, if the frames are invalid."""
        self._unread += data
        messages = []
        while (frame := self._take_frame()) is not None:
            is_final = frame.frames[0] & _FINAL
            if frame.opcode < CLOSE and (frame.opcode == CONTINUATION) != bool(self._frames):
                raise ValueError("a WebSocket fragment out of order")
            if frame.opcode >= CLOSE or (is_final and not self._frames):
                messages.append(frame)
                continue
            self._opcode = frame.opcode or self._opcode
            self._payload += frame.payload
            self._frames += frame.frames
            if is_final:
                messages.append(Message(self._opcode, bytes(self._payload), bytes(self._frames)))
                self._payload.clear()
                self._frames.clear()
        return messages

    def _take_frame(self) -> Message | None:
        unread = self._unread
        if len(unread) < 2:
            return None
        if unread[0] & _RESERVED:
            raise ValueError("a WebSocket frame of an extension that was not agreed")
        length = unread[1] & ~_MASKED
        mask_start = 2 + _LENGTH_BYTES.get(length, 0)
        start = mask_start + (_MASK_BYTES if unread[1] & _MASKED else 0)
        if len(unread) < start:
            return None
        if length in _LENGTH_BYTES:
            length = int.from_bytes(unread[2:mask_start])
        if len(self._frames) + length > self._max_bytes:
            raise ValueError(f"a message of over {self._max_bytes} bytes (limits.event)")
        if len(unread) < start + length:
            return None
        frame = bytes(unread[: start + length])
        del unread[: start + length]
        return Message(frame[0] & _OPCODE, _masked(frame[start:], frame[mask_start:start]), frame)


def write_message(opcode: int, payload: bytes, mask: bytes = b"") -> bytes:
    """Returns a message as one frame. A client must give a mask of four random bytes, and a server none."""
    size = len(payload)
    length = size if size < 126 else 126 if size < 2**16 else 127
    long_length = size.to_bytes(_LENGTH_BYTES[length]) if length in _LENGTH_BYTES else b""
    return bytes((_FINAL | opcode, length | (_MASKED if mask else 0))) + long_length + mask + _masked(payload, mask)


def _masked(payload: bytes, mask: bytes) -> bytes:
    """Masks or unmasks a payload, with one XOR of two huge integers, which is far quicker than a loop over bytes."""
    if not mask:
        return payload
    size = len(payload)
    repeated = (mask * (size // _MASK_BYTES + 1))[:size]
    return (int.from_bytes(payload) ^ int.from_bytes(repeated)).to_bytes(size)
