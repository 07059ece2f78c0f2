"""What the decoders of all formats share."""

from collections.abc import Collection, Hashable
from typing import Any

import msgspec

from rawproxy.llm.errors.failure import Code, Failure
from rawproxy.llm.events import Channel, Citation, Delta, Event, Finish, Frame, JsonPath, Logprobs, Source, ToolCall
from rawproxy.llm.jsonio import dig, dumps
from rawproxy.llm.profile import Profile
from rawproxy.llm.request import Json
from rawproxy.llm.stream.codec import Decoder
from rawproxy.llm.stream.shape import envelope
from rawproxy.llm.tags import new_id

MAX_BLOCKS = 4096  # The most tool calls, items or content blocks in one answer. No model comes near this.


class Reading(msgspec.Struct, frozen=True):
    """How one attempt's answer is to be read."""

    profile: Profile
    same_dialect: bool = False  # The client speaks the vendor's dialect, so frames are relayed.
    smooth: bool = False  # Text is paced, so it must be taken out of a frame that holds other things too.
    choices: int = 1
    withhold_usage: bool = False  # We asked the vendor for usage, and the client did not.
    searches: bool = False  # The request lets the model search the web.


class RelayDecoder(Decoder):
    """A decoder of a dialect that clients speak too, so that its frames may be relayed."""

    __slots__ = ("_extras", "_smooth")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._smooth = reading.smooth
        self._extras = 0

    def _is_news(self, extras: list[tuple[str, Any]]) -> bool:
        """Returns whether a frame's unknown members differ from the last ones seen, and remembers them.

        When deltas are merged, only one frame's other members survive. So only repeats may be merged.
        """
        if not extras:
            return False
        before, self._extras = self._extras, hash(dumps(extras))
        return self._extras != before


def is_done(frame: Frame) -> bool:
    """Whether this is chat's `[DONE]`, which some servers add to streams of any dialect."""
    return frame.json is None and frame.data.strip() == b"[DONE]"


def extras_of(holder: Json, known: Collection[str]) -> list[tuple[str, Any]]:
    """Returns the members that are neither known nor blank."""
    extras = []
    for name, value in holder.items():
        if value is not None and name not in known and not is_blank(value):
            extras.append((name, value))
    return extras


def is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return value is None or value == "" or value == []


def unwrapped(document: Json, member: str) -> Json | None:
    """Returns the answer that a reseller has wrapped in an object of its own, or None. Every answer has `member`."""
    if member in document:
        return None
    inner = (document.get(name) for name in ("data", "response", "result"))
    return next((each for each in inner if isinstance(each, dict) and member in each), None)


def made_frame(document: Json, name: str = "", preamble: bool = False) -> Frame:
    return Frame(name, b"", document, repaired=True, preamble=preamble)


def wrapped(text: str, channel: Channel, block: Hashable, document: Json, path: JsonPath, name: str = "") -> Delta:
    """Returns a delta that is sent as `document`, with its text at `path`. It changes `document`."""
    return Delta(text, channel, block, envelope=envelope(document, path, name))


def string(value: Any) -> str:
    """Returns a vendor's text, or "" for null. Raises TypeError for any other value."""
    if value is not None and not isinstance(value, str):
        raise TypeError("not a string")
    return value or ""


def logprobs(tokens: Any) -> list[Event]:
    """Returns the event for a list of logprobs in chat's form, and fills in the members that the vendor left out."""
    if not tokens:
        return []
    entries = [_logprob(each) | {"top_logprobs": [*map(_logprob, each.get("top_logprobs") or ())]} for each in tokens]
    return [Logprobs(entries)]


def _logprob(entry: Json) -> Json:
    token = string(entry.get("token"))
    return {"token": token, "logprob": entry.get("logprob") or 0.0, "bytes": entry.get("bytes") or list(token.encode())}


def sources(pages: Any, url: str = "url") -> list[Source]:
    return [Source(string(page[url]), string(page.get("title"))) for page in pages or () if page.get(url)]


def url_citation(spec: Json, length: int | None = None) -> list[Event]:
    """Returns the event for one of OpenAI's citations.

    If the `length` of the text that has just ended is given, the offsets count back from that text's end.
    """
    start, end = (count(spec, name) - (length or 0) for name in ("start_index", "end_index"))
    return [Citation(source, start, end, from_end=length is not None) for source in sources([spec])]


def count(holder: Any, *path: str | int) -> int:
    """Returns the count at a path in a vendor's JSON. Anything but a sane number counts as 0."""
    if holder is None:
        return 0
    value = dig(holder, path) if path else holder
    return int(value) if type(value) in (int, float) and 0 <= value < 1e12 else 0


def whole_call(block: int, call: Json, arguments: Any, signature: str | None = None) -> list[Event]:
    """Returns the events of a call that came in one piece. Its arguments may be an object, or the text of one."""
    start = ToolCall(block, string(call.get("id")) or new_id("call"), string(call["name"]), signature)
    text = arguments if isinstance(arguments, str) else dumps(arguments or {}).decode()
    return [start, Delta(text or "{}", Channel.ARGUMENTS, block)]


def ending(reason: str, meanings: dict[str, str | Code]) -> Finish | Failure:
    """Returns the Finish or Failure for a vendor's finish reason. A reason not in `meanings` is a normal stop."""
    meaning = meanings.get(reason, "stop")
    if isinstance(meaning, Code):
        return Failure(meaning, f"the answer was broken off: {reason}", vendor_code=reason)
    return Finish(meaning)
