"""Passes a request about a relayed response to the vendor's account that holds it."""

import asyncio
import contextlib
import itertools
from urllib.parse import parse_qsl, urlencode

from rawproxy.credentials.redactor import without_key
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.model.answer import STREAM_FIELDS
from rawproxy.gateway.model.reading import ErrorBody
from rawproxy.gateway.model.recorder import recorder_for
from rawproxy.gateway.model.stored_state import find_origins_for
from rawproxy.gateway.model.vendor_http import signer_for, trace_fields, vendor_head
from rawproxy.gateway.state.charges import correct_charge
from rawproxy.gateway.state.responses import not_found
from rawproxy.http.pulled import PulledResponse
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.formats.responses.write_request import RESPONSES_PATH
from rawproxy.llm.outbound import Outbound
from rawproxy.observe.record import OK
from rawproxy.routing.account import each_account
from rawproxy.routing.lease import Selection
from rawproxy.wire.heads import Request

DIALECT = "responses"
MAX_ACCOUNTS = 64  # An id whose origin is unknown is offered to at most this many.
BLOCKED_CHECK_S = 0.05

_PARAMETERS = ("include", "include[]", "include_obfuscation", "stream", "starting_after", "limit", "order", "after")


async def ask_vendor(exchange: Exchange, request: Request, response_id: str, action: str) -> None:
    """Asks each account that may hold the response, and passes on the first answer. Raises Refused.

    If none has it but one could not be reached, the client is told of that failure, and not of a 404.
    """
    parameters = [pair for pair in parse_qsl(request.target.partition("?")[2]) if pair[0] in _PARAMETERS]
    outbound = Outbound(DIALECT, f"{RESPONSES_PATH}/{response_id}{action}?{urlencode(parameters)}", [], b"", True, None)
    refusal = Refused(Code.NOT_FOUND, not_found(response_id))
    for selection in await _accounts_to_ask(exchange, response_id):
        try:
            if await _ask(exchange, request, selection, outbound, response_id):
                return
        except Refused as other:
            if exchange.downstream.status is not None:
                raise
            refusal = other
    raise refusal


async def _accounts_to_ask(exchange: Exchange, response_id: str) -> list[Selection]:
    gateway = exchange.gateway
    config = exchange.config
    origin = (await find_origins_for(gateway, exchange, [response_id])).get(response_id)
    # A response of unknown origin is assumed to be this client's only if the config has no other client.
    is_own = origin.client == (exchange.record.client or "") if origin else len(config.clients) < 2
    if not is_own:
        return []
    routes = config.model_routes
    targets = {
        target.provider.name: target
        for route in routes
        for target in itertools.chain.from_iterable(route.targets)
        if DIALECT in target.provider.dialects
    }.values()
    for route in routes:
        await gateway.discovery.wait_for_first_lookups(route)
    if origin and (home := origin.account.find_among(gateway.fleet, targets, "")):
        return [home]
    return list(itertools.islice(each_account(gateway.fleet, targets, ""), MAX_ACCOUNTS))


async def _ask(
    exchange: Exchange, request: Request, selection: Selection, outbound: Outbound, response_id: str
) -> bool:
    """Returns True once the client has the vendor's answer, and False if this account does not have the response."""
    gateway = exchange.gateway
    timeouts = selection.target.settings.timeouts
    dialect = selection.dialect(DIALECT)
    recorder = recorder_for(selection, gateway.redactor)
    signer = await signer_for(selection.target, gateway.credentials, b"")
    if isinstance(signer, Failure):
        raise Refused.of(recorder.blame(signer))
    fields = [*trace_fields(request.headers), ("X-Request-Id", exchange.record.request_id)]
    head = vendor_head(selection, outbound, fields, signer, request.method)
    secret = signer.secret if signer else selection.key

    pulled = PulledResponse(gateway.network, dialect.origin, request.method, head, exchange.config.limits.head)
    try:
        with contextlib.closing(pulled):
            response = await asyncio.wait_for(pulled.head(), timeouts.connect + timeouts.idle)
            recorder.note_head(response)
            if response.status == 404:
                return False
            if response.status >= 300:
                error = ErrorBody(response.status)
                is_whole = error.feed(await _read_whole(exchange, pulled, timeouts.idle))
                failure = error.failure(dialect.profile.errors, gateway.redactor, whole=is_whole)
            elif response.headers.get("content-type", "").startswith("text/event-stream"):
                await _relay_events(exchange, pulled, secret, timeouts.stall, response_id)
                return True
            else:
                document = without_key(secret, await _read_whole(exchange, pulled, timeouts.idle))
                await correct_charge(gateway, response_id, document)
                gateway.memory.check_room_for_answer(len(document))
                exchange.respond(response.status, [("Content-Type", "application/json")], document)
                return True
    except TimeoutError:
        failure = Failure(Code.TIMEOUT, "did not answer in time")
    except ConnectionError as broken:
        failure = Failure(Code.UPSTREAM_ERROR, str(broken))
    raise Refused.of(recorder.blame(failure))


async def _read_whole(exchange: Exchange, pulled: PulledResponse, idle_s: float) -> bytes:
    body = bytearray()
    while data := await asyncio.wait_for(pulled.read(), idle_s):
        if len(body) + len(data) > exchange.config.limits.body:
            raise Refused(Code.UPSTREAM_ERROR, "the vendor's answer is larger than limits.body")
        exchange.share.take(len(data))
        body += data
    return bytes(body)


async def _relay_events(
    exchange: Exchange, pulled: PulledResponse, secret: str, stall_s: float, response_id: str
) -> None:
    """Relays a background response's stream in whole lines, so that a key is never split and missed by redaction."""
    downstream = exchange.downstream
    downstream.send(b"", downstream.head(200, exchange.fields + STREAM_FIELDS))
    exchange.record.status = 200
    unfinished = bytearray()
    while data := await asyncio.wait_for(pulled.read(), stall_s):
        lines, line_break, rest = data.rpartition(b"\n")
        if line_break:
            lines = bytes(unfinished) + lines + line_break
            unfinished.clear()
            for line in lines.splitlines() if b'"usage"' in lines else ():
                await correct_charge(exchange.gateway, response_id, line.removeprefix(b"data:"))
            downstream.send(without_key(secret, lines))
        unfinished += rest
        if len(unfinished) > exchange.config.limits.event:
            raise Refused(Code.UPSTREAM_ERROR, "the vendor sent an event that is larger than limits.event")
        exchange.share.hold_unfinished(len(unfinished))
        while downstream.connection.blocked:
            await asyncio.sleep(BLOCKED_CHECK_S)
    downstream.end(without_key(secret, bytes(unfinished)))
    exchange.finish(OK)
