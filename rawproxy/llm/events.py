"""The events that every answer is made of, whichever dialect it came in."""

from collections.abc import Hashable
from decimal import Decimal
from enum import Enum
from typing import Any

from msgspec import Struct

from rawproxy.llm.errors.failure import Failure

JsonPath = tuple[str | int, ...]


class Channel(Enum):
    TEXT = "text"
    REASONING = "reasoning"
    REFUSAL = "refusal"
    ARGUMENTS = "arguments"  # A tool call's arguments. They belong to the ToolCall that has the same block.
    RECORD = "record"  # No delta has this channel. It marks an encoder's block for a Search or a CodeRun.


class Delta(Struct, gc=False):
    """A piece of text, never empty. Neighbours with the same channel and block may be merged, and any may be split."""

    text: str
    channel: Channel = Channel.TEXT
    block: Hashable = 0
    # Where the text lies in its frame's JSON. Setting it lets similar frames take the fast path. So a decoder sets it
    # only if the frame yields this event alone, and would yield the same with any other non-empty text.
    path: JsonPath | None = None
    # A relayed delta is sent in its *envelope*: the vendor's own frame, cut at each place where the text goes.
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
    quote: str = ""  # The words of the page that support the text.
    # If this is set, `start` and `end` count back from the end of the text so far. A decoder may not know the text's
    # length, since it does not see the frames on the fast path.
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
    """The probabilities of the text just before. Each token has `token`, `logprob`, `bytes` and `top_logprobs`."""

    tokens: list[dict[str, Any]]


class Usage(Struct, gc=False):
    """All that a vendor bills for in the answer so far. A later Usage replaces an earlier one.

    Vendors disagree on which counts include which. Here `input` and `output` are all the tokens, and the other counts
    of tokens are parts of those.
    """

    input: int
    output: int
    cached: int = 0  # The input that was read from a cache.
    reasoning: int = 0  # The output that was reasoning.
    cache_write: int = 0  # The input that was written to a cache.
    cache_write_1h: int = 0  # The part of `cache_write` that is kept for an hour.
    cache_write_12h: int = 0  # The part of `cache_write` that is kept for twelve hours.
    searches: int = 0  # The number of web searches.
    file_searches: int = 0
    server_tools: int = 0  # The runs of the vendor's other tools that have a fee, such as image generation.
    input_audio: int = 0
    input_image: int = 0
    input_video: int = 0
    cached_audio: int = 0  # These tokens are in both `cached` and `input_audio`.
    cached_image: int = 0
    output_audio: int = 0
    output_image: int = 0
    audio_seconds: int = 0  # The length of a recording that was transcribed.
    requests: int = 0  # How often `price.request` is charged, such as once for each image. Text models have 0.
    unreported: bool = False  # The vendor reports no usage for such a call, so only `price.request` can price it.

    model: str = ""  # The model that answered, if the vendor says. The one asked for may be an alias.
    other_model: bool = False  # `model` is a different model from the one asked for, such as a fallback.
    tier: str = ""  # The service tier, such as flex or priority, unless it is the standard one.
    geography: str = ""  # The region that the call was kept within, if the client asked for one.
    steps: "tuple[Usage, ...]" = ()  # The parts of these counts that are billed as calls of their own.
    # True if the vendor counted these tokens but does not bill them. Each of `steps` has its own flag.
    waived: bool = False
    reported_cost: Decimal | None = None  # The vendor's own figure for the whole call, in US dollars.
    uncertain: bool = False  # The answer does not say enough to work out the vendor's bill exactly.


class Finish(Struct):
    reason: str  # One of stop, length, tool_calls or content_filter.
    stop_sequence: str | None = None  # The stop sequence that ended the answer, if that is known.


class Frame(Struct):
    """One event as the vendor sent it. When an answer is relayed untranslated, these are passed on to the client."""

    name: str  # The value of the `event:` line, or empty if there is none.
    data: bytes
    json: Any  # The parsed `data`, or None if that is not JSON, as with [DONE].
    repaired: bool = False  # `json` was changed, so `data` is out of date.
    preamble: bool = False  # True if the frame holds no output, so that it can be held back and another target tried.


class End(Struct):
    """The answer has ended properly."""


Event = Delta | ToolCall | Signature | Citation | Search | CodeRun | Logprobs | Usage | Finish | Frame | End | Failure

# Code that runs for each event tests its type with `type`, since `isinstance` is slow to say no to a Struct.
ENDINGS = frozenset((End, Failure))
_NOT_OUTPUT = frozenset((Usage, Finish, Signature, *ENDINGS))


def is_output(event: Event) -> bool:
    """Returns whether the event is part of the answer itself. Anything else can be held back, and forgotten."""
    if type(event) is Frame:
        return not event.preamble
    return type(event) not in _NOT_OUTPUT
