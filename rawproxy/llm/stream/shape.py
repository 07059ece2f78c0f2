"""The shape of a stream's delta frames, as a pattern that cuts the text out of a whole read in one pass.

Nearly every frame of an answer is the one before it with other text. So once the decoder has called a frame plain,
later ones need neither parsing nor the decoder: they need only be shown to be the same but for the text and for
fields that mean nothing to us. Whatever else differs fails to match, and takes the full parse.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from rawproxy.llm.events import Delta, Frame, JsonPath
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.wire import sse

MAX_FRAME_BYTES = 2048
MAX_PATTERNS = 256
MAX_RECENT = 4  # patterns for one path: vendors that share a dialect do not share a shape
HOLE = b"\0"  # encoded JSON never holds this byte

# Top-level fields that differ between frames or streams, and that no decoder acts on.
_VOLATILE = frozenset(
    b'"id" "created" "created_at" "model" "obfuscation" "p" "system_fingerprint" "sequence_number" "item_id" '
    b'"request_id" "responseId" "createTime"'.split()
)
_COUNTERS = (b'"usage"', b'"usageMetadata"')  # top-level objects whose numbers may rise with every frame
_ECHO = b'"text"'  # where OpenRouter and others say the text a second time
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_TOKEN = re.compile(rb"(%b) *: *(%b|[-+.0-9eE]+)|(%b)|[][{}]| +(?=[]}]|$)" % (_STRING, _STRING, _STRING))
_TEXT = rb')(".+?")('  # far quicker than a JSON string's grammar; decoding it is the check
_SAME_TEXT = rb"(?:\2)"
_PLAIN_STRING = rb'"[ !#-\[\]-~]*+"'
_WHOLE_NUMBER = rb"(?:[1-9][0-9]{0,17}+|0)"

# Shared by all streams. None marks a shape seen once: compiling costs a hundred frames, so it waits for a second.
_patterns: dict[bytes, re.Pattern[bytes] | None] = {}
# Working a shape out costs three frames, which a short answer feels. Most have the shape of a recent answer.
_recent: dict[tuple[JsonPath | None, bool], list[re.Pattern[bytes]]] = {}


Split = Callable[[bytes], list[bytes]]


class Shape(Struct, gc=False):
    pattern: re.Pattern[bytes]  # of a whole frame, with three groups: before the text, its JSON string, and after
    sample: Delta  # what such a frame yields, but for its text. It has an envelope unless the frame's own will do.
    relayed: bool
    counts: bool  # such a frame also tells the usage so far
    split: Split  # by the pattern, or with a `lead_hash` by one that leaves the first group for the caller to check
    lead_hash: int | None  # of what precedes the text, for as long as that has been the same in every frame
    rechunk: Callable[[bytes], bytes] | None = None  # what a read of a binary stream must go through first


def envelope(document: Any, path: JsonPath, name: str) -> tuple[bytes, ...]:
    """A frame's bytes around the text at `path`, and around any echo of it. It leaves a hole there in `document`."""
    holder: Any = document
    for step in path[:-1]:
        holder = holder[step]
    text = holder.get(path[-1]) if isinstance(holder, dict) else None
    holder[path[-1]] = Raw(HOLE)
    data = dumps(document)
    if text:
        data = data.replace(b"%b:%b" % (_ECHO, dumps(text)), b"%b:%b" % (_ECHO, HOLE))
    return tuple(sse.event(data, name).split(HOLE))


def on_the_wire(frame: Frame, ndjson: bool) -> bytes:
    return frame.data + b"\n" if ndjson else sse.event(frame.data, frame.name)


def pattern_for(frame: Frame, delta: Delta, ndjson: bool, has_ids: bool) -> re.Pattern[bytes] | None:
    """For frames like this one, if it is one that has been worked out lately."""
    wire, text = on_the_wire(frame, ndjson), dumps(delta.text)
    for pattern in _recent.get((delta.path, has_ids), ()):
        if (match := pattern.fullmatch(wire)) and match[2] == text:
            return pattern
    return None


def work_out(frame: Frame, delta: Delta, ndjson: bool, has_ids: bool) -> re.Pattern[bytes] | None:
    """With `has_ids`, a frame may have an `id:` line before it and a comment inside, as DashScope's do."""
    source = _json_source(frame.data, delta)
    if source is None:
        return None
    lead = rb"event: ?+%b\r?+\n" % re.escape(frame.name.encode()) if frame.name else b""
    if has_ids:
        lead = rb"(?:id:[ -~]*+\r?+\n)?+%b(?::[ -~]*+\r?+\n)?+" % lead
    pattern = _compiled(rb"(%b\r?+\n)" % source if ndjson else rb"(%bdata: ?+%b\r?+\n\r?+\n)" % (lead, source))
    if pattern is not None:
        others = [other for other in _recent.get((delta.path, has_ids), ()) if other is not pattern]
        _recent[delta.path, has_ids] = [pattern, *others][:MAX_RECENT]
    return pattern


@functools.lru_cache(maxsize=MAX_PATTERNS)
def split_skipping_lead(pattern: re.Pattern[bytes], start: bytes, length: int) -> Split:
    """As `pattern.split`, but the first group takes any `length` bytes that begin with `start`.

    That is a third quicker, since `re` matches a literal one byte at a time.
    """
    rest = pattern.pattern[pattern.pattern.rindex(_TEXT) :]
    return re.compile(rb"(%b(?s:.{%d})%b" % (re.escape(start), length - len(start), rest)).split


def _compiled(source: bytes) -> re.Pattern[bytes] | None:
    if source not in _patterns:
        if len(_patterns) >= MAX_PATTERNS:
            del _patterns[next(iter(_patterns))]
        _patterns[source] = None
    elif _patterns[source] is None:
        _patterns[source] = re.compile(source)
    return _patterns[source]


def _json_source(data: bytes, delta: Delta) -> bytes | None:
    """Every member that might be where the decoder found the text has to hold that same text."""
    assert delta.path is not None
    if len(data) > MAX_FRAME_BYTES or b"\n" in data:
        return None
    text_keys = b'"%b"' % str(delta.path[-1]).encode(), _ECHO
    pieces: list[bytes] = []
    depth = copied = 0
    in_counters = False
    for token in _TOKEN.finditer(data):
        key, value, lone_string = token.groups()
        if depth == 1 and (key or lone_string):
            in_counters = lone_string in _COUNTERS
        if key is None:
            lead = token[0][:1]
            depth += (lead in b"[{") - (lead in b"]}")
            wildcard = b" *+" if lead == b" " else None  # Anthropic pads its frames with blanks
        elif key in text_keys and loads(value) == delta.text:
            wildcard = _SAME_TEXT if _TEXT in pieces else _TEXT
        elif (key in _VOLATILE and depth == 1) or (in_counters and value.isdigit()):
            wildcard = _PLAIN_STRING if value.startswith(b'"') else _WHOLE_NUMBER
        else:
            wildcard = None
        if wildcard is not None:
            start, end = token.span(2 if key else 0)
            pieces += [re.escape(data[copied:start]), wildcard]
            copied = end
    return b"".join([*pieces, re.escape(data[copied:])]) if _TEXT in pieces else None
