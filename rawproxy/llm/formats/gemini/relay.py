"""Passes Gemini's stream on to a client that speaks Gemini too."""

from rawproxy.llm.events import Channel, Delta, Event, Finish, Frame
from rawproxy.llm.formats.common.decode import (
    MAX_BLOCKS,
    Reading,
    RelayDecoder,
    count,
    extras_of,
    is_done,
    made_frame,
    string,
    unwrapped,
    wrapped,
)
from rawproxy.llm.formats.common.usage import GeminiUsage
from rawproxy.llm.formats.gemini import whole
from rawproxy.llm.formats.gemini.decode import FINISHES, NUMBERED_FINISHES
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json

TEXT_PATH = ("candidates", 0, "content", "parts", 0, "text")

_KNOWN = ("candidates", "usageMetadata", "modelVersion", "responseId", "createTime")


class GeminiRelay(RelayDecoder):
    """Relays the chunks. Even a blocked prompt or an odd finish reason passes, as Google's clients handle those."""

    __slots__ = ("_running", "_usage")

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._usage = GeminiUsage()
        self._running: set[int] = set()  # These candidates have begun, and have no finish reason yet.

    def document_of(self, frames: list[Json]) -> Json:
        return whole.response_of(frames)

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        inner = unwrapped(document, "candidates")
        return [inner] if inner else None

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return []
        candidates = frame.json.get("candidates") or []
        usage = self._usage.events(frame.json)
        ending = self._ending(frame.json, candidates)
        if not self.finished and (delta := self._plain_text(frame.json, candidates)):
            return [delta, *usage]
        if self._smooth and ending and (last_words := _split_last_words(frame.json, candidates)):
            return [*last_words, *usage, *ending]
        frame.preamble = not any(map(_has_output, candidates))
        return [frame, *usage, *ending]

    def _ending(self, document: Json, candidates: list[Json]) -> list[Event]:
        ended = blocked = bool(dig(document, ("promptFeedback", "blockReason")))
        for candidate in candidates:
            if candidate.get("finishReason") not in (None, "", 0, "FINISH_REASON_UNSPECIFIED"):
                self._running.discard(count(candidate, "index"))
                ended = True
            elif not self.finished:
                self._running.add(count(candidate, "index") % MAX_BLOCKS)
        if not ended or self._running:
            return []
        self.finished = True
        return [Finish("content_filter" if blocked else _finish_of(candidates[-1].get("finishReason")))]

    def _plain_text(self, document: Json, candidates: list[Json]) -> Delta | None:
        part = _lone_text_part(candidates)
        if part is None or part.keys() - {"text", "thought"} or candidates[0].get("finishReason"):
            return None
        if self._is_news(extras_of(document, _KNOWN) + extras_of(candidates[0], ("content", "index"))):
            return None
        return Delta(part["text"], _channel(part), count(candidates[0], "index"), TEXT_PATH)


def _has_output(candidate: Json) -> bool:
    """Whether a candidate has any output. A part with no text, even with a signature, does not count."""
    parts = dig(candidate, ("content", "parts")) or ()
    return any(part.get("text") or part.keys() - {"text", "thought", "thoughtSignature"} for part in parts)


def _finish_of(reason: str | int | None) -> str:
    """Returns our finish reason for Gemini's. Only the gateway uses ours, and the client still sees Gemini's."""
    name = NUMBERED_FINISHES.get(reason, "") if isinstance(reason, int) else string(reason)
    meaning = FINISHES.get(name.removeprefix("IMAGE_"))
    return meaning if meaning in ("stop", "content_filter") else "length"


def _lone_text_part(candidates: list[Json]) -> Json | None:
    parts = dig(candidates, (0, "content", "parts")) or []
    return parts[0] if len(candidates) == len(parts) == 1 and string(parts[0].get("text")) else None


def _channel(part: Json) -> Channel:
    return Channel.REASONING if part.get("thought") else Channel.TEXT


def _split_last_words(document: Json, candidates: list[Json]) -> list[Event]:
    """Takes the text out of the chunk that has the finish reason, so that it can be paced like the rest."""
    part = _lone_text_part(candidates)
    if part is None or part.get("thought"):
        return []
    index = count(candidates[0], "index")
    text, part["text"] = part["text"], ""
    envelope = {"candidates": [{"content": {"role": "model", "parts": [{}]}, "index": index}]}
    return [wrapped(text, Channel.TEXT, index, envelope, TEXT_PATH), made_frame(document)]
