"""What the dialects share: the form of a written request, and the parts of a decoder that clients' dialects need."""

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

MAX_BLOCKS = 4096  # tool calls, items or content blocks in one answer; far beyond what any model gives


class Reading(msgspec.Struct, frozen=True):
    """How one attempt's answer is to be read."""

    profile: Profile
    same_dialect: bool = False
    smooth: bool = False
    choices: int = 1
    withhold_usage: bool = False  # we asked for it, and the client did not
    searches: bool = False  # the request lets the model search the web


class RelayDecoder(Decoder):
    """A decoder of a dialect that clients speak too, so that its frames may be relayed."""

    __slots__ = ("_extras", "_relaying", "_smooth")

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self._relaying = reading.same_dialect
        self._smooth = reading.smooth
        self._extras = 0

    def _is_news(self, extras: list[tuple[str, Any]]) -> bool:
        """Whether a frame's unknown members say anything that the client has not just been told.

        Merging keeps one envelope of many. That loses nothing where the members repeat, as a provider's name does.
        """
        if not extras:
            return False
        before, self._extras = self._extras, hash(dumps(extras))
        return self._extras != before


def extras_of(holder: Json, known: Collection[str]) -> list[tuple[str, Any]]:
    unknown = [(name, value) for name, value in holder.items() if value is not None and name not in known]
    return unknown and [member for member in unknown if not is_blank(member[1])]


def is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return value is None or value == "" or value == []


def made_frame(document: Json, name: str = "", preamble: bool = False) -> Frame:
    return Frame(name, b"", document, repaired=True, preamble=preamble)


def wrapped(text: str, channel: Channel, block: Hashable, document: Json, path: JsonPath, name: str = "") -> Delta:
    """A delta in an envelope of our making: `document`, which is used up, with the text at `path`."""
    return Delta(text, channel, block, envelope=envelope(document, path, name))


def string(value: Any) -> str:
    """A vendor's text, where null is none."""
    if value is not None and not isinstance(value, str):
        raise TypeError("not a string")
    return value or ""


def logprobs(tokens: Any) -> list[Event]:
    """The event for a vendor's list in chat's form, or nearly that."""
    if not tokens:
        return []
    return [
        Logprobs([_weight(each) | {"top_logprobs": [*map(_weight, each.get("top_logprobs") or ())]} for each in tokens])
    ]


def _weight(entry: Json) -> Json:
    token = string(entry.get("token"))
    return {"token": token, "logprob": entry.get("logprob") or 0.0, "bytes": entry.get("bytes") or list(token.encode())}


def sources(pages: Any, url: str = "url") -> list[Source]:
    return [Source(string(page[url]), string(page.get("title"))) for page in pages or () if page.get(url)]


def url_citation(spec: Json, length: int | None = None) -> list[Event]:
    """OpenAI's. With the `length` of the text that it lies in, which has just ended, it is counted from the end."""
    start, end = (count(spec, name) - (length or 0) for name in ("start_index", "end_index"))
    return [Citation(source, start, end, from_end=length is not None) for source in sources([spec])]


def count(holder: Any, *path: str | int) -> int:
    """A vendor's token count. Anything but a sane number counts as nothing."""
    if holder is None:  # as most of them are
        return 0
    value = dig(holder, path)
    return int(value) if type(value) in (int, float) and 0 <= value < 1e12 else 0


def whole_call(block: int, call: Json, arguments: Any, signature: str | None = None) -> list[Event]:
    """The events of a call that came in one piece, with its arguments as an object."""
    start = ToolCall(block, string(call.get("id")) or new_id("call"), string(call["name"]), signature)
    text = arguments if isinstance(arguments, str) else dumps(arguments or {}).decode()
    return [start, Delta(text or "{}", Channel.ARGUMENTS, block)]


def ending(reason: str, meanings: dict[str, str | Code]) -> Finish | Failure:
    """What a vendor's finish reason comes to. One that we have not heard of is a plain stop."""
    meaning = meanings.get(reason, "stop")
    if isinstance(meaning, Code):
        return Failure(meaning, f"the answer was broken off: {reason}", vendor_code=reason)
    return Finish(meaning)
