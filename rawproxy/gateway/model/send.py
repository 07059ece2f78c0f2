"""From a lease to a running attempt: reserve its cost, write the request, get a credential, sign and send."""

from collections.abc import Awaitable, Callable

from rawproxy.gateway.memory import Share
from rawproxy.gateway.model.attempt import Attempt
from rawproxy.gateway.model.identity import Signer, signer_for
from rawproxy.gateway.model.search import Search
from rawproxy.gateway.model.vendor_http import vendor_head
from rawproxy.llm.errors.failure import Failure, Refused
from rawproxy.llm.outbound import Outbound
from rawproxy.routing.lease import Lease, Pick

Write = Callable[[Pick], Awaitable[Outbound]]


async def send(search: Search, lease: Lease, write: Write) -> Attempt | None:
    """None if nothing was sent. However that comes about, the client's leaving included, the lease goes back."""
    attempt = None
    try:
        attempt = await _send(search, lease, write)
        return attempt
    finally:
        if attempt is None:
            search.failover.skip(lease)
            search.delivery.meter.free(lease)


async def _send(search: Search, lease: Lease, write: Write) -> Attempt | None:
    exchange, delivery, pick = search.exchange, search.delivery, lease.pick
    try:
        delivery.meter.reserve(lease)
        outbound = await write(pick)
    except Refused as refusal:
        search.skipped(refusal.failure)
        return None
    signer = await signer_for(pick.target, exchange.gateway.credentials, outbound.body)
    if delivery.answering is not None:  # this was to be a hedge, and the first attempt has answered meanwhile
        return None
    if not isinstance(signer, Failure):
        exchange.share.take(len(outbound.body))  # until the attempt has dropped it
    attempt = _new_attempt(search, lease, outbound, signer.secret if isinstance(signer, Signer) else pick.key)
    delivery.add(attempt)
    trace = search.trace_fields(attempt, outbound)
    if isinstance(signer, Failure):
        attempt.fail(signer)
    else:
        attempt.start(vendor_head(pick, outbound, trace, signer=signer), outbound.body)
    return attempt


def _new_attempt(search: Search, lease: Lease, outbound: Outbound, secret: str) -> Attempt:
    gateway = search.exchange.gateway
    return Attempt(
        search.delivery,
        lease,
        outbound,
        streamed=search.call.stream,
        network=gateway.network,
        limits=search.exchange.config.limits,
        redactor=gateway.redactor,
        share=Share(gateway.memory),
        secret=secret,
        repairs=search.writer.repairs_made(lease.pick),
    )
