"""One request's leg to an upstream: a pooled or new connection, the response's head, and its body's framing."""

import asyncio
import errno
from enum import Enum, auto

from msgspec import Struct

from rawproxy.http.batching import BatchedReads
from rawproxy.net.address import Origin
from rawproxy.net.connection import BACKPRESSURE, Connection
from rawproxy.net.dialler import Dialler, explain
from rawproxy.net.pool import Pool
from rawproxy.net.protocol import NO_PROTOCOL, ConnectionProtocol
from rawproxy.net.timers import Timers
from rawproxy.wire.body import Body, ChunkedBody
from rawproxy.wire.heads import BadHead, HeadSplitter, Response, parse_response

MAX_INTERIM_RESPONSES = 32
_OUR_OWN_SHORTAGE = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


class Network:
    """What all connections to upstreams share."""

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.dialler = Dialler(timers)
        self.pool = Pool(timers)


class Fault(Enum):
    OURS = auto()  # We are out of descriptors, ports or memory.
    THEIRS = auto()
    CUT = auto()  # The connection ended in the middle of the body.


class Receiver:
    """Gets an `Upstream`'s events. Unless the upstream is closed first, `on_complete` or `on_broken` is called once."""

    __slots__ = ()

    def on_connected(self, connection: Connection) -> None:
        """There is a connection, and the receiver should write its request now."""

    def on_blocked(self, blocked: bool) -> None:
        """The upstream has fallen behind in reading the request, or caught up."""

    def on_interim(self, response: Response) -> None:
        """A 1xx other than 101 has come."""

    def on_upgrade(self, response: Response, connection: Connection, early_data: bytes) -> None:
        """A 101 has come, in answer to our offer of an upgrade. The connection is now the receiver's."""

    def on_response(self, response: Response) -> None:
        pass

    def after_first_read(self) -> None:
        """Called after the read that brought the head, once any body bytes in that read have been reported."""

    def on_payload(self, payload: bytes) -> None:
        pass

    def on_batching(self, active: bool, now: float) -> None:
        """Called when batching begins or ends. Batched text has waited in the kernel, and should not be held again."""

    def on_complete(self, body: Body) -> None:
        pass

    def on_broken(self, fault: Fault, message: str) -> None:
        """The request has failed. The connection has already been closed."""

    def crash(self, error: Exception) -> None:
        raise error


_NO_RECEIVER = Receiver()


