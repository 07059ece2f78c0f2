"""Who gets in: clients' tokens, and the rules that guard a gateway which has none."""

import time
from collections.abc import Callable
from urllib.parse import unquote, unquote_plus

from rawproxy.config.schema import Client, Config
from rawproxy.config.tokens import hash_of
from rawproxy.credentials.redactor import Redactor
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.patterns import matches
from rawproxy.net.address import names_this_machine
from rawproxy.net.connection import Connection
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import Request

TOKEN_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
PREFLIGHT_MAX_AGE_S = 600
MAX_QUOTED_ORIGIN_CHARS = 256

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "via")
_FIX = "list `clients` with tokens in the config, or set `anonymous: true`"


def may_use(client: Client | None, model: str) -> bool:
    return client is None or client.models is None or any(matches(pattern, model) for pattern in client.models)


class Access:
    def __init__(self, config: Config, redactor: Redactor, wall_clock: Callable[[], float] = time.time) -> None:
        self._config = config
        self._redactor = redactor
        self._now = wall_clock
        # Clients are found by a hash of the token, so the time that a lookup takes says nothing about any token.
        self._clients = {
            digest: client
            for client in config.clients.values()
            for digest in (*map(hash_of, client.tokens), *client.token_hashes)
        }
        self._unseen_hashes = {digest for client in config.clients.values() for digest in client.token_hashes}

    def client_of(self, header_value: str) -> Client | None:
        """Returns the client whose token is in this value of one of the TOKEN_HEADERS, even if it has expired."""
        scheme, _, rest = header_value.partition(" ")
        token = rest.strip() if scheme.lower() == "bearer" else header_value
        digest = hash_of(token)
        if digest in self._unseen_hashes:
            self._unseen_hashes.remove(digest)
            self._redactor.learn_token(token)
        return self._clients.get(digest)

    def authenticate(self, request: Request) -> Client:
        sent = [request.headers[name] for name in TOKEN_HEADERS if name in request.headers]
        if query := request.target.partition("?")[2]:
            sent += [key for parameter in query.split("&") for key in _keys_in(parameter)]
        expired = None
        for value in sent:
            if client := self.client_of(value):
                if client.expires is None or not client.has_expired(self._now()):
                    return client
                expired = client
        if expired is not None:
            message = f"the token of client {expired.name!r} expired on {expired.expires}; ask for a new one"
            raise Refused(Code.UNAUTHORIZED, message)
        problem = "the token is not one of this gateway's" if sent else "no token was sent"
        raise Refused(Code.UNAUTHORIZED, f"{problem}; send yours as `Authorization: Bearer` or `x-api-key`")

    def without_tokens(self, target: str) -> str:
        """Removes each `key=` that holds a client's token from a request's query. Any other may be the upstream's."""
        path, _, query = target.partition("?")
        parameters = query.split("&")
        kept = [parameter for parameter in parameters if not any(map(self.client_of, _keys_in(parameter)))]
        if len(kept) == len(parameters):
            return target
        return f"{path}?{'&'.join(kept)}" if kept else path

    def admit(self, request: Request, connection: Connection) -> Client | None:
        """Returns the client of a request to a model route, or None if the gateway has no clients. Raises Refused."""
        if self._config.clients:
            return self.authenticate(request)
        if not self._config.anonymous:
            self._check_local(request, connection)
        return None

    def _check_local(self, request: Request, connection: Connection) -> None:
        """Refuses a request that may have come from outside this machine, or from a foreign web page.

        Without tokens, anyone who can make a local program send a request could otherwise spend the vendors' keys.
        """
        host = request.headers.get("host", "localhost")
        if not request.headers.keys().isdisjoint(_FORWARDING_HEADERS):
            raise Refused(Code.FORBIDDEN, f"this request was forwarded, and the gateway has no tokens: {_FIX}")
        if not names_this_machine(host) and connection.over_tcp:
            raise Refused(Code.FORBIDDEN, f"the Host header is not local, and the gateway has no tokens: {_FIX}")
        if "origin" in request.headers and self.is_foreign(request, connection):
            raise foreign_page_refusal(request)

    def is_foreign(self, request: Request, connection: Connection) -> bool:
        """Whether the request comes from another site's page that `cors` does not allow.

        A browser names no origin when it follows a link or loads an image, so Sec-Fetch-Site decides then.
        """
        headers = request.headers
        origin = headers.get("origin")
        site = headers.get("sec-fetch-site")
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
                "X-Rawproxy-Estimated, X-Rawproxy-Cost",
            ),
            ("Vary", "Origin"),
        ]

    def preflight_fields(self, request: Request) -> Fields:
        """Returns the headers that answer a browser's CORS preflight. Raises Refused."""
        if not self._allows(request.headers.get("origin", "")):
            raise foreign_page_refusal(request)
        return [
            ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
            ("Access-Control-Allow-Headers", request.headers.get("access-control-request-headers", "authorization")),
            ("Access-Control-Max-Age", str(PREFLIGHT_MAX_AGE_S)),
        ]


def foreign_page_refusal(request: Request) -> Refused:
    origin = request.headers.get("origin")
    remedy = f"add {origin[:MAX_QUOTED_ORIGIN_CHARS]}" if origin else "add its origin"
    return Refused(Code.FORBIDDEN, f"this request comes from another site's page: to allow it, {remedy} to `cors`")


def _keys_in(parameter: str) -> set[str]:
    """Returns the tokens that a query's `key=...` may mean.

    A `+` is read both as a space and as itself, since people paste tokens without escaping them.
    """
    name, _, value = parameter.partition("=")
    return {unquote(value), unquote_plus(value)} if value and unquote(name).lower() == "key" else set()
