"""The base of every API's encoder. It sorts an answer's events into blocks, which a subclass writes in its own form."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from types import MappingProxyType
from typing import cast

from msgspec import Raw, Struct
from msgspec.structs import replace

from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import (
    Channel,
    Citation,
    CodeRun,
    Delta,
    Event,
    Finish,
    Frame,
    Logprobs,
    Search,
    Signature,
    ToolCall,
    Usage,
)
from rawproxy.llm.formats.common.decode import MAX_BLOCKS
from rawproxy.llm.jsonio import dumps, loads
from rawproxy.llm.node import peek as peek
from rawproxy.llm.request import Alias, Expected, Json
from rawproxy.llm.stream.codec import ClientTemplate, Encoder
from rawproxy.llm.stream.shape import HOLE
from rawproxy.llm.tags import new_id
from rawproxy.pump import Counter
from rawproxy.wire import sse
from rawproxy.wire.template import around_text

MAX_KEPT_BYTES = 32 << 20  # This bounds an answer that must be kept whole. No model's longest comes near it.
GROWTH_STEP_BYTES = 64 * 1024
CITATION_BYTES = 512  # A citation takes about this much memory, apart from its words.
COMMENT = b": keep-alive\n\n"

_ARGUMENTS = Channel.ARGUMENTS


class Asked(Struct):
    """All that an encoder knows of the request. It omits the history, since it stays in memory all stream long."""

    model: str
    stream: bool
    expected: Expected | None  # What translating the request left for the encoder, such as tools' aliases.
    usage: bool  # A chat client wants a chunk with the usage.
    stored: bool  # A Responses client may come back with the answer's id.
    thoughts: bool = True  # A Gemini client wants to see the reasoning.
    settings: bytes = b""  # A Response repeats these members of the request.
    previous_id: str | None = None  # The stored Response that this one follows.
    clock: Callable[[], float] | None = None  # The clock gives a Response its `completed_at`.
    storable: bool = True  # A translated Response can be stored, since `responses.keep` is not off.
    compacts: bool = False  # The client called /responses/compact, whose answer is not a Response.

    def expects(self) -> Expected:
        """Returns `expected`. An empty one is made on first use, so that a relayed stream takes no memory for it."""
        self.expected = self.expected or Expected()
        return self.expected


class Block:
    """A run of one channel's text, a tool call, or a record of a tool that the vendor ran."""

    __slots__ = (
        "call",
        "channel",
        "char_counter",
        "citations",
        "escaped",
        "index",
        "kept",
        "logprobs",
        "record",
        "signature",
    )

    def __init__(self, channel: Channel, index: int, call: ToolCall | None, kept: bool) -> None:
        self.kept = kept  # The block's text is needed again after it has streamed.
        self.channel = channel
        self.index = index
        self.char_counter = Counter()  # It counts the block's characters, including those that the pump writes.
        self.call = call
        self.signature: str | None = None
        self.escaped = bytearray()  # Its text is kept as the inside of a JSON string, ready to be sent again.
        self.citations: list[Citation] = []  # Their offsets count from the start of this block.
        self.logprobs: list[Raw] = []
        self.record: Json = {}  # The record of a tool that the vendor ran, in the form of the client's API.

    @property
    def chars(self) -> int:
        return self.char_counter.value

    def takes(self, channel: Channel) -> bool:
        """Whether more text of this channel belongs in this block. Signed reasoning must not grow."""
        return self.channel is channel and self.signature is None

    def json(self) -> Raw:
        return Raw(b'"' + self.escaped + b'"')

    def text(self) -> str:
        return str(loads(bytes(self.json())))

    def arguments(self) -> Json | None:
        """Returns a call's arguments, or None unless they are a whole JSON object."""
        try:
            arguments = loads(self.text().encode(errors="replace"))
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None

    def free_text(self) -> str:
        """Returns the input of a free-text tool, which the model should have wrapped as `{"input": ...}`."""
        text = (self.arguments() or {}).get("input")
        return text if isinstance(text, str) else self.text()


# A relayed stream has no blocks. So encoders share these read-only stand-ins until `_add` makes the first block.
_NO_BLOCKS = cast(list[Block], ())
_NO_TEXTS = cast(list[tuple[int, Block]], ())
_NO_CALLS = cast(dict[Hashable, Block], MappingProxyType({}))


