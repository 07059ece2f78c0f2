"""Resolves what a request to the Responses API names: a `previous_response_id`, and references to items.

An id of ours names something that we stored, and is replaced by it. Any other id is a vendor's. It stays in the
request, which must then go to the account that holds it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rawproxy.config.schema import ModelRoute
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.state.origins import ResponseOrigin, find_origins
from rawproxy.gateway.state.responses import Loaded, StoredResponses, not_found
from rawproxy.gateway.upload import check_size
from rawproxy.llm.call import Call
from rawproxy.llm.errors.failure import Code, Failure, Refused
from rawproxy.llm.formats.responses import stored
from rawproxy.llm.node import bad_field
from rawproxy.llm.tags import holds_mark, is_ours
from rawproxy.quota.store.base import StoreError
from rawproxy.routing.account import Account
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.lease import Selection

MAX_REFERENCES = 10_000


class Resolved(NamedTuple):
    body: bytes | None = None  # The request with our own stored items filled in, if it named any.
    previous_id: str | None = None  # The id of our own response that the request continues, if any.
    earlier_keys: Sequence[str] = ()  # The store's keys for that response and the ones before it.
    vendor_ids: Sequence[str] = ()  # The ids in the request that a vendor issued, and must look up.
    account: Account | None = None  # The vendor's account that holds the request's state, if we know it.

    def home_in(self, fleet: Fleet, route: ModelRoute, model: str) -> Selection | None:
        if self.account is None:
            return None
        return self.account.find_among(fleet, (target for group in route.targets for target in group), model)


NOTHING_STORED = Resolved()


async def resolve(gateway: Gateway, exchange: Exchange, call: Call, body: bytes) -> Resolved:
    """Looks up the stored things that a request names. Raises Refused if one is gone, or is another client's."""
    if not (call.pinned or call.asked.stored or holds_mark(body)):
        return NOTHING_STORED
    names = await gateway.work.run(len(body), stored.names_in, body)
    if len(names.references) > MAX_REFERENCES:
        raise Refused(Code.TOO_LARGE, f"input: a request can refer to at most {MAX_REFERENCES} items", "input")
    ids = [*names.references, *filter(None, [names.previous])]
    vendor_ids = [each for each in ids if not is_ours(each)]
    resolved = Resolved(vendor_ids=vendor_ids, account=await _find_account(gateway, exchange, vendor_ids, names))
    if len(vendor_ids) == len(ids):
        return resolved
    if exchange.config.responses.keep is None:
        field = "previous_response_id" if is_ours(names.previous) else "input"
        raise bad_field(
            field, "names an answer that rawproxy translated and did not store, since responses.keep is off"
        )
    return await _fill_in(gateway, exchange, body, names, resolved)


async def _find_account(
    gateway: Gateway, exchange: Exchange, vendor_ids: Sequence[str], names: stored.Names
) -> Account | None:
    """Returns the account of the latest id whose origin is known."""
    ids = vendor_ids or list(filter(None, [names.vendors_state]))
    if not ids:
        return None
    origins = await find_origins_for(gateway, exchange, ids, is_needed=bool(vendor_ids))
    client = exchange.record.client or ""
    account = None
    for each in ids:
        origin = origins.get(each)
        if origin is not None and origin.client == client:
            account = origin.account
        elif origin is not None and vendor_ids:
            field = "previous_response_id" if each == names.previous else "input"
            raise Refused(Code.NOT_FOUND, not_found(each), field)
    return account


async def find_origins_for(
    gateway: Gateway, exchange: Exchange, ids: Sequence[str], *, is_needed: bool = True
) -> dict[str, ResponseOrigin]:
    """Returns which vendor's account issued each of these ids, where that is known.

    While the store is down, nobody can tell whether an id is another client's. So this raises Refused, if `is_needed`
    and there are several clients.
    """
    try:
        return await find_origins(gateway.state, ids)
    except StoreError:
        if not is_needed or len(exchange.config.clients) < 2:
            return {}
        message = "the `store` is not answering, and only it knows whose this response is"
        raise Refused(Code.OVERLOADED, message, retry_after_s=1) from None


async def _fill_in(
    gateway: Gateway, exchange: Exchange, body: bytes, names: stored.Names, resolved: Resolved
) -> Resolved:
    responses = StoredResponses(gateway.state, exchange.config, exchange.record.client or "")
    conversation = None
    if names.previous is not None and is_ours(names.previous):
        previous = await _load_previous(gateway, responses, names.previous)
        values = await responses.need(previous.item_keys, names.previous, "previous_response_id")
        conversation = stored.since_compaction([values[key] for key in previous.item_keys])
        resolved = resolved._replace(previous_id=names.previous, earlier_keys=previous.chain_keys)
    references = list(filter(is_ours, names.references))
    items = await responses.items_by_id(references)

    # The size is checked first, since a small request can name one large item many times.
    size = len(body) + sum(map(len, conversation or ())) + sum(len(items[each]) for each in references)
    check_size(size, exchange.config.limits.body)
    exchange.share.take(size)
    return resolved._replace(body=await gateway.work.run(size, stored.filled_in, body, conversation, items))


async def _load_previous(gateway: Gateway, responses: StoredResponses, response_id: str) -> Loaded:
    """Loads the response that a request continues.

    A client may be back before the stream that it left has been stored. Asking the stream's writer waits for that.
    """
    field = "previous_response_id"
    if not await responses.has(response_id) and await gateway.running_responses.ask(responses, response_id):
        raise bad_field(field, "names a response that is still being written; wait for its end, or cancel it")
    return await responses.load(response_id, field)


def is_unknown_id(failure: Failure, status: int | None, ids: Sequence[str]) -> bool:
    """Says whether a vendor's refusal means that its account does not hold what these ids name."""
    if status != 400:
        return status == 404
    words = f"{failure.vendor_code} {failure.field} {failure.message}"
    return "previous_response" in words or "not found" in words or any(each in words for each in ids)
