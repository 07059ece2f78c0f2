"""What the gateway asks of a dialect: decoders for vendors' answers, and encoders for clients."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Delta, Event, Frame


class Decoder(ABC):
    """Turns one attempt's frames into events.

    Frames that the error table matches never get here. A frame of the wrong structure may simply raise: the reader
    turns that into a failure of this stream.

    In the same dialect, all that the client is to get comes back as a Frame, or as a lone Delta with a `path`, which
    the reader wraps in the frame's envelope. Usage, Finish and End then come beside them for the gateway's own use.
    """

    __slots__ = ("finished",)
    ndjson = False  # one JSON document a line, instead of an event stream
    binary = False  # its events come in AWS's binary framing

    def __init__(self) -> None:
        self.finished = False  # every choice has a finish reason, so EOF or silence is a proper end

    @abstractmethod
    def decode(self, frame: Frame) -> list[Event]: ...


class Encoder(ABC):
    """Turns events into one client's answer. It sees those of a single attempt: the one that produced output.

    Every method returns whole events of the response body. Where the client did not ask for a stream, they return
    nothing until `end`, which returns the document.
    """

    __slots__ = ()
    sends_envelopes = False  # all that `delta` does with a delta in an envelope is to send it, so it can be left out
    content_type = "text/event-stream; charset=UTF-8"  # of a streamed answer

    @abstractmethod
    def begin(self, target: str, same_dialect: bool) -> bytes:
        """Called once, before the first event. Heartbeats may have gone before it."""

    @abstractmethod
    def delta(self, delta: Delta) -> bytes:
        """The per-token path."""

    @abstractmethod
    def event(self, event: Event) -> bytes:
        """A ToolCall, Signature, Usage, Finish or Frame."""

    @abstractmethod
    def end(self) -> bytes:
        """The proper ending, or what the vendor left out of it. Raises Refused where the API calls it a failure."""

    @abstractmethod
    def fail(self, failure: Failure) -> bytes:
        """The ending of a stream whose head has gone. `begin` may never have been called."""

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    def take_over(self, text: str, frames: Sequence[dict[str, Any]]) -> bool:
        """An answer of plain `text` was cut. Readies this to write the rest from events, or says that it cannot.

        If the answer was relayed, `frames` has the last one of each kind, in the order in which the kinds first came.
        """
        return False
