"""GET /v1/usage, which tells a client what it has spent and how much of its quotas is left."""

import msgspec

from rawproxy.gateway.exchange import Exchange
from rawproxy.quota.ledger import ANONYMOUS
from rawproxy.wire.heads import Request

_FIELDS = [("Content-Type", "application/json"), ("Cache-Control", "no-store")]


async def serve(exchange: Exchange, request: Request) -> None:
    """Answers with the client's spending. This request counts against no quota, so it works when one is spent."""
    exchange.authenticate(request)
    client = exchange.client or ANONYMOUS
    document = exchange.gateway.ledger.spending(client.name).of_client(client)
    exchange.respond(200, _FIELDS, msgspec.json.encode(document))
