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

    The reader finds the vendor's errors first, so those never get here. A frame of the wrong structure may simply
    raise, and the reader turns that into a failure of this stream.

    A decoder *relays* when the client speaks the vendor's dialect. It then returns what the client is to get as Frames,
    or as a lone Delta with a `path`. Usage, Finish and End come beside those, for the gateway's own use.
    """

    __slots__ = ("finished", "held_chars")
    ndjson = False  # The vendor sends one JSON document on each line, and not an event stream.
    binary = False  # The vendor sends its events in AWS's binary framing.

    def __init__(self) -> None:
        self.finished = False  # Every choice has a finish reason, so a close or a silence is a proper end.
        self.held_chars = 0  # The characters of output that are being held back.

    @abstractmethod
    def decode(self, frame: Frame) -> list[Event]: ...

    def watched(self, delta: Delta) -> tuple[bytes, ...]:
        """Returns what must not pass undecoded in more text like that of the latest frame, whose delta has a `path`.

        Each is ASCII, spelled as inside a JSON string. If there are any, `catch_up` gets the text that does pass.
        """
        return ()

    def catch_up(self, delta: Delta) -> None:  # noqa: B027
        """Takes note of text that has taken the fast path since the latest frame. It has been sent on already."""

    def usage_in(self, frame: Frame) -> Usage | None:
        """Returns the usage in a frame that has taken the fast path. Its text must not count a second time."""
        return next((event for event in self.decode(frame) if isinstance(event, Usage)), None)

    def frames_of(self, document: dict[str, Any], is_bare: bool) -> list[dict[str, Any]] | None:
        """If `document` is a whole answer that `decode` cannot read, returns the frames that would have streamed it.

        `is_bare` says that it came as plain JSON, and not inside an event.
        """
        return None

    def document_of(self, frames: list[dict[str, Any]]) -> dict[str, Any]:
        """Adds the frames of a relayed stream up into the document that the vendor would have sent in its place."""
        raise ValueError("this dialect is never relayed")


class ClientTemplate(Struct):
    """How the pump can write a delta by itself, and keep the encoder's records as the encoder would."""

    parts: tuple[bytes | Hole, ...]  # If there are none, nothing is written.
    counter: Counter | None = None  # A SEQUENCE or OFFSET hole shows it.
    chars: Counter | None = None  # The text's characters are added to it.
    kept: bytearray | None = None  # The text is appended to it, as the inside of a JSON string.
    kept_bytes: Counter | None = None  # The size of that JSON string is added to it.
    room: int = sys.maxsize  # After this many bytes have been kept, `delta` must be called again.


class Encoder(ABC):
    """Turns events into one client's answer. It sees only the events of the attempt that produced output.

    Every method returns whole events of the response body. Where the client did not ask for a stream, they return
    nothing until `end`, which returns the document.
    """

    __slots__ = ()
    sends_envelopes = False  # A delta that has an envelope is sent as it is, so the pump need not call `delta`.
    content_type = "text/event-stream; charset=UTF-8"  # This is the type of a streamed answer.

    @abstractmethod
    def begin(self, target: str, same_dialect: bool) -> bytes:
        """Called once, before the first event. Heartbeats may have gone before it."""

    @abstractmethod
    def delta(self, delta: Delta) -> bytes:
        """Encodes more text. This runs for every token that the pump does not carry."""

    def template(self, delta: Delta) -> ClientTemplate | None:
        """Returns what `delta` would do with more text like this, from now until it or `event` is next called.

        With None, the pump calls `delta` for each write, which costs about a fifth more.
        """
        return None

    @abstractmethod
    def event(self, event: Event) -> bytes:
        """Encodes any event but a Delta, an End or a Failure."""

    @abstractmethod
    def end(self) -> bytes:
        """Returns the API's ending, or what a relayed stream lacked of it. Raises Refused if it cannot end well."""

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
