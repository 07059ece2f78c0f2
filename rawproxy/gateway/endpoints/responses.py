"""The paths under /v1/responses/ID: retrieving, deleting and cancelling a response, and listing its input.

We answer for a response that we translated. For one that was relayed, `relayed_response.py` asks the vendor.
"""

from urllib.parse import parse_qs

from rawproxy.gateway.endpoints.relayed_response import ask_vendor
from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.state.responses import Loaded, StoredResponses
from rawproxy.gateway.state.running_responses import Snapshot
from rawproxy.llm.endpoints.paths import STORED_RESPONSE
from rawproxy.llm.formats.responses import stored
from rawproxy.llm.jsonio import dumps
from rawproxy.llm.node import bad_field
from rawproxy.llm.tags import is_ours
from rawproxy.wire.heads import Request

DEFAULT_PAGE_ITEMS = 20
MAX_PAGE_ITEMS = 100


async def serve(exchange: Exchange, request: Request) -> None:
    exchange.authenticate(request)
    found = STORED_RESPONSE.fullmatch(request.path)
    assert found is not None
    response_id = found["id"]
    action = found["action"]
    if not is_ours(response_id):
        await ask_vendor(exchange, request, response_id, action)
        return

    query = {name: values[-1] for name, values in parse_qs(request.target.partition("?")[2]).items()}
    responses = StoredResponses(exchange.gateway.state, exchange.config, exchange.record.client or "")
    # Deleting a response that is still running cancels it first. Cancelling one that has ended only returns it.
    running = await exchange.gateway.running_responses.ask(responses, response_id, cancel=request.method != "GET")
    response = running or await responses.load(response_id)
    if action == "/input_items":
        document = await _input_items(exchange, responses, response.input_keys, response_id, query)
    elif request.method == "GET" and query.get("stream") == "true":
        raise bad_field("stream", "only a background response can be streamed again, and this one was translated")
    elif isinstance(response, Snapshot):
        document = response.document
    elif request.method == "DELETE":
        await responses.delete(response)
        document = dumps({"id": response_id, "object": "response", "deleted": True})
    else:
        document = await _document(exchange, responses, response, response_id)
    exchange.gateway.memory.check_room_for_answer(len(document))
    exchange.respond(200, [("Content-Type", "application/json")], document)


async def _document(exchange: Exchange, responses: StoredResponses, loaded: Loaded, response_id: str) -> bytes:
    values = await responses.need([*loaded.output_keys, *loaded.response.large_members.values()], response_id)
    exchange.share.take(sum(map(len, values.values())))
    return stored.document_of(loaded.response, [values[key] for key in loaded.output_keys], values)


async def _input_items(
    exchange: Exchange, responses: StoredResponses, keys: list[str], response_id: str, query: dict[str, str]
) -> bytes:
    limit = query.get("limit", str(DEFAULT_PAGE_ITEMS))
    if limit not in map(str, range(1, MAX_PAGE_ITEMS + 1)):
        raise bad_field("limit", f"must be a whole number from 1 to {MAX_PAGE_ITEMS}")
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise bad_field("order", "must be asc or desc")

    values = await responses.need(keys, response_id)
    items = [values[key] for key in keys]
    size = sum(map(len, items))
    exchange.share.take(size)
    arguments = (keys, items, query.get("after"), int(limit), order == "asc")
    return await exchange.gateway.work.run(size, stored.page_of_items, *arguments)
