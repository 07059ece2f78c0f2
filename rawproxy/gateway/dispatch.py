"""Sends each request to what serves it: a model endpoint, a page or a path route."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from rawproxy.gateway.endpoints import embeddings, realtime, relayed, responses, tickets, usage
from rawproxy.gateway.endpoints.listing import list_models
from rawproxy.gateway.endpoints.ticket_exchange import TicketExchange
from rawproxy.gateway.exchange import REDEEM_PATH, TRANSCRIPT_PATH, Exchange, without_ticket
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model import serve as model
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.relay.paths import serve_path
from rawproxy.http.downstream import Downstream
from rawproxy.llm.endpoints.paths import GEMINI, OPENAI, STORED_RESPONSE, is_under, match_path, unserved_at
from rawproxy.llm.endpoints.table import ENDPOINTS, REALTIME, Endpoint
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.wire.heads import Request

_PAGE_FIELDS = [
    ("Content-Security-Policy", "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
]
_POST = ("POST",)
_READ = ("GET", "HEAD")
_CODE_OF_STATUS = {408: Code.TIMEOUT, 413: Code.TOO_LARGE, 431: Code.TOO_LARGE, 503: Code.OVERLOADED}


class Service(NamedTuple):
    """What serves one of our own paths."""

    methods: tuple[str, ...]  # The allowed methods, or none if any will do.
    serve: Callable[[Any, Request], Awaitable[None]]  # The handler, which gets an exchange of `exchange_type`.
    endpoint: Endpoint  # The endpoint says how the request is read, and in which API errors are written.
    exchange_type: type[ModelExchange] = ModelExchange
    takes_websocket: bool = False


async def _preflight(exchange: Exchange, request: Request) -> None:
    exchange.respond(204, exchange.gateway.access.preflight_fields(request))


async def _refuse_unserved(exchange: Exchange, request: Request) -> None:
    remedy = "to pass this path on to a vendor, add a path route for it to the config"
    raise Refused(Code.NOT_FOUND, f"rawproxy does not serve {unserved_at(request.path)}; {remedy}")


def _service_for(endpoint: Endpoint) -> Service:
    if endpoint.path == REALTIME.path:
        return Service(("GET",), realtime.serve, endpoint, takes_websocket=True)
    if endpoint.embeds:
        return Service(_POST, embeddings.serve, endpoint)
    return Service(_POST, model.serve if endpoint.relay is None else relayed.serve, endpoint)


_SERVICES = {path: _service_for(endpoint) for path, endpoint in ENDPOINTS.items()} | {
    "/v1/models": Service(_READ, list_models, ENDPOINTS["/v1/chat/completions"]),
    "/v1/tickets": Service(_POST, tickets.issue, ENDPOINTS["/v1/stream"]),
    # HEAD is not allowed, since it would use the ticket up.
    REDEEM_PATH: Service(
        ("GET", "DELETE"), tickets.serve_holder, ENDPOINTS["/v1/stream"], exchange_type=TicketExchange
    ),
    TRANSCRIPT_PATH: Service(("GET",), tickets.transcript, OPENAI),
}
# The methods of a stored response's paths. The key is what follows the response's id.
_STORED_RESPONSE_METHODS = {"": ("GET", "DELETE"), "/input_items": ("GET",), "/cancel": _POST}


class Dispatch:
    """The application behind an API listener."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def serve(self, downstream: Downstream, request: Request) -> None:
        gateway = self._gateway
        if service := self._service_of(request):
            _serve_with(service, self._begin(service, downstream, request), request)
        elif request.method in _READ and request.path in gateway.pages:
            content_type, body = gateway.pages[request.path]
            Exchange(gateway, downstream, request).respond(200, [("Content-Type", content_type), *_PAGE_FIELDS], body)
        else:
            serve_path(gateway, downstream, request)

    def refuse(self, downstream: Downstream, request: Request | None, status: int, message: str) -> None:
        """Answers a request that the HTTP layer has rejected, in the API of the endpoint that it was meant for."""
        if request is not None and (service := self._service_of(request)):
            exchange: Exchange = self._begin(service, downstream, request)
        else:
            exchange = Exchange(self._gateway, downstream, request)
        code = _CODE_OF_STATUS.get(status, Code.BAD_REQUEST)
        exchange.refuse(Failure(code, message, retry_after_s=1 if status == 503 else None), status)

    def note_failed_handshake(self, downstream: Downstream, message: str) -> None:
        exchange = Exchange(self._gateway, downstream, None)
        exchange.note_failure(Failure(Code.BAD_REQUEST, message))
        exchange.finish(Code.BAD_REQUEST)

    def _service_of(self, request: Request) -> Service | None:
        """Returns our service for the request, or None if a page or a path route is to get it.

        The main endpoints win over any path route. The others are served only where no path route matches.
        """
        config = self._gateway.config
        if not config.model_routes:
            return None
        if service := _SERVICES.get(request.target) or _SERVICES.get(without_ticket(request.path.removesuffix("/"))):
            return service
        if any(is_under(request.path, route.prefix) for route in config.path_routes):
            return None
        if request.path.removesuffix("/") == "/v1/usage":
            return Service(_READ, usage.serve, OPENAI)
        if matched := match_path(request.target):
            return Service(_READ, list_models, matched.endpoint) if matched.lists else _service_for(matched.endpoint)
        if found := STORED_RESPONSE.fullmatch(request.path):
            return Service(_STORED_RESPONSE_METHODS[found["action"]], responses.serve, OPENAI)
        if unserved_at(request.path):
            api = GEMINI if "x-goog-api-client" in request.headers else OPENAI
            return Service((), _refuse_unserved, api, takes_websocket=True)
        return None

    def _begin(self, service: Service, downstream: Downstream, request: Request) -> ModelExchange:
        exchange = service.exchange_type(self._gateway, downstream, request)
        exchange.endpoint = service.endpoint
        if exchange.config.cors:
            exchange.fields += self._gateway.access.cors_fields(request)
        return exchange


def _serve_with(service: Service, exchange: ModelExchange, request: Request) -> None:
    if request.method == "OPTIONS" and "access-control-request-method" in request.headers:
        exchange.run(_preflight, request)
    elif "upgrade" in request.headers and "websocket" in request.tokens("upgrade") and not service.takes_websocket:
        # We answer 426, since that is the only status on which Codex falls back to plain HTTP at once.
        exchange.fields.append(("Upgrade", "HTTP/1.1"))
        exchange.refuse(Failure(Code.BAD_REQUEST, "this endpoint has no WebSocket; send plain HTTP requests"), 426)
    elif service.methods and request.method not in service.methods:
        exchange.fields.append(("Allow", ", ".join(service.methods)))
        exchange.refuse(Failure(Code.BAD_REQUEST, f"{without_ticket(request.path)} takes {service.methods[0]}"), 405)
    else:
        exchange.run(service.serve, request)
