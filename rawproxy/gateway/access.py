"""Who gets in: clients' tokens, and the rules that guard a gateway which has none."""

import functools
import hashlib
from urllib.parse import unquote, unquote_plus, urlsplit

from rawproxy.config.schema import Client, Config
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.patterns import matches
from rawproxy.net.address import is_local_host
from rawproxy.net.connection import Connection
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

TOKEN_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
PREFLIGHT_MAX_AGE_S = 600
FOREIGN_PAGE = "this request comes from another site's page: add its origin to `cors`"

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "via")
_FIX = "list `clients` with tokens in the config, or set `anonymous: true`"


def may_use(client: Client | None, model: str) -> bool:
    return client is None or client.models is None or any(matches(pattern, model) for pattern in client.models)


class Access:
    def __init__(self, config: Config) -> None:
        self._config = config
        # By digest, so that the time a lookup takes says nothing about a token.
        self._clients = {_digest(token): client for client in config.clients.values() for token in client.tokens}

    def client_of(self, header_value: str) -> Client | None:
        """Whose token one of the TOKEN_HEADERS holds."""
        scheme, _, token = header_value.partition(" ")
        return self._clients.get(_digest(token.strip() if scheme.lower() == "bearer" else header_value))

    def authenticate(self, request: Request) -> Client:
        sent = [request.headers[name] for name in TOKEN_HEADERS if name in request.headers]
        if query := request.target.partition("?")[2]:
            sent += [key for parameter in query.split("&") for key in _keys_in(parameter)]
        for value in sent:
            if client := self.client_of(value):
                return client
        problem = "the token is not one of this gateway's" if sent else "no token was sent"
        raise Refused(Code.UNAUTHORIZED, f"{problem}; send yours as `Authorization: Bearer` or `x-api-key`")

    def without_tokens(self, target: str) -> str:
        """A request's path and query, less each `key` that is a client's token. Any other may be the upstream's."""
        path, _, query = target.partition("?")
        parameters = query.split("&")
        kept = [parameter for parameter in parameters if not any(map(self.client_of, _keys_in(parameter)))]
        if len(kept) == len(parameters):
            return target
        return f"{path}?{'&'.join(kept)}" if kept else path

    def admit(self, request: Request, connection: Connection) -> Client | None:
        """For a model route. Raises Refused."""
        if self._config.clients:
            return self.authenticate(request)
        if not self._config.anonymous:
            self._check_local(request, connection)
        return None

    def _check_local(self, request: Request, connection: Connection) -> None:
        """With no tokens, anyone who can make a local program send a request could spend the vendors' keys."""
        host = request.headers.get("host", "localhost")
        if any(name in request.headers for name in _FORWARDING_HEADERS):
            raise Refused(Code.FORBIDDEN, f"this request was forwarded, and the gateway has no tokens: {_FIX}")
        if not _is_local(host) and connection.over_tcp:
            raise Refused(Code.FORBIDDEN, f"the Host header is not local, and the gateway has no tokens: {_FIX}")
        if "origin" in request.headers and self.is_foreign(request, connection):
            raise Refused(Code.FORBIDDEN, FOREIGN_PAGE)

    def is_foreign(self, request: Request, connection: Connection) -> bool:
        """Whether a page sent it that may not read the answer. For an image or a link, a browser names no origin."""
        headers = request.headers
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if origin is None:
            return site in ("cross-site", "same-site")
        own_origin = f"{'https' if connection.secure else 'http'}://{headers.get('host', 'localhost')}"
        return origin.lower() != own_origin.lower() and not self._allows(origin)

    def _allows(self, origin: str) -> bool:
        return "*" in self._config.cors or origin.lower() in self._config.cors

    def cors_fields(self, request: Request) -> Fields:
        origin = request.headers.get("origin")
        if origin is None or not self._allows(origin):
            return [("Vary", "Origin")] if self._config.cors else []
        return [
            ("Access-Control-Allow-Origin", origin),
            (
                "Access-Control-Expose-Headers",
                "X-Request-Id, X-Rawproxy-Target, Retry-After, X-Should-Retry, X-Rawproxy-Adapted, "
                "X-Rawproxy-Estimated",
            ),
            ("Vary", "Origin"),
        ]

    def preflight_fields(self, request: Request) -> Fields:
        """Raises Refused."""
        if not self._allows(request.headers.get("origin", "")):
            raise Refused(Code.FORBIDDEN, "this page's origin may not call the gateway: add it to `cors`")
        return [
            ("Access-Control-Allow-Methods", "GET, POST"),
            ("Access-Control-Allow-Headers", request.headers.get("access-control-request-headers", "authorization")),
            ("Access-Control-Max-Age", str(PREFLIGHT_MAX_AGE_S)),
        ]


def _keys_in(parameter: str) -> set[str]:
    """What a query's `key=...` may stand for: people paste a token that has a `+` without escaping it."""
    name, _, value = parameter.partition("=")
    return {unquote(value), unquote_plus(value)} if value and unquote(name).lower() == "key" else set()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


@functools.lru_cache(maxsize=8)  # parsing an address would be a twentieth of the wait for a first token
def _is_local(host_header: str) -> bool:
    try:
        return is_local_host(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
