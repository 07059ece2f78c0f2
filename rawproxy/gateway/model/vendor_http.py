"""Builds the head of a request to a vendor, with any cloud's credentials, and reads the head of its response."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from rawproxy.config.schema import Identity, Target
from rawproxy.credentials import sigv4
from rawproxy.credentials.cache import CredentialCache
from rawproxy.credentials.credential import Credential
from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.outbound import Outbound
from rawproxy.routing.lease import Selection
from rawproxy.wire.body import Fields
from rawproxy.wire.heads import request_head

_B3_HEADERS = ("b3", "x-b3-traceid", "x-b3-spanid", "x-b3-parentspanid", "x-b3-sampled", "x-b3-flags")
_TRACE_HEADERS = frozenset(("traceparent", "tracestate", *_B3_HEADERS, "x-amzn-trace-id", "x-cloud-trace-context"))
_REQUEST_ID_HEADERS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid", "x-ds-trace-id")
MAX_RETRY_AFTER_S = 86_400.0
# The most heads that are cached for each provider. Clients choose parts of a head, so the number needs a bound.
MAX_KNOWN_HEADS = 256
MAX_KNOWN_HEAD_BYTES = 8192


@dataclass(frozen=True, slots=True)
class Signer:
    """Authenticates one request to a provider that has a cloud identity in place of keys."""

    identity: Identity
    credential: Credential
    body_hash: str | None  # Only AWS signs the body.

    @property
    def secret(self) -> str:
        """The part of the credential that is sent, and that the vendor might therefore echo."""
        return self.credential.token or self.credential.access_key

    def headers(self, target: str, others: Mapping[str, str]) -> Mapping[str, str]:
        if self.body_hash is None:
            return {**self.credential.headers, "Authorization": f"Bearer {self.credential.token}"}
        return sigv4.sign(self.credential, self.identity.scope, target, others, self.body_hash, time.time())


async def signer_for(target: Target, cache: CredentialCache, body: bytes) -> Signer | Failure | None:
    """Returns what signs a request to a cloud, or why that failed. It is None for a provider with keys.

    It waits only for a first credential, or to hash a large body.
    """
    if (identity := target.provider.identity) is None:
        return None
    try:
        credential = await cache.get(identity, target.settings.timeouts.connect)
    except Refused as refusal:
        return refusal.failure
    return Signer(identity, credential, await sigv4.hash_body(body) if credential.secret_key else None)


def trace_fields(headers: Mapping[str, str]) -> Fields:
    """Returns the headers by which a client names its trace."""
    if _TRACE_HEADERS.isdisjoint(headers):
        return []
    return [(name, value) for name, value in headers.items() if name in _TRACE_HEADERS]


def usual_vendor_head(selection: Selection, outbound: Outbound, request_id: str) -> bytes:
    """Returns the head of a POST that is neither signed nor traced. All but its id and length comes from a cache."""
    known_heads = selection.target.provider.known_heads
    is_document = outbound.decoder is None
    key = (
        selection.replica,
        selection.key,
        outbound.dialect,
        outbound.path,
        outbound.beside,
        is_document,
        *outbound.headers,
    )
    if (start := known_heads.get(key)) is None:
        lines = vendor_head(selection, outbound, []).splitlines(keepends=True)[:-1]
        start = b"".join(line for line in lines if not line.startswith(b"Content-Length:"))
        if len(start) > MAX_KNOWN_HEAD_BYTES or b"\nx-request-id:" in start.lower():
            return vendor_head(selection, outbound, [("X-Request-Id", request_id)])
        if len(known_heads) >= MAX_KNOWN_HEADS:
            known_heads.clear()
        known_heads[key] = start
    return b"%bX-Request-Id: %b\r\nContent-Length: %d\r\n\r\n" % (start, request_id.encode(), len(outbound.body))


def vendor_head(
    selection: Selection, outbound: Outbound, trace: Fields, signer: Signer | None = None, method: str | None = None
) -> bytes:
    """Returns the head of a request to a vendor. By default, one with a body is a POST and any other a GET."""
    method = method or ("POST" if outbound.body else "GET")
    provider = selection.target.provider
    dialect = selection.dialect(outbound.dialect)
    path, _, outbound_query = outbound.path.partition("?")
    queries = [dialect.query, outbound_query]
    fields = [
        ("Host", dialect.origin.authority),
        ("User-Agent", "rawproxy"),
        ("Accept", "application/json" if outbound.decoder is None else "text/event-stream, application/json"),
        ("Accept-Encoding", "identity"),
        ("Content-Type", "application/json"),
        *trace,
        *outbound.headers,
        *provider.headers.items(),
        ("Content-Length", str(len(outbound.body))),
    ]
    if selection.key and dialect.auth.query:
        queries.append(f"{quote(dialect.auth.query, safe='')}={quote(selection.key, safe='')}")
    elif selection.key:
        fields.append((dialect.auth.header, dialect.auth.prefix + selection.key))
    query = "&".join(filter(None, queries))
    target = (dialect.path.removesuffix(outbound.beside) + path or "/") + (f"?{query}" if query else "")
    last_of_each = {name.lower(): (name, value) for name, value in fields}
    if method != "POST":
        del last_of_each["content-type"], last_of_each["content-length"]
    if signer is not None:
        added = signer.headers(target, {name: value for name, (_, value) in last_of_each.items()})
        last_of_each |= {name.lower(): (name, value) for name, value in added.items()}
    return request_head(method, target, last_of_each.values())


def vendor_request_id(headers: Mapping[str, str]) -> str | None:
    for name in _REQUEST_ID_HEADERS:
        if name in headers:
            return headers[name]
    return None


def retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Returns the wait that a response asks for. The headers are tried in the order that the official SDKs use."""
    if "retry-after" not in headers and "retry-after-ms" not in headers:
        return None
    readings = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        try:
            seconds: float = read()  # type: ignore[no-untyped-call]
        except (KeyError, ValueError, OverflowError):
            continue
        if not math.isnan(seconds):
            return min(max(seconds, 0), MAX_RETRY_AFTER_S)
    return None
