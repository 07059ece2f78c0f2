"""Tickets: a backend POSTs a request, and a browser's EventSource, which can send no body or token, GETs the answer."""

import asyncio
import hashlib
import math
import secrets
from collections.abc import Callable
from typing import TypeVar

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.access import foreign_page_refusal
from rawproxy.gateway.endpoints import reconnect
from rawproxy.gateway.endpoints.reconnect import NO_STORE, nothing_to_read
from rawproxy.gateway.endpoints.ticket_exchange import TicketExchange
from rawproxy.gateway.exchange import REDEEM_PREFIX, TRANSCRIPT_PREFIX, Exchange
from rawproxy.gateway.model.plan import writer_for
from rawproxy.gateway.model.serve import forward, parse_call
from rawproxy.gateway.model.vendor_http import trace_fields
from rawproxy.gateway.state.kept_answer import TicketNote
from rawproxy.gateway.state.kept_answers import store_is_down
from rawproxy.gateway.upload import check_size
from rawproxy.gateway.waiting import wait_for
from rawproxy.gateway.work import Work
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.jsonio import dumps
from rawproxy.observe.record import CANCELLED, OK
from rawproxy.quota.store.base import TICKET_LIFETIME_S, Put, StoreError, Ticket
from rawproxy.quota.store.thread import PATIENCE_S
from rawproxy.wire.heads import Request

ID_BYTES = 32
ID_CHARS = 43  # The length of ID_BYTES in base64.
# The id of a ticket with `reconnect` has this in front, so that no other ticket's request need look for a kept answer.
RECONNECT_MARK = "r"

# The names under which a ticket's `headers` hold our own values, beside its POST's trace headers. They cannot clash,
# since no real header's name has a colon.
_REQUEST_ID = ":request-id"
_RECONNECT = ":reconnect"
_HEARTBEAT = ":heartbeat"
_USER = ":user"

_JSON = ("Content-Type", "application/json")

T = TypeVar("T")


# POST /v1/tickets.


async def issue(exchange: Exchange, request: Request) -> None:
    """Issues a ticket. The request is checked fully now, since the browser could not read an error's status."""
    gateway = exchange.gateway
    exchange.authenticate(request)
    body = await exchange.read_body(request)
    call, route = await parse_call(gateway, exchange, body, request.headers)
    await _check_carried(gateway.work, len(body), call, route)

    ticket_id = secrets.token_urlsafe(ID_BYTES)
    headers = dict(trace_fields(request.headers)) | {_REQUEST_ID: exchange.record.request_id}
    if route.reconnect:
        ticket_id = RECONNECT_MARK + ticket_id
        headers |= {_RECONNECT: str(route.reconnect), _HEARTBEAT: str(_shortest_heartbeat(route))}
    if exchange.record.user:
        headers[_USER] = exchange.record.user
    ticket = Ticket(exchange.record.client or "", gateway.ledger.now() + TICKET_LIFETIME_S, headers, body)
    if ticket.size > gateway.tickets.for_client.size:
        raise Refused(Code.TOO_LARGE, f"a ticket can hold at most {gateway.tickets.for_client.size} bytes")

    exchange.admission = gateway.ledger.admit(exchange.client, exchange.record.user, stream=False)
    put = await _ask_store(exchange, lambda: gateway.tickets.put(_digest(ticket_id), ticket))
    if put is Put.CLIENT_FULL:
        raise Refused(Code.CLIENT_LIMIT, "this client has too many unused tickets", retry_after_s=TICKET_LIFETIME_S)
    if put is Put.STORE_FULL:
        raise Refused(Code.OVERLOADED, "there are too many unused tickets", retry_after_s=TICKET_LIFETIME_S)
    if route.reconnect:
        await gateway.kept_answers.note_issued(_digest(ticket_id), _note_of(ticket))
    exchange.respond(201, [_JSON, NO_STORE], dumps({"id": ticket_id, "url": REDEEM_PREFIX + ticket_id}))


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


