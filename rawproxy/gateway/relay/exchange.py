"""A request on a path route, and its leg to the upstream: the request's body, replay, timeouts and upgrades."""

from rawproxy.config.schema import Client, PathRoute
from rawproxy.gateway.deadlines import FAULT_CODES, Deadline, Deadlines, timed_out
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.flow import LineFlow
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.relay.heads import (
    WEBSOCKET_FIELDS,
    end_to_end,
    has_body,
    safe_trailers,
    upstream_head,
    wants_websocket,
)
from rawproxy.gateway.relay.response import ResponseWriter
from rawproxy.gateway.relay.tunnel import Pipe
from rawproxy.http.batching import FULL_READ_BYTES
from rawproxy.http.downstream import Downstream
from rawproxy.http.upstream import Fault, Receiver, Upstream
from rawproxy.llm.errors.failure import Failure
from rawproxy.net.connection import WRITE_HIGH_BYTES, Connection
from rawproxy.observe.record import MAX_LOGGED_CHARS, OK
from rawproxy.wire.body import Body, Fields, chunk
from rawproxy.wire.heads import Request, Response, last_chunk, response_head

IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})

_AWAITED = {"connect": "no connection", "response": "no response", "idle": "no further byte"}


class PathExchange(Exchange):
    __slots__ = ("_chunked", "_relay")

    def __init__(self, gateway: Gateway, downstream: Downstream, request: Request) -> None:
        super().__init__(gateway, downstream, request)
        self._chunked = request.chunked
        self._relay: PathRelay | None = None

    def start(self, request: Request, route: PathRoute, client: Client | None) -> None:
        """Counts the request against its client's quota, and starts to send it upstream. Raises Refused."""
        self.set_client(client)
        self.admission = self.gateway.ledger.admit(client)
        self._relay = PathRelay(self, request, route)
        self._relay.start()

    def on_body(self, data: bytes) -> None:
        assert self._relay is not None
        self._relay.send(chunk(data) if self._chunked else data)

    def on_body_end(self, trailers: Fields) -> None:
        assert self._relay is not None
        self._relay.request_ended = True
        if self._chunked:
            self._relay.send(last_chunk(safe_trailers(trailers)))

    def on_client_blocked(self, blocked: bool) -> None:
        if self._relay is not None:
            self._relay.pause(blocked)

    def fail(self, failure: Failure) -> None:
        if self._relay is not None and self._relay.writer is not None:
            self._relay.writer.write_held(self.gateway.timers.now())
        super().fail(failure)

    def on_finish(self) -> None:
        relay, self._relay = self._relay, None  # The relay refers to this exchange, so break the cycle.
        if relay is not None:
            relay.close()


