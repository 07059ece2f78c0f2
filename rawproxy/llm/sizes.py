"""Estimates how much of large JSON is text or media. It samples, as reading it all would hold up other streams."""

import itertools
import re
from collections.abc import Iterator

from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Delta, Event
from rawproxy.llm.jsonio import has_more_values

CHARS_PER_TOKEN = 4  # We estimate with this where a vendor has not counted the tokens.
MEDIA_BYTES_PER_TOKEN = 512  # Vendors count a photograph by its size in pixels, at a few thousand tokens at most.
MIN_SAMPLE_STEP = 4096
MAX_SAMPLES = 512
SCAN_BYTES = 64 * 1024
LARGE_EVENT_BYTES = 256 * 1024
# These bound the work of parsing a vendor's event on the event loop. Media are cheap to parse, and may fill all of
# `limits.event`. Text may fill only an eighth of that limit, and each JSON value counts as 128 bytes against it.
TEXT_PART = 8
BYTES_PER_VALUE = 128
MAX_BYTES_PER_CHAR = 4  # One emoji makes Python store every character of its string in this many bytes.

_BASE64 = re.compile(rb"[A-Za-z0-9+/\\]{64}")  # Some JSON encoders put a backslash before each slash.
_ATTACHMENT_KEY = re.compile(rb'"(?:data|bytes|url|\w+_url|file_data|images?|audio|result)"\s*:[\s\[]*\Z')
_KEY_BYTES = 64  # How far before a string its key is sought.


def media_bytes(data: bytes) -> int:
    """Estimates how much of the data is base64."""
    if len(data) <= MIN_SAMPLE_STEP:
        return 0
    step = max(MIN_SAMPLE_STEP, len(data) // MAX_SAMPLES)
    matches = map(_BASE64.match, itertools.repeat(data), range(step, len(data), step))
    return step * sum(map(bool, matches))


def attached_bytes(request: bytes) -> int:
    """Estimates how much of a request is attached files. It leaves out base64 in a prompt, which is billed as text."""
    return sum(end - start for start, end in attachments(request))


def attachments(request: bytes) -> Iterator[tuple[int, int]]:
    """Yields where each attached file's string starts and ends. One that fits between two samples may be missed."""
    step = max(MIN_SAMPLE_STEP, len(request) // MAX_SAMPLES)
    end = 0
    for found in filter(None, map(_BASE64.match, itertools.repeat(request), range(step, len(request), step))):
        at = found.start()
        # A sample before `end` lies in the string that was just measured.
        if at > end and (closing := request.find(b'"', at)) > 0:
            start = request.rfind(b'"', 0, at)
            end = closing
            if _ATTACHMENT_KEY.search(request, max(start - _KEY_BYTES, 0), start):
                yield start, end


def _longest_wide_string(data: bytes) -> int:
    """Returns the length of the longest string with a character beyond ASCII. Those under SCAN_BYTES may be missed."""
    longest = 0
    length = 0  # `length` and `wide` describe the string that runs on from one piece into the next.
    wide = False
    for at in range(0, len(data), SCAN_BYTES):
        piece = data[at : at + SCAN_BYTES]
        going_on, quote, _ = piece.partition(b'"')
        length += len(going_on)
        wide = wide or _is_wide(going_on)
        if wide:
            longest = max(longest, length)
        if quote:
            begun = piece.rpartition(b'"')[2]
            length = len(begun)
            wide = _is_wide(begun)
    return longest


def _is_wide(text: bytes) -> bool:
    """Whether the text has a character beyond ASCII.

    Such text is not base64, and may take four times as much memory once it is parsed.
    """
    return not text.isascii() or (b"\\" in text and (b"\\ud" in text or b"\\uD" in text))


def check_large_event(data: bytes, max_event: int) -> None:
    """Raises Refused if an event, which has not been parsed yet, would take too long or too much memory to parse."""
    rest = len(data) - media_bytes(data)
    most_values = max(max_event, LARGE_EVENT_BYTES) // BYTES_PER_VALUE
    _check_text(max(rest, _longest_wide_string(data)), max_event)
    if rest > most_values and has_more_values(data, most_values):
        raise Refused(Code.UPSTREAM_ERROR, f"sent an event of over {most_values} JSON values (limits.event)")


def check_large_text(events: list[Event], max_event: int) -> None:
    """Raises Refused if a parsed event has too much text. Before parsing, that may have looked like base64 media."""
    _check_text(sum(len(event.text) for event in events if isinstance(event, Delta)), max_event)


def _check_text(size: int, max_event: int) -> None:
    most = max(max_event // TEXT_PART, LARGE_EVENT_BYTES)
    if size > most:
        raise Refused(Code.UPSTREAM_ERROR, f"sent an event with over {most} bytes of text (limits.event)")
