"""The interface of the pump, which `compiled.c` and `twin.py` both have."""

from collections.abc import Callable, Iterable
from typing import Any

from rawproxy.wire.template import FrameTemplate

class Counter:
    """A number that an encoder and the pump both add to."""

    value: int

class StreamStats:
    """One stream's counts and times. The slow path and the pump both keep them, so they are always up to date.

    A time is minus infinity until there is one.
    """

    frames: int  # How many have been read.
    chars: int  # The characters of text in those frames.
    writes: int  # How many have been made to the client.
    byte_at: float  # When the last byte was read.
    output_at: float  # When the last output was read.
    written_at: float  # When the last write was made.
    longest_gap: float  # The longest time between two reads of output.
    last_frame: bytes | None  # The latest frame that no decoder has seen, if such frames tell the usage.

class Lane:
    """What the pump needs to know of one stream. The stream's body must be chunked on both legs.

    `source` and `client` are each a socket and its `net.tls.Tls`, or None. A read of over `max_bytes` is declined.

    With `lines_per_event`, any whole chunks that end a line are passed on. Otherwise a read must be whole frames
    that fit `template`, in whole chunks, and must not contain `forbidden`. `unwrap` turns a read of some other
    framing into that. With `merges`, one frame is written for the whole read, and otherwise one for each that came.

    The frame that is written is made by `client_program` (see `wire.template`), or else by `encode(before, text,
    after)` from the three pieces of the vendor's last frame. With neither, it is the vendor's own frame.

    `client_program` takes its numbers from `counter`, adds the text's characters to `chars`, appends the text
    without its quotes to `kept`, and adds its size with them to `kept_bytes`. A read is declined if it would take
    what has been kept past `room` bytes.

    With `unseen`, each read's text is appended to that, as the inside of a JSON string. The read is declined if its
    text, spelled so, contains any of `watched`, or if `unseen` already has a kilobyte.
    """

    # The owner is told of the first read at which both of these have been reached.
    review_at: float
    review_frames: int

    def __init__(
        self,
        owner: object,
        source: tuple[Any, Any],
        client: tuple[Any, Any],
        stats: StreamStats,
        max_bytes: int,
        *,
        lines_per_event: int = 0,
        template: FrameTemplate | None = None,
        forbidden: bytes | None = None,
        unwrap: Callable[[bytes], bytes] | None = None,
        merges: bool = False,
        keeps_last_frame: bool = False,
        encode: Callable[[bytes, bytes, bytes], bytes] | None = None,
        client_program: bytes | None = None,
        counter: Counter | None = None,
        chars: Counter | None = None,
        kept: bytearray | None = None,
        kept_bytes: Counter | None = None,
        room: int = 0,
        watched: tuple[bytes, ...] = (),
        unseen: bytearray | None = None,
    ) -> None: ...

class Pump:
    """Serves the lanes in a list that is indexed by their sources' descriptors, and that its caller keeps.

    When a call has made its writes, it calls `hand_over(unsent, leftovers, now)` if either list has anything:

    - `unsent` has `(owner, bytes)` for each write that the socket did not take whole. TLS has been applied.
    - `leftovers` has `(owner, data, problem)`. `data` is a read that was declined, or no bytes if there was nothing
      to read, or None if the read was forwarded. `problem` is None or an exception: EOFError at the socket's end,
      `ssl.SSLZeroReturnError` after close_notify, or whatever the socket, TLS or a callback raised.
    """

    def __init__(self, lanes: list[Lane | None], hand_over: Callable[[list[Any], list[Any], float], None]) -> None: ...
    def run(self, descriptors: Iterable[int], now: float, /) -> list[int]:
        """Reads each descriptor that has a lane once, and then makes all the writes. Returns those that have none."""

    def feed(self, lane: Lane, data: bytes, now: float, /) -> bool:
        """Forwards bytes that the caller has read and decrypted. Returns False if it declines them."""