def _shortest_heartbeat(route: ModelRoute) -> float:
    return min(target.settings.heartbeat or math.inf for group in route.targets for target in group)


def _note_of(ticket: Ticket) -> TicketNote:
    headers = ticket.headers
    return TicketNote(ticket.client, headers[_REQUEST_ID], float(headers[_RECONNECT]), float(headers[_HEARTBEAT]))


# GET and DELETE /v1/stream/{id}.


async def serve_holder(exchange: TicketExchange, request: Request) -> None:
    """Serves the browser that holds a ticket. The ticket's id is its only credential."""
    if exchange.gateway.access.is_foreign(request, exchange.downstream.connection):
        # A foreign page gets a plain error, since it could not read an error event either. The ticket is not used up.
        exchange.for_event_source = False
        raise foreign_page_refusal(request)
    ticket_id = request.path.removeprefix(REDEEM_PREFIX).removesuffix("/")
    exchange.has_ids = _has_reconnect(ticket_id)
    if request.method == "DELETE":
        await _stop(exchange, ticket_id)
    elif exchange.has_ids:
        await _read_kept(exchange, request, _digest(ticket_id))
    elif ticket := await _take(exchange, _digest(ticket_id)):
        await _call_vendor(exchange, ticket)
    else:
        nothing_to_read(exchange)


async def _read_kept(exchange: TicketExchange, request: Request, digest: str) -> None:
    """Redeems a ticket that has `reconnect`, or else takes up its answer again."""
    after = reconnect.last_id_of(request)
    if after is None:
        nothing_to_read(exchange)
        return
    if after == 0 and (ticket := await _take_and_own(exchange, digest)):
        assert exchange.kept is not None
        if not exchange.client_has_left:
            exchange.kept.attach(exchange.open_reader(exchange.kept.note.heartbeat_s), 0)
        await _call_vendor(exchange, ticket)
        return
    note = await _find_owner(exchange, digest)
    if note is None:
        nothing_to_read(exchange)
        return
    _act_for(exchange, note.client, note.request_id)
    if not _has_access(exchange, note.client):
        raise Refused(Code.FORBIDDEN, "this ticket's client has been removed, or its token has expired")
    await reconnect.read_again(exchange, digest, note, after)


async def _stop(exchange: TicketExchange, ticket_id: str) -> None:
    if len(ticket_id) == ID_CHARS:
        exchange.fields.append(("Allow", "GET"))
        message = "only a ticket of a route with `reconnect` can be deleted; close the connection to stop this one"
        exchange.refuse(Failure(Code.BAD_REQUEST, message), 405)
        return
    answers = exchange.gateway.kept_answers
    digest = _digest(ticket_id)
    if exchange.has_ids and await _take_and_own(exchange, digest):
        # The browser never redeemed the ticket. It becomes a cancelled answer, so that a backend which waits for the
        # transcript is told.
        if exchange.client_has_left:
            exchange.finish(CANCELLED)
        else:
            nothing_to_read(exchange, CANCELLED)
    elif exchange.has_ids and (note := await _find_owner(exchange, digest)):
        _act_for(exchange, note.client, note.request_id)
        await reconnect.stop(answers, digest, note)
        nothing_to_read(exchange, OK)
    else:
        nothing_to_read(exchange)


async def _find_owner(exchange: TicketExchange, digest: str) -> TicketNote | None:
    """Returns the note of a ticket that has been redeemed, or None if there is no such ticket. Raises Refused."""
    answers = exchange.gateway.kept_answers
    note = await answers.find(digest)
    if note is None or note.owner:
        return note
    # Another process may be redeeming the ticket just now, unless it is void because its client has lost access.
    return await reconnect.find_owner(answers, digest) if _has_access(exchange, note.client) else None


