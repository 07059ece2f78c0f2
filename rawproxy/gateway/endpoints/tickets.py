"""Tickets: a backend POSTs a request, and a browser's EventSource, which can send no body or token, GETs the answer."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from typing import TypeVar

from rawproxy.config.schema import Client, ModelRoute
from rawproxy.gateway.access import FOREIGN_PAGE
from rawproxy.gateway.exchange import REDEEM_PREFIX, Exchange
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.forwarder import forward, parse_call
from rawproxy.gateway.model.plan import writer_for
from rawproxy.gateway.model.vendor_http import trace_fields
from rawproxy.gateway.upload import check_size
from rawproxy.gateway.waiting import wait_for
from rawproxy.gateway.work import Work
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.jsonio import dumps
from rawproxy.quota.store.base import TICKET_LIFETIME_S, Put, StoreError, Ticket
from rawproxy.quota.store.thread import PATIENCE_S
from rawproxy.wire.heads import Request

ID_BYTES = 32

_NO_STORE = ("Cache-Control", "no-store")

T = TypeVar("T")


async def issue(exchange: Exchange, request: Request) -> None:
    """POST /v1/tickets. All that can be checked is checked here, where a backend can read the status."""
    gateway = exchange.gateway
    exchange.authenticate(request)
    body = await exchange.read_body(request)
    await _check_carried(gateway.work, len(body), *await parse_call(gateway.work, exchange, body, request.headers))
    expires_at = gateway.ledger.now() + TICKET_LIFETIME_S
    ticket = Ticket(exchange.record.client or "", expires_at, dict(trace_fields(request.headers)), body)
    if ticket.size > gateway.tickets.for_client.size:
        raise Refused(Code.TOO_LARGE, f"a ticket can hold at most {gateway.tickets.for_client.size} bytes")
    exchange.admission = gateway.ledger.admit(exchange.client, stream=False)
    ticket_id = secrets.token_urlsafe(ID_BYTES)
    put = await _ask_store(exchange, lambda: gateway.tickets.put(ticket_id, ticket))
    if put is Put.CLIENT_FULL:
        raise Refused(Code.CLIENT_LIMIT, "this client has too many unused tickets", retry_after_s=TICKET_LIFETIME_S)
    if put is Put.STORE_FULL:
        raise Refused(Code.OVERLOADED, "there are too many unused tickets", retry_after_s=TICKET_LIFETIME_S)
    answer = dumps({"id": ticket_id, "url": REDEEM_PREFIX + ticket_id})
    exchange.respond(201, [("Content-Type", "application/json"), _NO_STORE], answer)


async def redeem(exchange: ModelExchange, request: Request) -> None:
    """GET /v1/stream/{id}. The id is the credential, so nothing else is asked for."""
    gateway, clients = exchange.gateway, exchange.config.clients
    if gateway.access.is_foreign(request, exchange.downstream.connection):  # the ticket stays good
        exchange.for_event_source = False  # it could not read an error event either
        raise Refused(Code.FORBIDDEN, FOREIGN_PAGE)
    ticket_id = request.path.removeprefix(REDEEM_PREFIX).removesuffix("/")
    ticket = await _ask_store(exchange, lambda: gateway.tickets.take(ticket_id))
    # A ticket is as good as its client. One that was issued to nobody is void once there are clients.
    now = gateway.ledger.now()
    if ticket is None or not ticket.is_good(now) or not _may_redeem(ticket.client, clients, now):
        exchange.respond(204, [_NO_STORE], code=Code.NOT_FOUND)  # the one answer that stops an EventSource for good
        return
    exchange.set_client(clients.get(ticket.client))
    exchange.join_trace(ticket.headers)
    check_size(len(ticket.body), exchange.config.limits.body)
    exchange.share.take(len(ticket.body))
    await forward(gateway, exchange, ticket.body, ticket.headers)


def _may_redeem(name: str, clients: Mapping[str, Client], now: float) -> bool:
    return clients[name].has_access(now) if name in clients else not (name or clients)


async def _ask_store(exchange: Exchange, ask: Callable[[], asyncio.Future[T]]) -> T:
    answer = None
    try:
        answer = ask()
        if not await wait_for(exchange.gateway.timers, PATIENCE_S, answer):
            raise TimeoutError
        return answer.result()
    except (StoreError, TimeoutError):
        raise Refused(Code.OVERLOADED, "tickets need the `store`, which is not answering", retry_after_s=1) from None
    finally:
        if answer is not None:
            answer.cancel()


async def _check_carried(work: Work, size: int, call: Call, route: ModelRoute) -> None:
    """Raises Refused unless some target can carry the call."""
    failures = []
    for target in (target for group in route.targets for target in group):
        try:
            await work.run(size, writer_for(call, route, target))
            return
        except Refused as refusal:
            failures.append(refusal.failure)
    raise Refused(failures[0].code, failures[0].message, failures[0].field)
