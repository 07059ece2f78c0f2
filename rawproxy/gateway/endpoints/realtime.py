"""Serves the Realtime API. The handshake is routed like any call, and then the WebSocket's bytes pass both ways."""

from msgspec.structs import replace

from rawproxy.config.schema import Client
from rawproxy.gateway.endpoints.call_delivery import CallDelivery
from rawproxy.gateway.endpoints.metering import CallMeter
from rawproxy.gateway.exchange import OK
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.plan import find_route
from rawproxy.gateway.model.serve import admit, find_answer
from rawproxy.gateway.relay.heads import WEBSOCKET_FIELDS, wants_websocket
from rawproxy.gateway.relay.tunnel import Pipe
from rawproxy.llm.endpoints.realtime import RealtimeCall, token_in_protocols
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.events import Event, Usage
from rawproxy.net.connection import Connection
from rawproxy.wire.heads import Request, Response, response_head

_ACCEPTANCE_HEADERS = ("sec-websocket-accept", "sec-websocket-protocol", "sec-websocket-extensions")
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
    """The attempt that is accepted keeps its lease, and so its slot, until the session ends."""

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
        exchange.gateway.exchanges.discard(exchange)  # It runs on as a tunnel, and is logged when that ends.

        def end_session() -> None:
            attempt.lease.succeeded()
            exchange.finish(OK, 101)

        Pipe(exchange.gateway, on_end=end_session).join(client, connection, head + early_data, from_client)

    def on_end(self, attempt: Attempt, preamble: list[Event], now: float) -> None:
        self.on_failure(attempt, attempt.recorder.blame(_NO_UPGRADE))