async def _take_and_own(exchange: TicketExchange, digest: str) -> Ticket | None:
    """Takes an unused ticket and returns it, making this request its answer's writer. Returns None for any other."""
    answers = exchange.gateway.kept_answers
    if answers.get(digest) is not None:
        return None
    exchange.is_taking_ticket = True
    try:
        ticket = await _take(exchange, digest)
    except Refused:
        # The store is down, but the owner may be another worker of this instance, which can be found without it.
        ticket = None
        note = await answers.find(digest)
        if note is None or not note.owner:
            raise
    finally:
        exchange.is_taking_ticket = False
    if ticket is not None:
        exchange.kept = answers.own(digest, _note_of(ticket), exchange.client, exchange)
    elif exchange.client_has_left:
        raise Refused(Code.NOT_FOUND, "the ticket has been used, and the browser has left")
    return ticket


async def _take(exchange: TicketExchange, digest: str) -> Ticket | None:
    """Takes a ticket out of the store. Returns it if it is good, and the exchange then acts for its client."""
    gateway = exchange.gateway
    ticket = await _ask_store(exchange, lambda: gateway.tickets.take(digest))
    if ticket is None or not ticket.is_good(gateway.ledger.now()) or not _has_access(exchange, ticket.client):
        return None
    _act_for(exchange, ticket.client, ticket.headers.get(_REQUEST_ID, exchange.record.request_id))
    exchange.record.user = ticket.headers.get(_USER)
    return ticket


async def _call_vendor(exchange: TicketExchange, ticket: Ticket) -> None:
    exchange.join_trace(ticket.headers)
    check_size(len(ticket.body), exchange.config.limits.body)
    exchange.share.take(len(ticket.body))
    await forward(exchange.gateway, exchange, ticket.body, ticket.headers)


def _act_for(exchange: TicketExchange, client: str, request_id: str) -> None:
    exchange.set_client(exchange.config.clients.get(client))
    exchange.use_request_id(request_id)


def _has_access(exchange: Exchange, client: str) -> bool:
    """Whether a ticket's client still has access. One issued without a client is void once the config has clients."""
    clients = exchange.config.clients
    if client in clients:
        return clients[client].has_access(exchange.gateway.ledger.now())
    return not client and not clients


# GET /v1/tickets/{id}.


async def transcript(exchange: Exchange, request: Request) -> None:
    """Gives the backend the whole answer, once it has ended. Another client's ticket is treated as unknown."""
    exchange.authenticate(request)
    answers = exchange.gateway.kept_answers
    ticket_id = request.path.removeprefix(TRANSCRIPT_PREFIX).removesuffix("/")
    digest = _digest(ticket_id)
    note = await answers.find(digest) if _has_reconnect(ticket_id) else None
    document = None
    if note is not None and note.client == (exchange.record.client or ""):
        # The browser may not have come yet. If it never does, the note expires with the ticket.
        note = await reconnect.find_owner(answers, digest, patience_s=math.inf)
        document = await reconnect.wait_for_transcript(answers, digest, note) if note else None
    if document is None:
        message = (
            "there is no such answer: it is kept only on a route with `reconnect`, and for that long after its end"
        )
        raise Refused(Code.NOT_FOUND, message)
    exchange.gateway.memory.check_room_for_answer(len(document))
    exchange.respond(200, [_JSON, NO_STORE], document)


# Functions that all the handlers above use.


def _has_reconnect(ticket_id: str) -> bool:
    return ticket_id.startswith(RECONNECT_MARK) and len(ticket_id) == len(RECONNECT_MARK) + ID_CHARS


def _digest(ticket_id: str) -> str:
    """Returns the hash of a ticket's id. Stores and other processes see only the hash, which cannot be redeemed."""
    return hashlib.sha256(ticket_id.encode()).hexdigest()


async def _ask_store(exchange: Exchange, ask: Callable[[], asyncio.Future[T]]) -> T:
    answer = None
    try:
        answer = ask()
        if not await wait_for(exchange.gateway.timers, PATIENCE_S, answer):
            raise TimeoutError
        return answer.result()
    except (StoreError, TimeoutError):
        raise store_is_down() from None
    finally:
        if answer is not None:
            answer.cancel()
