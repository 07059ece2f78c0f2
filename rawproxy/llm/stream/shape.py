"""The shape of a stream's delta frames: a template that cuts the text out of a frame without parsing it.

Nearly every frame of an answer is the one before it with other text. Once the decoder has read one such frame, later
ones need only be shown to be the same, but for the text and for fields that mean nothing to us. A frame that differs
in anything else fails to match, and is parsed.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from rawproxy.llm.events import Delta, Frame, JsonPath
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.wire import sse
from rawproxy.wire.template import FrameTemplate, Hole, Maybe, MaybeLine, Part

MAX_FRAME_BYTES = 2048
MAX_TEMPLATES = 256
MAX_RECENT = 4  # This many templates are kept for each path of text, since vendors of one dialect differ in shape.
HOLE = b"\0"  # This byte marks where the text goes in encoded JSON, which never holds it otherwise.

# These top-level fields differ between frames or streams, and no decoder acts on them.
_VOLATILE = frozenset(
    b'"id" "created" "created_at" "model" "obfuscation" "p" "system_fingerprint" "sequence_number" "item_id" '
    b'"request_id" "responseId" "createTime"'.split()
)
_USAGE = (b'"usage"', b'"usageMetadata"')  # The numbers in these top-level objects may rise with every frame.
_ECHO = b'"text"'  # OpenRouter and others say the text a second time, in a member of this name.
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
# It finds a member whose value is a string or number, any other string, a bracket, or the blanks before an end.
_TOKEN = re.compile(rb"(%b) *: *(%b|[-+.0-9eE]+)|(%b)|[][{}]| +(?=[]}]|$)" % (_STRING, _STRING, _STRING))
_LINE_END = (Maybe(b"\r"), b"\n")

# All streams share these templates. None marks a shape seen only once, which is not yet worth building a template for.
_templates: dict[tuple[Part, ...], FrameTemplate | None] = {}
# The latest templates, by the text's path and by whether frames have ids. They are tried first, since most streams
# match one, and working out a shape costs as much as parsing three frames.
_recent: dict[tuple[JsonPath | None, bool], list[FrameTemplate]] = {}


class Shape(Struct, gc=False):
    template: FrameTemplate
    sample: (
        # The delta that a matching frame yields, without its text. It has an envelope only if the frame's own bytes
        # cannot be relayed.
        Delta
    )
    relayed: bool  # The client speaks the vendor's dialect.
    has_usage: bool  # A matching frame also holds the usage so far.
    watched: tuple[bytes, ...] = ()  # Text that has any of these must be decoded. See `Decoder.watched`.
    unseen: bytearray | None = None  # If `watched` is set, the pump collects here the text that the decoder missed.
    rechunk: Callable[[bytes], bytes] | None = None  # It turns a read of a binary stream into chunks of events.


def envelope(document: Any, path: JsonPath, name: str) -> tuple[bytes, ...]:
    """Returns a frame's bytes around the text at `path`, and around any echo of it. It leaves a hole in `document`."""
    holder: Any = document
    for step in path[:-1]:
        holder = holder[step]
    text = holder.get(path[-1]) if isinstance(holder, dict) else None
    holder[path[-1]] = Raw(HOLE)
    data = dumps(document)
    if text:
        data = data.replace(b"%b:%b" % (_ECHO, dumps(text)), b"%b:%b" % (_ECHO, HOLE))
    return tuple(sse.event(data, name).split(HOLE))


def may_be_hole(path: JsonPath, delta: Delta) -> bool:
    """Whether the template of this delta's frame might let the value at `path` vary unseen."""
    field = dumps(path[0])
    return path == delta.path or field in _VOLATILE or field in _USAGE


def recent_template(frame: Frame, delta: Delta, ndjson: bool, has_ids: bool) -> FrameTemplate | None:
    """Returns the template of frames like this one, if it is among the recent ones, or else None."""
    wire = _on_the_wire(frame, ndjson)
    text = dumps(delta.text)
    for template in _recent.get((delta.path, has_ids), ()):
        if (match := template.pattern.fullmatch(wire)) and match[2] == text:
            return template
    return None


def work_out_template(frame: Frame, delta: Delta, ndjson: bool, has_ids: bool) -> FrameTemplate | None:
    """Builds the template of frames like this one, or returns None if there can be none.

    With `has_ids`, a frame may have an `id:` line before it and a comment inside, as DashScope's do.
    """
    json_parts = _json_parts(frame.data, delta)
    if json_parts is None:
        return None
    lead: tuple[Part, ...] = (b"event:", Maybe(b" "), frame.name.encode(), *_LINE_END) if frame.name else ()
    if has_ids:
        lead = (MaybeLine(b"id:"), *lead, MaybeLine(b":"))
    if ndjson:
        template = _shared_template((*json_parts, *_LINE_END))
    else:
        template = _shared_template((*lead, b"data:", Maybe(b" "), *json_parts, *_LINE_END, *_LINE_END))
    if template is None or not template.pattern.fullmatch(_on_the_wire(frame, ndjson)):
        return None
    others = [other for other in _recent.get((delta.path, has_ids), ()) if other is not template]
    _recent[delta.path, has_ids] = [template, *others][:MAX_RECENT]
    return template


def _on_the_wire(frame: Frame, ndjson: bool) -> bytes:
    return frame.data + b"\n" if ndjson else sse.event(frame.data, frame.name)


def _shared_template(parts: tuple[Part, ...]) -> FrameTemplate | None:
    if parts not in _templates:
        if len(_templates) >= MAX_TEMPLATES:
            del _templates[next(iter(_templates))]
        _templates[parts] = None
    elif _templates[parts] is None:
        _templates[parts] = FrameTemplate(parts)
    return _templates[parts]


def _json_parts(data: bytes, delta: Delta) -> list[Part] | None:
    """Cuts a frame's JSON into literals and holes.

    We do not know which member the decoder took the text from, only its name. So each member of that name that holds
    the text becomes a text hole, and later frames must have the same text in all of them.
    """
    assert delta.path is not None
    if len(data) > MAX_FRAME_BYTES or b"\n" in data:
        return None
    text_keys = b'"%b"' % str(delta.path[-1]).encode(), _ECHO
    parts: list[Part] = []
    depth = copied = 0
    in_usage = False
    for token in _TOKEN.finditer(data):
        key, value, lone_string = token.groups()
        if depth == 1 and (key or lone_string):
            in_usage = lone_string in _USAGE
        hole = None
        if key is None:
            first = token[0][:1]
            if first in b"[{":
                depth += 1
            elif first in b"]}":
                depth -= 1
            elif first == b" ":
                hole = Hole.BLANKS  # Anthropic pads its frames.
        elif key in text_keys and loads(value) == delta.text:
            hole = Hole.TEXT
        elif (key in _VOLATILE and depth == 1) or (in_usage and value.isdigit()):
            hole = Hole.STRING if value.startswith(b'"') else Hole.NUMBER
        if hole is not None:
            start, end = token.span(2 if key else 0)
            parts += [data[copied:start], hole]
            copied = end
    return [*parts, data[copied:]] if Hole.TEXT in parts else None
