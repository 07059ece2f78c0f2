"""The steps of a model request before its first send: read the body, find the route, admit, and start a Forwarder."""

from collections.abc import Mapping, Sequence
from functools import partial

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.model.delivery import Delivery, DocumentDelivery, StreamDelivery
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.forwarder import Forwarder
from rawproxy.gateway.model.plan import find_route, for_embeddings
from rawproxy.gateway.model.queue import wait_for_quota
from rawproxy.gateway.model.repair import RequestWriter
from rawproxy.gateway.model.response_keeper import keeper_for
from rawproxy.gateway.model.stored_state import NOTHING_STORED, Resolved, resolve
from rawproxy.gateway.model.usage import meter_for
from rawproxy.gateway.work import MAX_INLINE_BYTES
from rawproxy.llm.call import Call
from rawproxy.llm.demand import user_in
from rawproxy.quota.admission import Admission, Unsettled
from rawproxy.routing.conversation import conversation_of
from rawproxy.routing.failover import Failover
from rawproxy.routing.repairs import Repairs
from rawproxy.routing.slots import QueuePosition
from rawproxy.wire.heads import Request


async def serve(exchange: ModelExchange, request: Request) -> None:
    """Serves a POST to an endpoint that names a model."""
    exchange.authenticate(request)
    await forward(exchange.gateway, exchange, await exchange.read_body(request), request.headers)


async def forward(gateway: Gateway, exchange: ModelExchange, body: bytes, headers: Mapping[str, str]) -> None:
    """Routes and admits a request whose client is known, and gets it its answer. Raises Refused."""
    call, route = await parse_call(gateway, exchange, body, headers)
    stored = NOTHING_STORED
    is_responses = call.form == "responses"
    if is_responses:
        stored = await resolve(gateway, exchange, call, body)
    if stored.body is not None:
        # The request named responses that we store, so we go on with a body that has them filled in.
        body = stored.body
        call, route = await parse_call(gateway, exchange, body, headers)
    meter = meter_for(gateway.ledger, await admit_or_wait(gateway, exchange, route), exchange.endpoint, call, body)
    kind = StreamDelivery if call.stream else DocumentDelivery
    exchange.delivery = kind(gateway, exchange, call, route, meter)
    if is_responses:
        call.asked.previous_id = stored.previous_id
        call.asked.storable = exchange.config.responses.keep is not None
        exchange.delivery.response_keeper = keeper_for(gateway, exchange, call, body, stored)
    await find_answer(gateway, exchange.delivery, route, call, body, headers, len(body), stored)
    exchange.share.close()


async def admit_or_wait(gateway: Gateway, exchange: ModelExchange, route: ModelRoute) -> Admission:
    """Counts the request against its quotas, after any wait to see what running requests use. Raises Refused."""
    try:
        return admit(gateway, exchange)
    except Unsettled as refusal:
        unsettled = refusal
    timeout_s = route.targets[0][0].settings.timeouts.queue
    position = QueuePosition.of(exchange.client.priority if exchange.client else 0, exchange.started_at)
    try_again = partial(admit, gateway, exchange)
    return await wait_for_quota(
        exchange, gateway.timers, gateway.budget_lines, try_again, position, unsettled, timeout_s
    )


def admit(gateway: Gateway, exchange: ModelExchange) -> Admission:
    # A ticket's request was counted when the ticket was issued.
    exchange.admission = gateway.ledger.admit(
        exchange.client, exchange.record.user, request=not exchange.for_event_source
    )
    return exchange.admission


async def find_answer(
    gateway: Gateway,
    delivery: Delivery,
    route: ModelRoute,
    call: Call,
    body: bytes,
    headers: Mapping[str, str],
    size: int,
    stored: Resolved = NOTHING_STORED,
) -> None:
    """Tries the route's targets until `delivery` has an answer, or the client has an error. Raises Refused.

    `size` is the bytes of JSON that writing a target's request may have to parse. A large one is written in the child
    process.
    """
    exchange = delivery.exchange
    conversation = None
    if route.balance == "affinity" and exchange.endpoint.has_history:
        conversation = await gateway.work.run(len(body), conversation_of, headers, body)
    if gateway.discovery.is_starting:
        await gateway.discovery.wait_for_first_lookups(route)
    position = QueuePosition.of(exchange.client.priority if exchange.client else 0, exchange.started_at)
    pinned = call.pinned
    home = None
    sought_ids: Sequence[str] = ()
    if stored is not NOTHING_STORED:
        home = stored.home_in(gateway.fleet, route, call.model)
        # If we do not know which account holds the vendor's ids, each account is tried in turn. A request that names
        # other stored state goes only to the first.
        sought_ids = stored.vendor_ids if home is None else ()
        pinned = home is not None if stored.vendor_ids else call.pinned
    fits_rate = delivery.meter.fits_rate
    failover = Failover(gateway.fleet, route, call.model, position, pinned, conversation, home, fits_rate)
    repairs = Repairs(gateway.learned_repairs)
    writer = RequestWriter(gateway, exchange.record.client, route, call, body, headers, size, repairs)
    await Forwarder(gateway, exchange, delivery, failover, writer, route, call, body, headers, sought_ids).run()


async def parse_call(
    gateway: Gateway, exchange: Exchange, body: bytes, headers: Mapping[str, str]
) -> tuple[Call, ModelRoute]:
    """Reads the top level of a request's body, and finds the route for its model. Raises Refused."""
    # A form's files are only searched for its boundary, which is quicker than copying them to the child process.
    json_bytes = 0 if exchange.endpoint.is_form(headers) else len(body)
    if json_bytes > MAX_INLINE_BYTES:
        exchange.share.take(json_bytes)  # A second copy comes back from the child process.
    call = await gateway.work.run(json_bytes, exchange.endpoint.parse, body, headers)
    client = exchange.client
    if client is not None and client.users is not None and client.users.header is None:
        exchange.record.user = gateway.ledger.user_name(client, user_in(call.fields))
    route = find_route(exchange.config, exchange.client, call.model, exchange.record)
    return call, for_embeddings(route, call.model) if exchange.endpoint.embeds else route
