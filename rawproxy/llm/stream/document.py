"""Reads an answer that is relayed as one document, also where the vendor sent a stream in its place."""

from collections.abc import Callable
from typing import Any

from rawproxy.llm.errors.classify import ErrorTable
from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Delta, End, Event, Frame
from rawproxy.llm.formats.chat.decode import CompletionsDecoder
from rawproxy.llm.formats.chat.relay import ChatRelay, correct_completion
from rawproxy.llm.formats.common.decode import Reading, unwrapped
from rawproxy.llm.formats.gemini.relay import GeminiRelay
from rawproxy.llm.formats.messages.relay import MessagesRelay, correct_message
from rawproxy.llm.formats.responses.relay import ResponsesRelay
from rawproxy.llm.formats.responses.whole import correct_response
from rawproxy.llm.jsonio import dumps, has_more_values, loads, outline
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.stream.framing import split_frames
from rawproxy.llm.stream.reader import MALFORMED, Reader

# If a document has more values than this, only its small members are parsed. A parsed value takes about 100 bytes.
MAX_VALUES = 250_000
MAX_STREAM_VALUES = 2_000_000  # A stream must be parsed whole to be added up. This allows for 150,000 chunks of chat.

# A vendor may stream its answer at these paths though it was not asked to. Each has the decoder for that stream.
RELAYS: dict[str, Callable[[Reading], Decoder]] = {
    "/chat/completions": ChatRelay,
    "/completions": CompletionsDecoder,
    "/v1/messages": MessagesRelay,
    "/responses": ResponsesRelay,
    ":generateContent": GeminiRelay,
}
_CORRECTIONS: dict[str, Callable[[Json], bool | Failure]] = {
    "/chat/completions": correct_completion,
    "/v1/messages": correct_message,
    "/responses": correct_response,
}
# A reseller may wrap these answers in an object of its own. The real answer is found by a member that it always has.
_TELLTALES = {"/chat/completions": "choices", ":generateContent": "candidates"}


def read_document(body: bytes, path: str, errors: ErrorTable) -> tuple[bytes, Any] | Failure:
    """Returns the body for the client, corrected if need be, and its parsed JSON, which may lack large members."""
    try:
        document = outline(body, MAX_VALUES)
        is_one_document = isinstance(document, dict) or path not in RELAYS  # A list of chunks is a stream too.
    except ValueError:
        is_one_document = False
    if not is_one_document:
        recovered = _recover(body, path, errors)
        if isinstance(recovered, Failure):
            return recovered
        body = recovered
        document = outline(recovered, MAX_VALUES)
    if path in _TELLTALES and isinstance(document, dict) and (inner := unwrapped(document, _TELLTALES[path])):
        body = dumps(inner)
        document = inner
    try:
        changed = path in _CORRECTIONS and _CORRECTIONS[path](document)
    except MALFORMED:
        return body, document  # The document is an error, or has a form that only the client may know.
    if isinstance(changed, Failure):
        return errors.find(document) or changed
    # `document` may lack large members, so a corrected one is merged into the fully parsed body.
    return dumps(loads(body) | document) if changed else body, document


def _recover(body: bytes, path: str, errors: ErrorTable) -> bytes | Failure:
    """Finds the document in a body that is not JSON: one with `[DONE]` after it, or a whole stream."""
    is_json = body.lstrip().startswith((b"{", b"["))
    objects = [part for part in split_frames(body) if part.startswith(b"{")] if is_json else []
    if len(objects) == 1 and _is_json(objects[0]):
        return objects[0]
    if path in RELAYS:
        return _gather(body, RELAYS[path](Reading(Profile(errors), same_dialect=True)), errors)
    if is_json:
        return Failure(Code.TRUNCATED, "answered 200 with JSON that is unfinished or malformed")
    return Failure(Code.UPSTREAM_ERROR, "answered 200 with a body that is not JSON")


def _is_json(data: bytes) -> bool:
    try:
        outline(data, MAX_VALUES)
    except ValueError:
        return False
    return True


def _gather(body: bytes, decoder: Decoder, errors: ErrorTable) -> bytes | Failure:
    """Adds a whole stream up into the document that its vendor would have sent."""
    if has_more_values(body, MAX_STREAM_VALUES):
        return Failure(Code.UPSTREAM_ERROR, f"sent a stream of over {MAX_STREAM_VALUES} JSON values, unasked")
    collector = _Collector(decoder)
    reader = Reader(collector, errors, False, 16 * len(body))
    *_, ending = reader.parse(body) + reader.close()
    if isinstance(ending, Failure):
        return ending
    try:
        return dumps(decoder.document_of(collector.frames))
    except MALFORMED:
        return Failure(Code.UPSTREAM_ERROR, "sent a malformed frame")


class _Collector(Decoder):
    """Keeps the frames that a relaying decoder has corrected, and passes on only how the stream ended."""

    __slots__ = ("_decoder", "frames")

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder = decoder
        self.frames: list[Json] = []

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        return self._decoder.frames_of(document, is_bare)

    def decode(self, frame: Frame) -> list[Event]:
        events = self._decoder.decode(frame)
        self.finished = self._decoder.finished
        for event in events:
            if isinstance(event, Delta):
                self.frames.append(frame.json)  # A relay returns a frame that holds only text as a Delta.
            elif isinstance(event, Frame) and isinstance(event.json, dict):
                self.frames.append(event.json)
        return [event for event in events if isinstance(event, End | Failure)]
