"""A frame's template: literal bytes and typed holes. It describes many frames without any knowledge of their format.

A template is plain data, from which two things are made: a pattern for `re`, and a program for the compiled pump.
"""

import functools
import re
from enum import IntEnum
from typing import NamedTuple


class Hole(IntEnum):
    """A part of a template that varies between frames. The values match `enum step` in `pump/compiled.c`."""

    # The delta's text, as a JSON string that is not empty. If a frame has two such holes, both hold the same text.
    TEXT = 3

    # The next three holes appear in templates of the frames that we read.
    STRING = 4  # A JSON string of printable ASCII, with no escapes.
    NUMBER = 5  # A whole number of up to 18 digits.
    BLANKS = 6  # Any number of spaces.

    # The next two holes appear in templates of the frames that we write. Each is filled from a counter.
    SEQUENCE = 7  # The counter is written, and then grows by one.
    OFFSET = 8  # The counter grows by the bytes between the text's quotes, and is then written.


class Maybe(NamedTuple):
    """Literal bytes that a frame may have or lack."""

    literal: bytes


class MaybeLine(NamedTuple):
    """An optional line of printable ASCII, which starts with `literal`."""

    literal: bytes
    is_line: bool = True  # This field only keeps a MaybeLine from comparing equal to a Maybe.


Part = bytes | Hole | Maybe | MaybeLine

_LITERAL_STEPS = {bytes: 0, Maybe: 1, MaybeLine: 2}
_MAX_LITERAL_BYTES = 0xFFFF
# The text's group matches any bytes between quotes, which is far quicker than following a JSON string's grammar. The
# string is validated later, when it is decoded.
_TEXT_GROUP = rb')(".+?")('
_PATTERNS = {
    Hole.TEXT: rb"(?:\2)",
    Hole.STRING: rb'"[ !#-\[\]-~]*+"',
    Hole.NUMBER: rb"(?:[1-9][0-9]{0,17}+|0)",
    Hole.BLANKS: rb" *+",
}


class FrameTemplate:
    """A compiled template for the frames that we read. Making one costs about as much as parsing a hundred frames."""

    __slots__ = ("parts", "pattern", "program")

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.program = program_of(parts)
        # The pattern has three groups: the bytes before the text, the text's JSON string, and the bytes after it.
        self.pattern = self.pattern_after(b"".join(map(_pattern_of, parts[: parts.index(Hole.TEXT)])))

    def pattern_after(self, lead: bytes) -> re.Pattern[bytes]:
        """Returns a pattern for the frame, in which the regular expression `lead` matches what precedes the text."""
        tail = self.parts[self.parts.index(Hole.TEXT) + 1 :]
        return re.compile(b"(%b%b%b)" % (lead, _TEXT_GROUP, b"".join(map(_pattern_of, tail))))


@functools.lru_cache(maxsize=64)
def program_of(parts: tuple[Part, ...]) -> bytes:
    """Returns the parts as steps for the compiled pump. A step is its kind, a length of two bytes, and a literal.

    Streams that write the same frame share one program, which therefore stays in the processor's cache.
    """
    steps = []
    for part in parts:
        if isinstance(part, Hole):
            steps.append(bytes((part, 0, 0)))
            continue
        literal = part if isinstance(part, bytes) else part.literal
        for start in range(0, len(literal), _MAX_LITERAL_BYTES):
            piece = literal[start : start + _MAX_LITERAL_BYTES]
            steps += [bytes((_LITERAL_STEPS[type(part)], *divmod(len(piece), 256))), piece]
    return b"".join(steps)


def around_text(envelope: tuple[bytes, ...] | list[bytes]) -> tuple[bytes | Hole, ...]:
    """Returns the parts of a frame that is written as `text.join(envelope)`."""
    parts: list[bytes | Hole] = []
    for piece in envelope:
        parts += [piece, Hole.TEXT]
    return tuple(parts[:-1])


def _pattern_of(part: Part) -> bytes:
    if isinstance(part, bytes):
        return re.escape(part)
    if isinstance(part, MaybeLine):
        return rb"(?:%b[ -~]*+\r?+\n)?+" % re.escape(part.literal)
    if isinstance(part, Maybe):
        return (rb"%b?+" if len(part.literal) == 1 else rb"(?:%b)?+") % re.escape(part.literal)
    return _PATTERNS[part]
