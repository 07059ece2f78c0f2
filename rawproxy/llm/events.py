"""The events that every answer is made of, whichever dialect it came in."""

from collections.abc import Hashable
from enum import Enum
from typing import Any

from msgspec import Struct

from rawproxy.llm.errors.failure import Failure

JsonPath = tuple[str | int, ...]


class Channel(Enum):
    TEXT = "text"
    REASONING = "reasoning"
    REFUSAL = "refusal"
    ARGUMENTS = "arguments"  # of the ToolCall with the same block
    RECORD = "record"  # no delta has it: an encoder's block for a Search or a CodeRun


class Delta(Struct, gc=False):
    """More text, never empty. Neighbours with the same channel and block may be merged, and any may be split."""

    text: str
    channel: Channel = Channel.TEXT
    block: Hashable = 0
    # Where the text lies in its frame's JSON. A decoder sets this on a plain frame only: one that yields this event
    # alone, and would yield the same for any other non-empty text without the decoder having to see it.
    path: JsonPath | None = None
    # Same dialect: the vendor's own frame, as the bytes around the text's JSON string, which it may hold twice.
    envelope: tuple[bytes, ...] | None = None


class ToolCall(Struct):
    """The start of a call. Its arguments follow as deltas."""

    block: Hashable
    id: str
    name: str
    signature: str | None = None


class Signature(Struct):
    """A vendor's opaque state for the reasoning so far, which it wants back in the next turn."""

    value: str


class Source(Struct, frozen=True):
    url: str
    title: str = ""


class Citation(Struct):
    """A page that supports some of the text so far. `start` and `end` count characters of the answer's whole text."""

    source: Source
    start: int
    end: int
    quote: str = ""  # of the page
    # They count from the end of the text so far, and are not positive. A decoder does not see text on the fast path.
    from_end: bool = False


class Search(Struct):
    """A web search that the vendor has run."""

    query: str
    sources: list[Source]


class CodeRun(Struct):
    """Code that the vendor has run."""

    code: str
    output: str
    failed: bool = False


class Logprobs(Struct):
    """For the text just before it, in chat's form: each has `token`, `logprob`, `bytes` and `top_logprobs`."""

    tokens: list[dict[str, Any]]


class Usage(Struct):
    """All that a vendor bills for, so far: a later one replaces an earlier one.

    Vendors disagree on which counts include which. Here `input` and `output` are all the tokens, and the other counts
    of tokens are parts of those.
    """

    input: int
    output: int
    cached: int = 0  # of the input, read from a cache
    reasoning: int = 0  # of the output
    cache_write: int = 0  # of the input
    cache_write_1h: int = 0  # of `cache_write`, kept for an hour
    searches: int = 0  # of the web
    file_searches: int = 0
    input_audio: int = 0
    input_image: int = 0
    input_video: int = 0
    cached_audio: int = 0  # of both `cached` and `input_audio`
    cached_image: int = 0
    output_audio: int = 0
    output_image: int = 0
    model: str = ""  # that answered, if the vendor says: the one asked for may be an alias
    tier: str = ""  # of service, such as flex or priority


class Finish(Struct):
    reason: str  # stop, length, tool_calls or content_filter
    stop_sequence: str | None = None  # the one that ended it, where that is known


class Frame(Struct):
    """One event as the vendor sent it. In the same dialect, a decoder returns those that the client is to get."""

    name: str  # from the `event:` line, or empty
    data: bytes
    json: Any  # `data`, parsed; None where it is not JSON, as with [DONE]
    repaired: bool = False  # `json` was changed, so `data` is out of date
    preamble: bool = False  # says nothing yet, so it can be held back and another target tried


class End(Struct):
    """The dialect's terminator."""


Event = Delta | ToolCall | Signature | Citation | Search | CodeRun | Logprobs | Usage | Finish | Frame | End | Failure
