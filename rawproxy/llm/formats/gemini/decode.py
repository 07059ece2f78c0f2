"""Turns an answer of Google's Gemini API into events. A whole answer has the same form as one chunk of a stream."""

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, Citation, CodeRun, Delta, Event, Frame, Search, Signature
from rawproxy.llm.formats.common.decode import (
    Reading,
    count,
    ending,
    is_done,
    logprobs,
    sources,
    string,
    unwrapped,
    whole_call,
)
from rawproxy.llm.formats.common.usage import GeminiUsage
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.tags import tag_signature, tag_tool_run

MAX_CITATIONS = 256  # One frame's citations are limited, since locating each takes a pass over the text.
# Gemini places a citation by its offset in bytes, and other APIs by characters. To convert one to the other, we keep
# this much of the start of the answer's text.
MAX_GROUNDED_BYTES = 256 << 10
MAX_REASON_CHARS = 64  # A vendor's reason is cut to this length, since it goes into error messages and the log.

_FILTERED = (
    "SAFETY",
    "RECITATION",
    "BLOCKLIST",
    "PROHIBITED_CONTENT",
    "SPII",
    "MODEL_ARMOR",
    "LANGUAGE",
    "ESCALATION",
)
# Vertex may send a finish reason as its number.
NUMBERED_FINISHES = dict(enumerate(("", "STOP", "MAX_TOKENS", "SAFETY", "RECITATION", "OTHER")))
# Any other reason, such as MALFORMED_FUNCTION_CALL, means that the answer was broken off. Google often adds new ones.
FINISHES: dict[str, str | Code] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "PUP_LIMITED_DISABLED": Code.AUTH_FAILED,  # The account has been disabled for breaking the use policy.
    **dict.fromkeys(_FILTERED, "content_filter"),
}


class GeminiDecoder(Decoder):
    __slots__ = ("_calls", "_run", "_text", "_usage", "_vendor")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._calls = 0
        self._usage = GeminiUsage()
        self._vendor = reading.profile.vendor
        self._run: Json = {}  # A call to one of Google's own tools, until its result comes.
        # The answer's text so far. It is kept since Google's citations give offsets in bytes.
        self._text = bytearray() if reading.searches else None

    def frames_of(self, document: Json, is_bare: bool) -> list[Json] | None:
        inner = unwrapped(document, "candidates")
        return [inner] if inner else None

    def decode(self, frame: Frame) -> list[Event]:
        if is_done(frame):
            return []
        if blocked := string(dig(frame.json, ("promptFeedback", "blockReason")))[:MAX_REASON_CHARS]:
            return [Failure(Code.CONTENT_BLOCKED, f"the prompt was blocked: {blocked}", vendor_code=blocked)]
        candidate = (frame.json.get("candidates") or [{}])[0]
        parts = dig(candidate, ("content", "parts")) or []
        events = [event for part in parts for event in self._part(part)]
        if result := candidate.get("logprobsResult"):
            events += _logprobs(result)
        if grounding := candidate.get("groundingMetadata"):
            events += self._grounding(grounding)
        if len(events) == 1 == len(parts) and isinstance(events[0], Delta) and self._text is None:
            events[0].path = ("candidates", 0, "content", "parts", 0, "text")
        events += self._usage.events(frame.json)
        reason = candidate.get("finishReason")
        reason = NUMBERED_FINISHES.get(reason, "STOP") if type(reason) is int else string(reason)[:MAX_REASON_CHARS]
        if reason not in ("", "FINISH_REASON_UNSPECIFIED"):
            self.finished = True
            events.append(ending(reason, {reason: FINISHES.get(reason.removeprefix("IMAGE_"), Code.UPSTREAM_ERROR)}))
        return events

    def _part(self, part: Json) -> list[Event]:
        if call := part.get("functionCall"):
            self._calls += 1
            signature = string(part.get("thoughtSignature"))
            tagged = tag_signature("google", signature, self._vendor) if signature else None
            return whole_call(self._calls, call, call.get("args"), tagged)
        if part.get("inlineData") and not part.get("thought"):
            return [Failure(Code.UPSTREAM_ERROR, "answered with an image or sound, which cannot be translated")]
        if "executableCode" in part or "toolCall" in part:
            self._run = part
        elif "codeExecutionResult" in part or "toolResponse" in part:
            return self._finish_run(part)
        text = string(part.get("text"))
        if self._text is not None and not part.get("thought") and len(self._text) < MAX_GROUNDED_BYTES:
            self._text += text.encode()
        return [Delta(text, Channel.REASONING if part.get("thought") else Channel.TEXT)] if text else []

    def _finish_run(self, part: Json) -> list[Event]:
        call, self._run = self._run, {}
        events: list[Event] = []
        if result := part.get("codeExecutionResult"):
            code = string(dig(call, ("executableCode", "code")))
            events.append(CodeRun(code, string(result.get("output")), result.get("outcome") not in ("OUTCOME_OK", 1)))
        return [*events, Signature(tag_tool_run("google-tool", call, part, self._vendor))] if call else events

    def _grounding(self, grounding: Json) -> list[Event]:
        """Returns the citations and then the search. The search is last since it closes the cited block of text."""
        pages = [sources([chunk.get("web") or {}], "uri") for chunk in grounding.get("groundingChunks") or ()]
        supports = [each for each in grounding.get("groundingSupports") or () if "segment" in each][:MAX_CITATIONS]
        events: list[Event] = []
        for support in supports:
            start, end = (self._chars(count(support["segment"], name)) for name in ("startIndex", "endIndex"))
            cited = [page for at in support.get("groundingChunkIndices") or () for page in dig(pages, (at,)) or ()]
            events += [Citation(page, start, end) for page in cited]
        if any(pages):
            queries = "; ".join(map(string, grounding.get("webSearchQueries") or ()))
            events.append(Search(queries, [page for each in pages for page in each]))
        return events

    def _chars(self, size: int) -> int:
        return size if self._text is None else len(self._text[:size].decode(errors="ignore"))


def _logprobs(result: Json) -> list[Event]:
    def entry(candidate: Json) -> Json:
        return {"token": candidate.get("token"), "logprob": candidate.get("logProbability")}

    return logprobs(
        [
            entry(chosen) | {"top_logprobs": map(entry, dig(result, ("topCandidates", at, "candidates")) or ())}
            for at, chosen in enumerate(result.get("chosenCandidates") or ())
        ]
    )
