"""What the gateway asks of a format: a decoder for a vendor's answer, and an encoder for a client's."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rawproxy.llm.errors.failure import Failure
from rawproxy.llm.events import Delta, Event, Frame, Usage
from rawproxy.pump import Counter
from rawproxy.wire.template import Hole


class Decoder(ABC):
    """Turns one attempt's frames into events.

    The reader finds the vendor's errors first, so a decoder never sees them. A decoder may simply raise on a frame of
    the wrong structure, and the reader turns the exception into a failure of this stream.

    A decoder *relays* when the client speaks the vendor's dialect. It then returns what the client is to get as Frames,
    or as a lone Delta with a `path`. It also returns Usage, Finish and End, for the gateway's own use.
    """

    __slots__ = ("finished", "held_chars")
    ndjson = False  # The vendor sends one JSON document on each line, and not an event stream.
    binary = False  # The vendor sends its events in AWS's binary framing.

    def __init__(self) -> None:
        self.finished = False  # Every choice has a finish reason, so the answer is whole even if no more comes.
        self.held_chars = 0  # The characters of output that are being held back.

    @abstractmethod
    def decode(self, frame: Frame) -> list[Event]: ...

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        """Returns the strings that keep a frame off the fast path if its text holds one. `delta` is the latest text.

        Each string is ASCII, spelled as inside a JSON string. If there are any, `catch_up` is later given the text
        that did take the fast path.
        """
        return ()

    def catch_up(self, delta: Delta) -> None:  # noqa: B027
        """Takes note of text that has taken the fast path since the latest frame. The client has that text already."""

    def usage_in(self, frame: Frame) -> Usage | None:
        """Returns the usage in a frame that has taken the fast path. An override must not count the text again."""
        return next((event for event in self.decode(frame) if isinstance(event, Usage)), None)

    def frames_of(self, document: dict[str, Any], is_bare: bool) -> list[dict[str, Any]] | None:
        """If `document` is a whole answer that `decode` cannot read, returns the frames that would have streamed it.

        `is_bare` says that the document came as plain JSON, and not inside an event.
        """
        return None

    def document_of(self, frames: list[dict[str, Any]]) -> dict[str, Any]:
        """Adds the frames of a relayed stream up into the document that the vendor would have sent in its place."""
        raise ValueError("this dialect is never relayed")


class ClientTemplate(Struct):
    """Tells the pump how to write a delta to the client, and update the encoder's counts, without calling it."""

    parts: tuple[bytes | Hole, ...]  # The client's frame, as fixed bytes and holes to fill. If empty, nothing is sent.
    counter: Counter | None = None  # The pump writes this counter's value into a SEQUENCE or OFFSET hole.
    chars: Counter | None = None  # The pump adds the number of characters in each text to this counter.
    kept: bytearray | None = None  # The pump appends each text here, as the inside of a JSON string.
    kept_bytes: Counter | None = None  # The pump adds the size of each kept JSON string to this counter.
    room: int = sys.maxsize  # After this many bytes have been kept, the pump must call `Encoder.delta` again.


class Encoder(ABC):
    """Turns events into one client's answer. It sees only the events of the attempt that produced output.

    Every method returns whole events of the response body. Where the client did not ask for a stream, they return
    nothing until `end`, which returns the document.
    """

    __slots__ = ()
    # If true, a relayed delta is sent in the vendor's own frame, so the pump need not call `delta`.
    sends_envelopes = False
    content_type = "text/event-stream; charset=UTF-8"  # This is the type of a streamed answer.

    def unwrapped(self) -> "Encoder":
        """Returns the encoder that holds the answer's state. That is this one, unless it only reframes another's."""
        return self

    @abstractmethod
    def begin(self, target: str, same_dialect: bool) -> bytes:
        """Returns the answer's opening. It is called once, before the first event, but perhaps after heartbeats."""

    @abstractmethod
    def delta(self, delta: Delta) -> bytes:
        """Encodes more text. This runs for every token that the pump does not carry."""

    def template(self, delta: Delta) -> ClientTemplate | None:
        """Returns a template for more text of this delta's block. It is valid until `delta` or `event` is called.

        If this returns None, the pump calls `delta` for each write, which costs about a fifth more.
        """
        return None

    @abstractmethod
    def event(self, event: Event) -> bytes:
        """Encodes any event but a Delta, an End or a Failure."""

    @abstractmethod
    def end(self) -> bytes:
        """Returns the answer's last events, except any that were already relayed.

        Raises Refused if the answer cannot be finished in this API.
        """

    @abstractmethod
    def fail(self, failure: Failure) -> bytes:
        """Returns the error that ends a stream whose head has been sent. `begin` may never have been called."""

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    def take_over(self, text: str, frames: Sequence[dict[str, Any]]) -> bool:
        """Prepares to write the rest of an answer that was cut after `text`. Returns False if that is not possible.

        If the answer was relayed, `frames` has the last one of each kind, in the order in which the kinds first came.
        """
        return False
