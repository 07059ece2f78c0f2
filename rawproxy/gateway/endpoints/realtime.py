"""Serves the Realtime API. The handshake is routed like any call, and then the WebSocket's messages pass both ways."""

import itertools
import os
from collections.abc import Callable

from msgspec.structs import replace

from rawproxy.config.schema import Client
from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.access import may_use
from rawproxy.gateway.endpoints.call_delivery import CallDelivery
from rawproxy.gateway.endpoints.metering import CallMeter
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.plan import find_route
from rawproxy.gateway.model.serve import admit, find_answer
from rawproxy.gateway.relay.heads import WEBSOCKET_FIELDS, wants_websocket
from rawproxy.gateway.relay.tunnel import Pipe
from rawproxy.llm.call import MAX_MODEL_CHARS
from rawproxy.llm.endpoints.realtime import RealtimeCall, error_event, token_in_protocols, with_vendors_models
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Event, Usage
from rawproxy.net.connection import Connection
from rawproxy.observe.record import CANCELLED, OK
from rawproxy.wire.heads import Request, Response, response_head
from rawproxy.wire.websocket import CLOSE, TEXT, Message, MessageReader, write_message

_ACCEPTANCE_HEADERS = ("sec-websocket-accept", "sec-websocket-protocol")
# The statuses that we put in a closing frame.
_POLICY_VIOLATION = 1008
_SERVER_ERROR = 1011
# A closing frame with no status is read as 0. A vendor may close with 1001 when a session reaches its time limit.
_NORMAL_CLOSES = (0, 1000, 1001)
# These statuses say that the vendor has failed. Any other one refuses something that the client sent.
_VENDOR_FAULTS = {
    1011: Code.UPSTREAM_ERROR,
    1012: Code.UPSTREAM_ERROR,
    1013: Code.OVERLOADED,
    1014: Code.UPSTREAM_ERROR,
}
_DROPPED = Failure(Code.TRUNCATED, "the connection broke before the session was closed")
_SHUTTING_DOWN = Failure(Code.SHUTTING_DOWN, "rawproxy is shutting down")
_CRASHED = Failure(Code.INTERNAL, "the session failed inside rawproxy")
_NO_UPGRADE = Failure(Code.UPSTREAM_ERROR, "did not accept the WebSocket")


async def serve(exchange: ModelExchange, request: Request) -> None:
    gateway = exchange.gateway
    if token := token_in_protocols(request.headers):
        request = replace(request, headers={**request.headers, "x-api-key": token})
    exchange.authenticate(request)
    if not wants_websocket(request):
        exchange.fields.append(("Upgrade", "websocket"))
        exchange.refuse(Failure(Code.BAD_REQUEST, "this endpoint is a WebSocket; connect to it with ws or wss"), 426)
        return
    call = RealtimeCall.of(exchange.endpoint, request.target.partition("?")[2], request.headers)
    route = find_route(exchange.config, exchange.client, call.model, exchange.record)
    _refuse_if_budgeted(exchange.client)
    meter = CallMeter(gateway.ledger, admit(gateway, exchange), Usage(0, 0, requests=1, unreported=True))
    exchange.delivery = RealtimeDelivery(gateway, exchange, route, meter)
    await find_answer(exchange.gateway, exchange.delivery, route, call, b"", request.headers, 0)


def _refuse_if_budgeted(client: Client | None) -> None:
    if client is not None and client.limits_spending:
        message = f"a Realtime session is not metered, and client {client.name!r} has a quota of tokens or cost"
        raise Refused(Code.FORBIDDEN, f"{message}; use a client that has none")


class RealtimeDelivery(CallDelivery):
    """Turns the accepted attempt into a session. It keeps its lease, and so its slot, until the session ends."""

    __slots__ = ()

    def add(self, attempt: Attempt) -> None:
        super().add(attempt)
        attempt.upstream.upgrade_offered = True

    def on_upgrade(self, attempt: Attempt, response: Response, connection: Connection, early_data: bytes) -> None:
        if response.tokens("upgrade") != {"websocket"}:
            connection.abort()
            self.on_failure(attempt, attempt.recorder.blame(_NO_UPGRADE))
            return
        exchange = self.exchange
        self._note_first_output(attempt, self._timers.now())
        self._commit(attempt)
        self._set_outcome(attempt, None)
        accepted = [(name, response.headers[name]) for name in _ACCEPTANCE_HEADERS if name in response.headers]
        head = response_head(101, exchange.fields + accepted + WEBSOCKET_FIELDS)
        client, from_client = exchange.downstream.detach()
        # The exchange goes on as a tunnel, and is logged when the tunnel ends.
        exchange.gateway.exchanges.discard(exchange)
        Session(exchange, attempt, client, connection).start(head, from_client, early_data)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        self.on_failure(attempt, attempt.recorder.blame(_NO_UPGRADE))