class Upstream(Struct, ConnectionProtocol, eq=False):
    """The protocol of an upstream's connection, for as long as one request uses it."""

    network: Network
    receiver: Receiver
    origin: Origin
    _method: str
    _max_head: int
    connection: Connection | None = None
    body: Body | None = None  # The body's decoder, once the final response's head has come.
    # If the receiver sets this, every read goes to its `on_read` in place of `read_body`.
    batching: BatchedReads | None = None
    # Whether the connection is from the pool and has not answered yet, so that it may have been dead all along.
    stale: bool = False
    upgrade_offered: bool = False
    _splitter: HeadSplitter | None = None
    _dial: asyncio.Task[None] | None = None
    _keep_alive: bool = False
    _interim: int = 0

    def connect(self, *, fresh: bool = False) -> None:
        self._splitter = HeadSplitter(self._max_head)
        pooled = None if fresh else self.network.pool.take(self.origin)
        self.stale = pooled is not None
        if pooled is None:
            self._dial = asyncio.create_task(self._dial_origin())
        else:
            pooled.set_protocol(self)
            self.connection = pooled
            self.receiver.on_connected(pooled)

    def close(self, *, reuse: bool = False) -> None:
        """Ends the leg, in any phase. With `reuse`, the connection is pooled if it turns out to be fit for that."""
        self.receiver = _NO_RECEIVER
        self._disconnect(reuse and self._keep_alive)

    def _disconnect(self, reuse: bool) -> None:
        connection, self.connection = self.connection, None
        if self.batching is not None:
            self.batching.close()
            self.batching = None
        if self._dial is not None:
            self._dial.cancel()
            self._dial = None
        if connection is None:
            return
        if reuse and self.body is not None and connection.reusable:
            self.network.pool.give(self.origin, connection, self.body)
        else:
            # We detach first, or this connection's `connection_lost` could be mistaken for that of a retry's
            # connection.
            connection.set_protocol(NO_PROTOCOL)
            connection.hang_up()

    async def _dial_origin(self) -> None:
        try:
            try:
                await self.network.dialler.dial(self.origin, self)
            except OSError as error:
                if self._dial is asyncio.current_task():
                    self._dial = None
                    fault = Fault.OURS if error.errno in _OUR_OWN_SHORTAGE else Fault.THEIRS
                    way = f" through the egress proxy {self.origin.proxy.address}" if self.origin.proxy else ""
                    self._break(fault, f"could not connect to {self.origin.address}{way}: {explain(error)}")
        except Exception as error:
            self.crash(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, Connection)
        self.connection = transport
        self._dial = None
        self.receiver.on_connected(transport)

    @property
    def unsent_bytes(self) -> int:
        return self.connection.unsent_bytes if self.connection else 0

    def pause_writing(self) -> None:
        self.receiver.on_blocked(True)

    def resume_writing(self) -> None:
        self.receiver.on_blocked(False)

    # The response.

    @property
    def between_chunks(self) -> bool:
        """Whether the body's decoder holds nothing, so that the pump may take whole chunks without it."""
        return isinstance(self.body, ChunkedBody) and self.body.between_chunks

    def note_events(self, now: float) -> None:
        if self.batching is not None:
            self.batching.note_events(now)

    def catch_up(self) -> None:
        if self.batching is not None:
            self.batching.catch_up()

    def pause(self, paused: bool) -> None:
        if self.connection is not None:
            self.connection.set_paused(BACKPRESSURE, paused)
        if self.batching is not None:
            self.batching.stop_batching()

    def data_received(self, data: bytes) -> None:
        if self.batching is not None:
            self.batching.on_read(data, self.network.timers.now())
        elif self.body is None:
            self._read_heads(data)
        else:
            self.read_body(data)

    def _read_heads(self, data: bytes) -> None:
        self.stale = False
        while self._splitter is not None and self.connection is not None:
            try:
                found = self._splitter.feed(data)
                if found is None:
                    return
                head, data = found
                response = parse_response(head, upgrade_offered=self.upgrade_offered)
            except BadHead as error:
                self._break(Fault.THEIRS, f"sent a bad response: {error}")
                return
            if response.status >= 200:
                self._start_body(response, data)
            elif response.status == 101:
                connection, self.connection = self.connection, None
                connection.set_protocol(NO_PROTOCOL)
                self.receiver.on_upgrade(response, connection, data)
            elif self._interim < MAX_INTERIM_RESPONSES:
                self._interim += 1
                self.receiver.on_interim(response)
            else:
                self._break(Fault.THEIRS, "sent interim responses without end")

    def _start_body(self, response: Response, data: bytes) -> None:
        self._splitter = None
        self.body = response.body(self._method)
        self._keep_alive = response.keep_alive and type(self.body) is not Body
        self.receiver.on_response(response)
        if self.connection is not None:
            self.read_body(data)
        self.receiver.after_first_read()

    def read_body(self, data: bytes) -> None:
        body = self.body
        # The upstream may have been closed since these bytes were read in a batch.
        if body is None or self.connection is None:
            return
        if payload := body.feed(data):
            self.receiver.on_payload(payload)
        if body.error:
            self._break(Fault.THEIRS, f"sent a malformed body: {body.error}")
        elif body.ended:
            self.receiver.on_complete(body)

    def eof_received(self) -> bool:
        if type(self.body) is Body and self.connection is not None and not self.connection.ragged_eof:
            self.receiver.on_complete(self.body)
        else:
            self.connection_lost(None)
        return True  # True keeps the connection open, since the receiver closes it when it is done.

    def connection_lost(self, error: Exception | None) -> None:
        reason = explain(error)
        if self.body is None:
            self._break(Fault.THEIRS, f"gave no response: {reason}")
        else:
            self._break(Fault.CUT, f"the response was cut short: {reason}")

    def _break(self, fault: Fault, message: str) -> None:
        self._disconnect(reuse=False)
        self.receiver.on_broken(fault, message)

    def crash(self, error: Exception) -> None:
        self.receiver.crash(error)
