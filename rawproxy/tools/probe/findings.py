"""What is wrong with one timeline, and how to mend each thing."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from rawproxy.llm.errors.failure import Code
from rawproxy.tools.probe import rhythm
from rawproxy.tools.probe.timeline import Ending, Timeline
from rawproxy.tools.probe.transcript import NDJSON_TYPES
from rawproxy.tools.probe.wording import count, duration, printable

SHORT_ANSWER_BYTES = 160  # A shorter answer is only a sentence or two, and is not faulted for coming in one piece.
LUMPY_SHARE = 0.3  # A stream is lumpy if this share of its text, after the first piece, comes in lumps.
LONG_PAUSE_S = 1.0
BIG_LUMP_BYTES = 150  # After a long pause, a single lump of this size is a fault.
STALL_S = 10.0
# A read of this size or more may have been cut mid-character by TCP itself, which is not the sender's fault.
SEGMENT_BYTES = 1000

_UNBUFFER = "Turn off response buffering here or behind this hop (nginx: `proxy_buffering off`)"
_THROUGH_US = "or put rawproxy in front"
_LOOK_BEHIND = "Probe the hop behind this one"
_REQUEST_MENDS = {
    401: "Give a token with `-H 'Authorization: Bearer ...'`, or check the key.",
    403: "Check the token, and what it may use.",
    404: "Check the URL's path, and --model.",
    405: "Choose the method with -X.",
    429: "Wait, or raise the quota, and probe again.",
}


@dataclass(frozen=True, slots=True)
class Finding:
    id: str
    fault: bool  # If false, the finding is only advice, which does not change the exit status.
    summary: str
    mend: str


def examine(timeline: Timeline) -> list[Finding]:
    """Returns all the findings about a timeline, with faults before advice."""
    found = list(_ending(timeline))
    if timeline.format:
        flow = _all_at_once(timeline) or _lumps(timeline)
        others = (
            flow or _pause(timeline),
            _buffer(timeline),
            _compression(timeline, stutters=flow is not None),
            _nagle(timeline),
            _cut_characters(timeline),
            _empty_events(timeline),
            _headers(timeline),
        )
        found += filter(None, others)
    return sorted(found, key=lambda finding: not finding.fault)


def _ending(timeline: Timeline) -> Iterator[Finding]:
    failure = timeline.failure
    status = timeline.status
    said = printable(failure.message) if failure else ""
    if failure and timeline.ending is Ending.ERROR and status and status >= 300:
        mend = _REQUEST_MENDS.get(status) or {
            3: "The probe follows no redirect: give it the final URL.",
            4: "Check --model, or give the whole request with --body.",
        }.get(status // 100, f"{_LOOK_BEHIND}, and read this one's log.")
        summary = f"It {said}" if said.startswith("answered HTTP") else f"It answered HTTP {status}: {said}"
        yield Finding("failed", True, summary, mend)
    elif failure and timeline.ending is Ending.ERROR:
        mend = "Clients must look for errors in the stream, since monitors see only the 200."
        if failure.code is not Code.CONTENT_BLOCKED:
            mend += " With a second target on the route, rawproxy fails over when one comes before any text."
        yield Finding("error-in-200", True, f"An error came inside a {status} ({failure.code}): {said}", mend)
    elif timeline.ending is Ending.UNREADABLE:
        mend = "Check the path, and try without compression: `-H 'Accept-Encoding: identity'`."
        yield Finding("unreadable", True, f"The body could not be read: {said}.", mend)
    elif failure and status is None:
        mend = "Check the address and the scheme. Trust a private authority with --ca-file."
        yield Finding("failed", True, f"The request failed: {said}.", mend)
    elif failure:
        why = said.removeprefix("the response was cut short: ")
        mend = (
            "Look for a timeout or a restart at this hop (nginx: `proxy_read_timeout`; Envoy: the route's `timeout`)."
        )
        yield Finding("cut", True, f"At {duration(timeline.ended_at)}, the stream broke off: {why}.", mend)
    elif timeline.ending is Ending.LIMIT:
        yield _unfinished(timeline)
    elif status == 204:
        mend = "A ticket's URL answers so once it is used or has expired: get a new ticket for each hop."
        yield Finding("not-a-stream", True, "It answered HTTP 204, which tells an EventSource to stop.", mend)
    elif timeline.format is None:
        summary = f"The response held no events; its type is {printable(timeline.media_type, 60) or 'not given'}."
        mend = 'Ask for a stream ("stream": true, or ?alt=sse for Gemini), and check the path.'
        yield Finding("not-a-stream", True, summary, mend)
    elif timeline.ending is Ending.MISSING:
        summary = "The response ended before the answer did, so a client may take part of it for the whole."
        mend = f"{_LOOK_BEHIND}, and look for a limit on a response's time. rawproxy reports this as TRUNCATED."
        yield Finding("no-ending", True, summary, mend)
    elif not timeline.chars:
        summary = "The answer held no text, so there is no rhythm to judge."
        yield Finding("no-text", False, summary, "Ask for a few paragraphs with --prompt or --body.")


def _unfinished(timeline: Timeline) -> Finding:
    """Judges a stream that the probe stopped listening to: it was either still flowing, or had stalled."""
    texts = timeline.texts
    waited = duration(timeline.ended_at)
    silence = timeline.ended_at - (texts[-1].at if texts else 0)
    usual = max(rhythm.gaps(timeline), default=0)
    if texts and silence < max(min(STALL_S, timeline.ended_at / 2), 2 * usual):
        summary = f"Text was still coming when the probe stopped, at {waited}."
        return Finding("unfinished", False, summary, "To see the ending, raise --timeout or ask for less.")
    if texts:
        summary = f"The text stopped, with no ending, for the last {duration(silence)}."
    else:
        missing = "connection" if timeline.connected_at is None else "text" if timeline.status else "response"
        summary = f"No {missing} came within {waited}."
    mend = f"{_LOOK_BEHIND}: if text flows there, this one holds it back. For a slow model, raise --timeout."
    return Finding("stalled", True, summary, mend)


def _all_at_once(timeline: Timeline) -> Finding | None:
    pieces = rhythm.pieces(timeline, rhythm.AT_ONCE_S)
    text_bytes = sum(piece.text_bytes for piece in pieces)
    if text_bytes < SHORT_ANSWER_BYTES:
        return None
    last = max(pieces, key=lambda piece: piece.text_bytes)
    if last.text_bytes < 0.9 * text_bytes or last.wait < rhythm.PAUSE_S or pieces[-1].at - last.at > rhythm.PAUSE_S:
        return None
    share = "All" if last.text_bytes == text_bytes else "Nearly all"
    summary = f"{share} the text came at the end: {last.chars:,} characters at once, after {duration(last.wait)}."
    return Finding("all-at-end", True, summary, f"{_UNBUFFER}, and any middleware that reads the whole body.")


def _lumps(timeline: Timeline) -> Finding | None:
    lumps = rhythm.lumps(timeline)
    sizes = [piece.text_bytes for piece in rhythm.pieces(timeline, rhythm.AT_ONCE_S)]
    lumpy = sum(lump.text_bytes for lump in lumps)
    # One small lump among many pieces is only a hiccup.
    is_pattern = len(lumps) > 1 or len(sizes) == 2 or lumpy >= BIG_LUMP_BYTES
    if not is_pattern or sum(sizes) < SHORT_ANSWER_BYTES or lumpy < LUMPY_SHARE * sum(sizes[1:]):
        lumps = [lump for lump in lumps if lump.wait >= LONG_PAUSE_S and lump.text_bytes >= BIG_LUMP_BYTES]
    if not lumps:
        return None
    size = round(median(lump.chars for lump in lumps))
    wait = duration(median(lump.wait for lump in lumps))
    summary = f"Text came in lumps of about {size:,} characters, {wait} apart."
    if len(lumps) == 1:
        summary = f"Nothing came for {wait}, then {size:,} characters at once."
    smooth = "have rawproxy pay them out evenly with `flush: {mode: smooth}`."
    if median(lump.events for lump in lumps) <= 1:
        return Finding("lumps", True, summary, f"A lump is one event, so the source makes them: {smooth}")
    return Finding("lumps", True, summary, f"{_UNBUFFER}. If the vendor itself sends lumps, {smooth}")


def _pause(timeline: Timeline) -> Finding | None:
    gaps = rhythm.gaps(timeline)
    if not gaps or max(gaps) < max(2 * LONG_PAUSE_S, 5 * median(gaps)):
        return None
    summary = f"The text paused for {duration(max(gaps))}, and no backlog followed."
    return Finding("pause", False, summary, "Nothing was held back on the way: the model was thinking, or busy.")


def _buffer(timeline: Timeline) -> Finding | None:
    size = rhythm.buffer_size(timeline)
    if size is None:
        return None
    summary = f"The body came in blocks of {size // 1024} KiB that end in mid-event: a buffer is sent only when full."
    mend = "Flush after each event. Send `X-Accel-Buffering: no`, or in nginx set `proxy_buffering off`."
    return Finding("buffer", True, summary, mend)


def _compression(timeline: Timeline, stutters: bool) -> Finding | None:
    if not timeline.coding:
        return None
    effect = "and a compressor holds text until its block fills" if stutters else "though the text still flows"
    mend = "Do not compress text/event-stream (nginx: `gzip off`)."
    return Finding(
        "compression", stutters, f"The stream is compressed ({printable(timeline.coding, 20)}), {effect}.", mend
    )


def _nagle(timeline: Timeline) -> Finding | None:
    if stalls := rhythm.ack_stalls(timeline):
        summary = (
            f"The sender waits for ACKs (Nagle's algorithm): {stalls.count} stalls of {duration(stalls.wait)} came "
            "while the probe delayed its ACKs, and they stopped when it did not."
        )
        return Finding("nagle", True, summary, "Set TCP_NODELAY on this hop's sockets (nginx: `tcp_nodelay on`).")
    if stalls := rhythm.timer_stalls(timeline):
        summary = (
            f"{stalls.count} stalls of {duration(stalls.wait)} each ended in several events. That suggests Nagle's "
            "algorithm meeting delayed ACKs, though a flush timer looks the same."
        )
        return Finding("maybe-nagle", False, summary, "Check that TCP_NODELAY is set at this hop and those behind it.")
    return None


def _cut_characters(timeline: Timeline) -> Finding | None:
    if timeline.torn_events:
        summary = f"{count(timeline.torn_events, 'event')} held part of a character, which a client may show as \ufffd."
        return Finding("cut-characters", True, summary, f"End each event on a whole character, {_THROUGH_US}.")
    cuts = [read for read in timeline.reads if read.ends_in_character]
    if not cuts:
        return None
    summary = (
        f"{count(len(cuts), 'read')} ended inside a character; a client that decodes each read alone shows \ufffd."
    )
    mend = f"Decode as a stream (`TextDecoder` with `{{stream: true}}`). Write whole characters, {_THROUGH_US}."
    return Finding("cut-characters", any(read.size < SEGMENT_BYTES for read in cuts), summary, mend)


def _empty_events(timeline: Timeline) -> Finding | None:
    empty = timeline.empty_events
    events = sum(read.events for read in timeline.reads)
    if empty < max(3, 0.1 * events):
        return None
    summary = f"{empty:,} of {empty + events:,} events were empty."
    mend = "Skip them in the client instead of drawing again. rawproxy's /v1/stream never sends one."
    return Finding("empty-events", False, summary, mend)


def _headers(timeline: Timeline) -> Finding | None:
    headers = {name: value.lower() for name, value in timeline.headers.items()}
    sent = {
        "Content-Type: text/event-stream": timeline.media_type in ("text/event-stream", *NDJSON_TYPES),
        "Cache-Control: no-cache": any(word in headers.get("cache-control", "") for word in ("no-cache", "no-store")),
        # nginx acts on X-Accel-Buffering and removes it, so we do not expect that header from nginx.
        "X-Accel-Buffering: no": headers.get("x-accel-buffering") == "no" or "nginx" in headers.get("server", ""),
    }
    missing = [f"`{header}`" for header, present in sent.items() if not present]
    if not missing:
        return None
    mend = f"Send {'them' if missing[1:] else 'it'}, so that the next hop knows this for a stream."
    return Finding("headers", False, f"The response lacks {', '.join(missing)}.", mend)
