"""The heads of a path route: what is passed on, removed and added in each direction (RFC 9110 §7.6)."""

import re

from rawproxy.config.schema import PathRoute
from rawproxy.gateway.access import TOKEN_HEADERS, Access
from rawproxy.net.connection import Connection
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Head, Request, Response, request_head

EVENT_STREAM = "text/event-stream"
WEBSOCKET_FIELDS = [("Connection", "Upgrade"), ("Upgrade", "websocket")]

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "transfer-encoding", "upgrade"}
    | {"content-length"}  # The framing is written afresh for each connection.
)
# These fields are removed from trailers. Some servers merge trailers into the head, where they would pass for fields
# that we had set.
_NOT_IN_TRAILERS = _HOP_BY_HOP | {"host", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", *TOKEN_HEADERS}
_LINE_STREAMS = frozenset(
    f"application/{name}"
    for name in ("x-ndjson", "ndjson", "jsonl", "jsonlines", "x-jsonlines", "json-seq", "stream+json")
)


def wants_websocket(request: Request) -> bool:
    """Returns whether the request asks for a WebSocket, which is the only upgrade that we pass on.

    After another upgrade, such as h2c, the client could send requests that we never check.
    """
    asked = "websocket" in request.tokens("upgrade") and "upgrade" in request.tokens("connection")
    return asked and request.method == "GET" and request.version == "1.1" and not has_body(request)


def hops_left(request: Request) -> int | None:
    """Returns the value of Max-Forwards for OPTIONS or TRACE, the only methods that it limits, or else None."""
    hops = request.headers.get("max-forwards", "") if request.method in ("OPTIONS", "TRACE") else ""
    return int(hops) if re.fullmatch("[0-9]{1,18}", hops) else None


def has_body(request: Request) -> bool:
    return request.chunked or bool(request.length)


def end_to_end(head: Head, *also_without: str) -> Fields:
    removed = _HOP_BY_HOP.union(head.tokens("connection"), also_without)
    return [field for field in head.fields if field[0].lower() not in removed]


def safe_trailers(trailers: Fields) -> Fields:
    return [field for field in trailers if field[0].lower() not in _NOT_IN_TRAILERS]


def upstream_head(request: Request, route: PathRoute, client: Connection, access: Access, request_id: str) -> bytes:
    earlier_hops = [value for name, value in end_to_end(request) if name.lower() == "x-forwarded-for"]
    ours = [
        ("Host", route.origin.authority),
        ("X-Forwarded-For", ", ".join(filter(None, [*earlier_hops, client.peer_host]))),
        ("X-Forwarded-Proto", "https" if client.secure else "http"),
        ("X-Forwarded-Host", request.headers.get("host", "")),
        ("X-Request-Id", request_id),
        *route.headers.items(),
    ]
    if hops := hops_left(request):
        ours.append(("Max-Forwards", str(hops - 1)))
    by_name = {name.lower(): (name, value) for name, value in ours}
    fields = [field for field in by_name.values() if field[1]]
    fields += [field for field in end_to_end(request, *by_name) if not _holds_our_token(access, *field)]
    fields.append(("Via", f"{request.version} rawproxy"))
    if wants_websocket(request):
        fields += WEBSOCKET_FIELDS
    if request.chunked:
        fields.append(("Transfer-Encoding", "chunked"))
    elif request.length is not None:
        fields.append(("Content-Length", str(request.length)))
    return request_head(request.method, access.without_tokens(_upstream_target(request, route)), fields)


def _holds_our_token(access: Access, name: str, value: str) -> bool:
    if name.lower() not in TOKEN_HEADERS:
        return False
    return any(access.client_of(item.strip()) for item in {value, *value.split(",")})


def _upstream_target(request: Request, route: PathRoute) -> str:
    if route.path is None:
        return request.target
    target = route.path + request.target[len(route.prefix) :]
    return target if target.startswith("/") else f"/{target}"


def client_fields(response: Response) -> Fields:
    if media_type(response) != EVENT_STREAM:
        return end_to_end(response, "x-request-id")
    fields = end_to_end(response, "x-request-id", "x-accel-buffering")
    if "no-cache" not in response.tokens("cache-control"):
        fields.append(("Cache-Control", "no-cache"))
    return [*fields, ("X-Accel-Buffering", "no")]


def media_type(response: Response) -> str:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower()


def is_text_stream(response: Response) -> bool:
    """Returns whether the body is streamed UTF-8 text, whose pieces we merge without cutting a character."""
    if response.tokens("content-encoding") - {"identity"}:
        return False
    kind = media_type(response)
    if kind == EVENT_STREAM or kind in _LINE_STREAMS:
        return True
    charset = response.headers.get("content-type", "").lower().partition("charset=")[2].lstrip('"')
    is_text = kind.startswith("text/") or kind == "application/json"
    return is_text and response.length is None and (not charset or charset.startswith(("utf-8", "utf8")))
