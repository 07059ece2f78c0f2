"""Routes a request by its path, and refuses spellings that an upstream might read as another path."""

import re
import sys
from collections.abc import Sequence
from urllib.parse import unquote

from rawproxy.config.schema import Client, PathRoute
from rawproxy.gateway.access import Access
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.relay.exchange import PathExchange
from rawproxy.gateway.relay.heads import hops_left
from rawproxy.http.downstream import Downstream
from rawproxy.llm.endpoints.paths import is_under
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.wire.heads import Request

# A path is percent-decoded this many times for checking, since each hop behind us may decode it once more.
MAX_DECODINGS = 4

_SEPARATOR = re.compile(r"[/\\]")
# Matches where an upstream may end a segment: servlet containers drop `;parameters`, and C stops at NUL.
_END_OF_NAME = re.compile(r"[;?#\x00]")


def serve_path(gateway: Gateway, downstream: Downstream, request: Request) -> None:
    exchange = PathExchange(gateway, downstream, request)
    try:
        route = find_route(gateway.config.path_routes, request.path)
        exchange.record.route = sys.intern(f"{route.prefix}/")  # A route's streams share one copy.
        client = _admit(gateway.access, request, route)
        if client is not None:
            exchange.read_user_header(client, request)
        if hops_left(request) == 0:
            _answer_as_last_hop(exchange, request)
        else:
            exchange.start(request, route, client)
    except Refused as refusal:
        exchange.refuse(refusal.failure)


def _answer_as_last_hop(exchange: PathExchange, request: Request) -> None:
    """Answers a request whose Max-Forwards is 0 (RFC 9110 §7.6.2). TRACE is refused, as it would echo credentials."""
    exchange.fields.append(("Allow", "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"))
    if request.method == "OPTIONS":
        exchange.respond(200, [])
    else:
        exchange.refuse(Failure(Code.BAD_REQUEST, "rawproxy does not answer TRACE itself"), 405)


def find_route(routes: Sequence[PathRoute], path: str) -> PathRoute:
    """Returns the first route whose prefix matches the path, without decoding it. Raises Refused."""
    segments = _loosest_reading(path)
    if "." in segments or ".." in segments:
        raise Refused(Code.BAD_REQUEST, "the path holds a dot segment")
    for route in routes:
        if is_under(path, route.prefix):
            return route
        if route.clients is not None:
            guarded = _loosest_reading(route.prefix)
            if segments[: len(guarded)] == guarded:
                raise Refused(Code.BAD_REQUEST, f"the path is another spelling of one under {route.prefix}/")
    raise Refused(Code.NOT_FOUND, "no endpoint or route has this path")


def _loosest_reading(path: str) -> list[str]:
    """Returns the path's segments as the most lenient upstream would read them: decoded, trimmed and in lower case."""
    for _ in range(MAX_DECODINGS):
        path = unquote(path)
    if path != unquote(path):
        raise Refused(Code.BAD_REQUEST, "the path is percent-encoded too many times over")
    names = (_END_OF_NAME.split(segment, maxsplit=1)[0].strip() for segment in _SEPARATOR.split(path.casefold()))
    return [name for name in names if name]


def _admit(access: Access, request: Request, route: PathRoute) -> Client | None:
    if route.clients is None:
        return None
    client = access.authenticate(request)
    if client.name not in route.clients:
        raise Refused(Code.FORBIDDEN, f"this token may not use the route {route.prefix}/")
    return client
