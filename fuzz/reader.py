"""What must hold of `llm.stream.reader.Reader` for any bytes at all, in every dialect."""

import base64
from functools import partial

from fuzz.wire import signed_message, splits
from rawproxy.llm.endpoints.paths import match_path
from rawproxy.llm.endpoints.table import ENDPOINTS
from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Delta, End, Frame, Usage
from rawproxy.llm.formats.registry import DIALECTS
from rawproxy.llm.profile import Profile, StreamSpec
from rawproxy.llm.stream.reader import Reader
from rawproxy.wire.sse import EventParser

MAX_EVENT_BYTES = 1 << 20
REQUEST = (
    b'{"model":"m","stream":true,"max_tokens":9,"input":"Hi","messages":[{"role":"user","content":"Hi"}],'
    b'"contents":[{"parts":[{"text":"Hi"}]}]}'
)
GEMINI = "/v1beta/models/m:streamGenerateContent?alt=sse"
PROFILE = Profile(ErrorTable(), stream=StreamSpec(("output", "text"), done_data="[DONE]"))
# Each dialect translated, and those with an endpoint of their own relayed.
PAIRS = [("/v1/stream", dialect) for dialect in DIALECTS]
PAIRS += [("/v1/chat/completions", "openai"), ("/v1/messages", "anthropic"), ("/v1/responses", "responses")]
PAIRS += [(GEMINI, "gemini"), ("/v1/messages", "bedrock-anthropic")]
_ENDPOINTS = ENDPOINTS | {GEMINI: match_path(GEMINI).endpoint}


def reader(data: bytes) -> None:
    """Checks that the reader never raises, that it ends once, and that its fast path agrees with the full parse."""
    for path, dialect in PAIRS:
        binary = _outbound(path, dialect).decoder.binary
        stream = _as_binary(data, chunks=DIALECTS[dialect].form == "anthropic") if binary else data
        whole = _read(path, dialect, [stream], partial(Reader.feed, max_frames=0) if binary else Reader.parse)
        assert [isinstance(event, End | Failure) for event in whole] == [False] * (len(whole) - 1) + [True]
        if len(whole) > 1:  # Most input means nothing in most dialects.
            for pieces in splits(stream)[:2]:
                for feed in Reader.feed, partial(Reader.feed, max_frames=len(data)):
                    assert gist(_read(path, dialect, pieces, feed)) == gist(whole), (path, dialect)


def _as_binary(data, chunks):
    """Reframes server-sent events as Bedrock sends them. The fuzzer would never hit on the checksums."""
    stream = b""
    for name, payload in EventParser(MAX_EVENT_BYTES).feed(data):
        if chunks:
            name, payload = "chunk", b'{"bytes":"%b"}' % base64.b64encode(payload)
        header = b"\x0b:event-type\x07%b%b" % (len(name.encode()).to_bytes(2), name.encode())
        stream += signed_message(header + payload, len(header))
    return stream


def _outbound(path, dialect):
    return _ENDPOINTS[path].parse(REQUEST, {}).prepare({dialect: PROFILE}, "m", frozenset(), False)


def _read(path, dialect, pieces, feed):
    outbound = _outbound(path, dialect)
    reading = Reader(outbound.decoder, PROFILE.errors, outbound.same_dialect, MAX_EVENT_BYTES)
    return [event for piece in pieces for event in feed(reading, piece)] + reading.close()


def gist(events):
    """Returns what must agree between two readings of a stream.

    The fast path merges deltas and gives only the latest usage, and a decoder makes up ids, so those are left out.
    """
    told = []
    for event in events:
        if isinstance(event, Delta):
            told += [(event.channel, event.block, character) for character in event.text]
        elif not isinstance(event, Usage):
            told.append(event.data if isinstance(event, Frame) else getattr(event, "code", type(event)))
    return told