class Session:
    """Passes whole messages both ways. It checks and renames the client's models, and hides our key from the client."""

    def __init__(self, exchange: Exchange, attempt: Attempt, client: Connection, vendor: Connection) -> None:
        self._exchange = exchange
        self._attempt = attempt
        self._client = client
        self._vendor = vendor
        self._client_reader = MessageReader(exchange.config.limits.event)
        self._vendor_reader = MessageReader(exchange.config.limits.event)
        self._code: str | None = None  # How the session ended. Whatever happens first decides it.
        self._pipe = Pipe(exchange.gateway, self._on_end, self._on_left_alone)

    def start(self, head: bytes, early_from_client: bytes, early_from_vendor: bytes) -> None:
        self._pipe.join(self._client, self._vendor, head, b"", self._from_client, self._from_vendor)
        if frames := self._from_vendor(early_from_vendor):
            self._client.write(frames)
        if frames := self._from_client(early_from_client):
            self._vendor.write(frames)

    def _from_client(self, data: bytes) -> bytes:
        return self._pass(data, self._client_reader, self._for_vendor, Code.BAD_REQUEST)

    def _from_vendor(self, data: bytes) -> bytes:
        return self._pass(data, self._vendor_reader, self._for_client, Code.UPSTREAM_ERROR)

    def _pass(self, data: bytes, reader: MessageReader, change: Callable[[Message], bytes], fault: Code) -> bytes:
        """Returns the frames to send on. `fault` is the code that ends the session if this side's are malformed."""
        if self._exchange.finished:
            return b""
        try:
            messages = reader.feed(data)
            self._exchange.share.hold_unfinished(self._client_reader.held_bytes + self._vendor_reader.held_bytes)
            return b"".join(map(change, messages))
        except ValueError as error:
            sender = "the client" if reader is self._client_reader else self._attempt.selection.name
            self._end_with(Failure(fault, f"{sender} sent {error}"))
        except Refused as refusal:
            self._end_with(refusal.failure)
        return b""

    def _for_client(self, message: Message) -> bytes:
        if message.opcode == CLOSE and self._code is None:
            self._on_vendors_close(int.from_bytes(message.payload[:2]))
        payload = without_key(self._attempt.secret, message.payload)
        return message.frames if payload is message.payload else write_message(message.opcode, payload)

    def _for_vendor(self, message: Message) -> bytes:
        if message.opcode == CLOSE:
            self._code = self._code or OK
        if message.opcode >= CLOSE:
            return message.frames
        client = self._exchange.client
        is_restricted = client is not None and client.models is not None
        payload = with_vendors_models(message.payload, self._vendors_name, is_restricted)
        return message.frames if payload is message.payload else write_message(message.opcode, payload, os.urandom(4))

    def _vendors_name(self, model: str) -> str:
        """Returns what this session's provider calls a model. Raises Refused if the client may not use it."""
        exchange = self._exchange
        selection = self._attempt.selection
        if model in (exchange.record.model, selection.model):  # A client may send back the name that the vendor gave.
            return selection.model
        if len(model) > MAX_MODEL_CHARS or not may_use(exchange.client, model):
            raise Refused(Code.FORBIDDEN, f"this token may not use the model {model[:MAX_MODEL_CHARS]!r}")
        route = exchange.config.route_for(model)
        for target in itertools.chain.from_iterable(route.targets if route else ()):
            if target.provider.name == selection.target.provider.name:
                return target.model_for(model)
        return model

    def _on_vendors_close(self, status: int) -> None:
        """Judges the session by the status alone. The frame's reason may quote the client, so it is not logged."""
        if status in _NORMAL_CLOSES:
            self._code = OK
            return
        code = _VENDOR_FAULTS.get(status, Code.BAD_REQUEST)
        self._note_failure(self._blame_vendor(Failure(code, f"closed the session with the status {status}")))

    def _on_left_alone(self, connection: Connection) -> None:
        """Ends the session when a side has gone. That is a proper end only after a closing frame.

        We do not wait for the other side to close too, since one that is idle would hold the session's slots for ever.
        """
        if self._code is None and connection is self._client:
            self._end_with(self._blame_vendor(_DROPPED), _SERVER_ERROR)
        else:
            self._code = self._code or CANCELLED
            self._pipe.drop()

    def _blame_vendor(self, failure: Failure) -> Failure:
        """Counts a failure against the target's health, and returns it with the target's name."""
        self._attempt.lease.failed(failure, self._exchange.gateway.timers.now())
        return self._attempt.recorder.blame(failure)

    def _note_failure(self, failure: Failure) -> None:
        self._code = failure.code
        self._exchange.note_failure(failure)

    def _end_with(self, failure: Failure, status: int = _POLICY_VIOLATION) -> None:
        self._note_failure(failure)
        event = error_event(failure, self._exchange.record.request_id)
        self._client.write(write_message(TEXT, event) + write_message(CLOSE, status.to_bytes(2)))
        self._pipe.drop()

    def _on_end(self) -> None:
        code = self._code
        if code is None:  # Neither side ended the session, so we did.
            failure = _SHUTTING_DOWN if self._exchange.gateway.draining else _CRASHED
            self._note_failure(failure)
            code = failure.code
        if self._attempt.record.code is None:
            self._attempt.lease.succeeded()
        self._exchange.finish(code, 101)