class BlockEncoder(Encoder):
    """Relays frames of the client's own dialect. All other events reach a subclass as blocks that never overlap.

    Chat lets the arguments of parallel calls interleave, and no other API does. So a call stays open until its
    arguments are whole, and blocks that start before then wait for the end.
    """

    __slots__ = (
        "_asked",
        "_blocks",
        "_calls",
        "_finish",
        "_id",
        "_kept",
        "_next_growth",
        "_now",
        "_open",
        "_relaying",
        "_started",
        "_stop_sequence",
        "_target",
        "_texts",
        "_usage",
        "on_growth",
    )
    sends_envelopes = True
    kept_channels: tuple[Channel, ...] = (Channel.ARGUMENTS,)

    def __init__(self, asked: Asked, request_id: str, now: int) -> None:
        self._asked = asked
        self._id = request_id
        self._now = now
        self._target = ""
        self._relaying = False
        self._blocks = _NO_BLOCKS
        self._texts = _NO_TEXTS  # The text blocks, each with its offset in the whole text.
        self._started = 0  # The number of blocks that have been started for the client. The rest wait.
        self._open: Block | None = None
        self._calls = _NO_CALLS
        self._kept = Counter()  # It counts the bytes kept in memory, including those that the pump keeps.
        self._next_growth = GROWTH_STEP_BYTES
        self.on_growth: Callable[[], None] | None = None  # It is called each time that `kept_bytes` grows by a step.
        self._usage: Usage | None = None
        self._finish = "stop"
        self._stop_sequence: str | None = None

    @property
    def kept_bytes(self) -> int:
        return self._kept.value

    @abstractmethod
    def _opening(self) -> bytes:
        """Returns the events that come before the first block."""

    @abstractmethod
    def _start(self, block: Block) -> bytes: ...

    @abstractmethod
    def _piece(self, block: Block, text: bytes) -> bytes:
        """Returns the event for more of the open block. `text` is a JSON string, with its quotation marks."""

    @abstractmethod
    def _stop(self, block: Block) -> bytes: ...

    @abstractmethod
    def _closing(self) -> bytes:
        """Returns the last events. It is called for a relayed stream too."""

    @abstractmethod
    def _document(self) -> Json | Raw:
        """Returns the answer for a client that did not ask for a stream."""

    @abstractmethod
    def _error(self, failure: Failure) -> bytes: ...

    def _piece_template(self, block: Block) -> ClientTemplate | None:
        """Returns what `_piece` writes, for the pump. A subclass whose `_piece` changes any state must override it."""
        return ClientTemplate(around_text(self._piece(block, HOLE).split(HOLE)))

    def _records(self, run: Search | CodeRun) -> list[Json]:
        """Returns the blocks that show a tool which the vendor ran, where the API has any."""
        return []

    def _logprobs_event(self, block: Block, tokens: list[Raw]) -> bytes:
        """Returns the logprobs of the open block's latest text, where the API has a place for them."""
        return b""

    def _fit_id(self, call_id: str) -> str:
        """Returns a call's id in a form that the API's own vendor would accept in the next turn."""
        return call_id

    def _relay(self, frame: Frame) -> bytes:
        return sse.event(dumps(frame.json) if frame.repaired else frame.data, frame.name)

    def begin(self, target: str, same_dialect: bool) -> bytes:
        self._target = target
        self._relaying = same_dialect
        return self._opening() if self._asked.stream and not same_dialect else b""

    def delta(self, delta: Delta) -> bytes:
        text = dumps(delta.text)
        if delta.envelope is not None:
            return text.join(delta.envelope)
        block = self._open
        if block is None or block.channel is not delta.channel or block.call is not None:
            return self._delta_in_other_block(delta, text)
        block.char_counter.value += len(delta.text)
        if block.kept:
            self._keep(block, text)
        return self._piece(block, text)

    def template(self, delta: Delta) -> ClientTemplate | None:
        block = self._open
        if block is None or block.channel is not delta.channel:
            return None
        if block.call is not None and self._calls.get(delta.block) is not block:
            return None
        template = self._piece_template(block)
        if template is None:
            return None
        template.chars = block.char_counter
        if block.kept:
            template.kept = block.escaped
            template.kept_bytes = self._kept
            template.room = MAX_KEPT_BYTES - self._kept.value
        return template

    def event(self, event: Event) -> bytes:
        if isinstance(event, Frame):
            return self._relay(event)
        if isinstance(event, Usage):
            self._usage = event
        elif isinstance(event, Finish):
            self._finish = event.reason
            self._stop_sequence = event.stop_sequence
        elif isinstance(event, ToolCall):
            self._count(len(event.id) + len(event.name) + len(event.signature or ""))
            return self._add_call(event)
        elif isinstance(event, Signature):
            return self._sign(event.value)
        elif isinstance(event, Citation):
            self._cite(event)
        elif isinstance(event, Logprobs):
            return self._add_logprobs(event.tokens)
        elif isinstance(event, Search | CodeRun):
            return b"".join([self._add_record(record) for record in self._records(event)])
        return b""

    def end(self) -> bytes:
        if self._finish in ("stop", "tool_calls"):
            self._finish = "tool_calls" if self._calls else "stop"
        if self._asked.stream:
            return self._drain(self._blocks[self._started :]) + self._closing()
        for block in self._calls.values():
            block.escaped = block.escaped or bytearray(b"{}")
        return dumps(self._document())

    def fail(self, failure: Failure) -> bytes:
        """Sends any text that was waiting, and then the error. An unfinished call is left open, so no agent runs it."""
        if self._open is not None and (self._open.call is None or self._open.arguments() is None):
            self._open = None
        waiting = [block for block in self._blocks[self._started :] if block.call is None]
        for index, block in enumerate(waiting, self._started):
            block.index = index
        return (self._drain(waiting) if self._asked.stream else b"") + self._error(failure)

    def heartbeat(self) -> bytes:
        return COMMENT

    def take_over(self, text: str, frames: Sequence[Json]) -> bool:
        if not self._relaying:
            return True
        if not self._adopt(frames):
            return False
        self._relaying = False
        # We encode the text so far only to reach the right state. The client already has it, so the bytes are dropped.
        self._add(Channel.TEXT)
        self.delta(Delta(text))
        self._catch_up(frames)
        return True

    def _adopt(self, frames: Sequence[Json]) -> bool:
        """Takes over the ids of a relayed answer. Returns False unless it has exactly one block, of text."""
        return True

    def _catch_up(self, frames: Sequence[Json]) -> None:
        """Notes the events that the client was sent after the relayed text, so that they are not sent again."""

    def _delta_in_other_block(self, delta: Delta, text: bytes) -> bytes:
        """Finds or starts the block for a delta that does not simply continue the open text."""
        out = b""
        if delta.channel is _ARGUMENTS:
            block = self._calls[delta.block]
            if block.index < self._started and block is not self._open:
                if delta.text.isspace():
                    return b""
                raise Refused(Code.UPSTREAM_ERROR, "sent more arguments for a tool call that was complete")
        elif len(self._blocks) > self._started and self._blocks[-1].takes(delta.channel):
            block = self._blocks[-1]
        else:
            block, out = self._add(delta.channel)
        block.char_counter.value += len(delta.text)
        if block is not self._open or block.kept:
            self._keep(block, text)
        return out + self._piece(block, text) if block is self._open else out

    def _add(
        self, channel: Channel, call: ToolCall | None = None, signature: str | None = None, record: Json | None = None
    ) -> tuple[Block, bytes]:
        """Returns a new block, and the events that start it, which are empty if it must wait for an open call."""
        if len(self._blocks) >= 4 * MAX_BLOCKS:
            raise Refused(Code.UPSTREAM_ERROR, "the answer has too many parts")
        if self._blocks is _NO_BLOCKS:
            self._blocks = []
            self._texts = []
            self._calls = {}
        block = Block(channel, len(self._blocks), call, channel in self.kept_channels)
        block.signature = signature
        block.record = record or {}
        self._blocks.append(block)
        if channel is Channel.TEXT:
            self._texts.append((self._text_chars(), block))
        if not self._asked.stream or block.index > self._started:
            return block, b""
        if self._open is not None and self._open.call is not None and self._open.arguments() is None:
            return block, b""
        return block, self._close() + self._begin(block)

    def _add_call(self, call: ToolCall) -> bytes:
        """Starts a call. Its signature goes in a block of reasoning before it, unless the API has a field for that."""
        out = self._sign(call.signature) if call.signature and not self._signs_calls() else b""
        # An id that the conversation already has is replaced. Some vendors number each turn's calls afresh, and others
        # refuse a history in which an id comes twice.
        taken = self._asked.expects().call_ids
        call_id = new_id("call") if call.id in taken else call.id
        taken.add(call_id)
        block, start = self._add(_ARGUMENTS, replace(call, id=self._fit_id(call_id)))
        self._calls[call.block] = block
        return out + start

    def _add_record(self, record: Json) -> bytes:
        self._count(len(dumps(record)))
        block, out = self._add(Channel.RECORD, record=record)
        return out + self._close() if block is self._open else out

    def _cite(self, citation: Citation) -> None:
        """Attaches a citation to the block in which its text ends. It is sent when that block closes."""
        self._count(CITATION_BYTES + len(citation.source.url) + len(citation.source.title) + len(citation.quote))
        if not self._texts:
            return
        citation = self._from_start(citation)
        at = bisect_left(self._texts, citation.end, key=lambda text: text[0])
        offset, block = self._texts[max(at - 1, 0)]
        start, end = (min(max(edge - offset, 0), block.chars) for edge in (citation.start, citation.end))
        block.citations.append(Citation(citation.source, start, end, citation.quote))

    def _from_start(self, citation: Citation) -> Citation:
        shift = self._text_chars() if citation.from_end else 0
        return Citation(citation.source, citation.start + shift, citation.end + shift, citation.quote)

    def _text_chars(self) -> int:
        return sum(start + last.chars for start, last in self._texts[-1:])

    def _add_logprobs(self, tokens: list[Json]) -> bytes:
        if not self._blocks or self._blocks[-1].channel is not Channel.TEXT:
            return b""
        block = self._blocks[-1]
        written = [Raw(dumps(token)) for token in tokens]  # Parsed tokens would take ten times the memory.
        self._count(sum(map(len, written)))
        block.logprobs += written
        return self._logprobs_event(block, written) if block is self._open else b""

    def _signs_calls(self) -> bool:
        """Whether the API has a place for a signature on a call."""
        return False

    def _sign(self, signature: str) -> bytes:
        self._count(len(signature))
        block = self._blocks[-1] if self._blocks else None
        out = b""
        if block is None or not block.takes(Channel.REASONING):
            block, out = self._add(Channel.REASONING, signature=signature)
        block.signature = signature
        return out + self._close() if block is self._open else out

    def _begin(self, block: Block) -> bytes:
        self._open = block
        self._started += 1
        out = self._start(block)
        return out + self._piece(block, bytes(block.json())) if block.escaped else out

    def _close(self) -> bytes:
        block, self._open = self._open, None
        if block is None:
            return b""
        if block.call is not None and not block.escaped:
            block.escaped += b"{}"
            return self._piece(block, b'"{}"') + self._stop(block)
        return self._stop(block)

    def _drain(self, waiting: list[Block]) -> bytes:
        return b"".join([*(self._close() + self._begin(block) for block in waiting), self._close()])

    def _keep(self, block: Block, text: bytes) -> None:
        self._count(len(text))
        block.escaped += text[1:-1]

    def _count(self, size: int) -> None:
        self._kept.value += size
        if self._kept.value < self._next_growth:
            return
        self._next_growth = min(self._kept.value + GROWTH_STEP_BYTES, MAX_KEPT_BYTES)
        if self.on_growth is not None:
            self.on_growth()
        if self.kept_bytes > MAX_KEPT_BYTES:
            raise Refused(Code.UPSTREAM_ERROR, f"the answer is over {MAX_KEPT_BYTES >> 20} MiB")

    def _alias(self, block: Block) -> Alias:
        assert block.call is not None
        return self._asked.expects().aliases.get(block.call.name) or Alias(block.call.name, None, False)