class PathRelay(Receiver):
    __slots__ = (
        "_active_at",
        "_deadlines",
        "_exchange",
        "_replay",
        "_settings",
        "_timers",
        "_unsent",
        "request_ended",
        "upstream",
        "writer",
    )

    def __init__(self, exchange: Exchange, request: Request, route: PathRoute) -> None:
        gateway = exchange.gateway
        client = exchange.downstream.connection
        head = upstream_head(request, route, client, gateway.access, exchange.record.request_id)
        self.upstream = Upstream(gateway.network, self, route.origin, request.method, exchange.config.limits.head)
        self.upstream.upgrade_offered = wants_websocket(request)
        self.writer: ResponseWriter | None = None
        self.request_ended = False
        self._exchange = exchange
        self._timers = gateway.timers
        self._settings = route.settings
        self._deadlines = Deadlines(gateway.timers, self)
        self._active_at = 0.0  # When we last made progress, other than by reading the response's body.
        self._unsent = head  # The request waits here until there is a connection.
        # The head is kept to send again if a pooled connection proves dead. The upstream may have acted before it died,
        # so this is done only for an idempotent request with no body (RFC 9110 §9.2.2).
        self._replay = head if request.method in IDEMPOTENT and not has_body(request) else b""

    def start(self, *, fresh: bool = False) -> None:
        self._active_at = self._timers.now()
        self.upstream.connect(fresh=fresh)
        self._deadlines.watch()

    def close(self) -> None:
        self._deadlines.close()
        self.upstream.close()
        if self.writer is not None:
            self._timers.clear_alarm(self.writer)
            self._exchange.record.events_in = self.writer.stats.frames
            self._exchange.record.writes_out = self.writer.stats.writes

    # The request.

    def send(self, data: bytes) -> None:
        if self.upstream.connection is not None:
            # Sending restarts the timeout, since an upstream may stay silent until it has the whole request.
            self._active_at = self._timers.now()
            self.upstream.connection.write(data)
            return
        self._unsent += data
        if len(self._unsent) > WRITE_HIGH_BYTES:
            self._exchange.downstream.pause_body(True)

    def on_connected(self, connection: Connection) -> None:
        unsent = self._unsent
        self._unsent = b""
        if len(unsent) > WRITE_HIGH_BYTES:
            self._exchange.downstream.pause_body(False)
        self.send(unsent)
        self._deadlines.watch()

    def on_blocked(self, blocked: bool) -> None:
        self._active_at = self._timers.now()
        self._exchange.downstream.pause_body(blocked)

    # The response.

    def on_interim(self, response: Response) -> None:
        self._exchange.downstream.send_interim(response.status, end_to_end(response))

    def on_upgrade(self, response: Response, connection: Connection, early_data: bytes) -> None:
        exchange = self._exchange
        if response.tokens("upgrade") != {"websocket"}:
            connection.abort()
            self.on_broken(Fault.THEIRS, "switched to a protocol that was not asked for")
            return
        self._deadlines.close()
        head = response_head(101, exchange.fields + end_to_end(response, "x-request-id") + WEBSOCKET_FIELDS)
        client, from_client = exchange.downstream.detach()
        # The exchange goes on as a tunnel, and is logged when the tunnel ends.
        exchange.gateway.exchanges.discard(exchange)
        pipe = Pipe(exchange.gateway, on_end=lambda: exchange.finish(OK, 101))
        pipe.join(client, connection, to_client=head + early_data, to_upstream=from_client)

    def on_response(self, response: Response) -> None:
        flush = self._settings.flush
        writer = self.writer = ResponseWriter(self._exchange, response, flush)
        self._replay = b""
        self._active_at = self._timers.now()
        if writer.is_text:
            batcher = self._exchange.gateway.batcher
            self.upstream.batching = LineFlow(
                batcher, self.upstream, writer.stats, flush, writer, writer.lines_per_event
            )
        self._deadlines.watch()

    def after_first_read(self) -> None:
        assert self.writer is not None
        self.writer.write_head()

    def on_payload(self, payload: bytes) -> None:
        writer = self.writer
        assert writer is not None
        writer.stats.byte_at = now = self._timers.now()
        if not writer.is_text:
            writer.write(payload, now)
            return
        writer.add_text(payload, now)
        # A full read suggests a download, which batching would only slow, so it does not prompt a review of the pace.
        if len(payload) < FULL_READ_BYTES:
            self.upstream.note_events(now)

    def on_batching(self, active: bool, now: float) -> None:
        assert self.writer is not None
        self.writer.batched = active
        self.writer.write_held(now)

    def on_complete(self, body: Body) -> None:
        assert self.writer is not None
        self.upstream.close(reuse=self.request_ended)
        self.writer.write_end(safe_trailers(body.trailers))
        self._exchange.finish(OK)

    def on_broken(self, fault: Fault, message: str) -> None:
        if self.upstream.stale and self._replay:
            self._unsent = self._replay
            self.start(fresh=True)
        else:
            self._fail(Failure(FAULT_CODES[fault], message))

    def _fail(self, failure: Failure) -> None:
        self._exchange.record.reason = self._exchange.gateway.redactor.hide(failure.message)[:MAX_LOGGED_CHARS]
        self._exchange.fail(Failure(failure.code, f"the upstream of {self._exchange.record.route}: {failure.message}"))

    def pause(self, paused: bool) -> None:
        """Stops or resumes reading. Time spent waiting for a slow client does not count towards the timeouts."""
        self._deadlines.paused = paused
        self._active_at = self._timers.now()
        self.upstream.pause(paused)
        self._deadlines.watch()

    # The deadlines.

    def deadline(self) -> Deadline:
        upstream = self.upstream
        setting = "connect" if upstream.connection is None else "response" if upstream.body is None else "idle"
        read_at = self.writer.stats.byte_at if self.writer else self._active_at
        return max(self._active_at, read_at) + getattr(self._settings.timeouts, setting), setting

    def catch_up(self, now: float) -> None:
        self.upstream.catch_up()

    def on_timeout(self, setting: str) -> None:
        self._fail(timed_out(_AWAITED[setting], self._settings.timeouts, setting))

    def crash(self, error: Exception) -> None:
        self._exchange.crash(error)
