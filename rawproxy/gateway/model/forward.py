"""A model request's pipeline, which holds the prompt.

It returns at the first output, which lets the prompt go; from then on the attempt's reports drive the answer. Only on a
route with `resume` does it stay, to wait for a cut.
"""

import contextlib
from collections.abc import Mapping

from rawproxy.gateway.endpoints.counting import needs_estimate, send_estimate
from rawproxy.gateway.model.exchange import ModelExchange
from rawproxy.gateway.model.hedge import may_hedge, race
from rawproxy.gateway.model.resume import Resume, may_resume
from rawproxy.gateway.model.routes import parse_call
from rawproxy.gateway.model.search import Search, begin_search
from rawproxy.gateway.model.send import Write, send
from rawproxy.gateway.model.streaming import StreamDelivery
from rawproxy.gateway.model.usage import Meter
from rawproxy.gateway.model.whole import WholeDelivery
from rawproxy.llm.errors.failure import Refused
from rawproxy.wire.heads import Request


async def serve(exchange: ModelExchange, request: Request) -> None:
    exchange.authenticate(request)
    await forward(exchange, await exchange.read_body(request), request.headers)


async def forward(exchange: ModelExchange, body: bytes, headers: Mapping[str, str]) -> None:
    call, route = await parse_call(exchange, body, headers)
    ledger = exchange.gateway.ledger
    # A ticket's request was counted when it was issued.
    exchange.admission = ledger.admit(exchange.client, request=not exchange.for_event_source)
    meter = Meter(ledger, exchange.admission, exchange.endpoint.path, body, call.max_output)
    delivery = exchange.delivery = (StreamDelivery if call.stream else WholeDelivery)(exchange, call, route, meter)
    search, resume = await begin_search(delivery, body, headers, call, route), None
    if may_resume(search) and isinstance(delivery, StreamDelivery):
        resume = delivery.resume = Resume(search, delivery.answer)
    if not await _find_answer(search, search.writer.write):
        _give_up(search)
    elif resume is not None:
        await _go_on_after_cuts(search, resume)
    exchange.share.close()


async def _find_answer(search: Search, write: Write) -> bool:
    """Tries what `routing` offers. True once the client has its answer, or the start of it."""
    while lease := await search.next_lease():
        attempt = await send(search, lease, write)
        if attempt and await (race(search, attempt, write) if may_hedge(search) else search.is_answered_by(attempt)):
            return True
    return False


def _give_up(search: Search) -> None:
    exchange, verdict = search.exchange, search.verdict()
    if needs_estimate(exchange.endpoint, verdict):
        send_estimate(exchange, search.body)
    else:
        exchange.fail(verdict)


async def _go_on_after_cuts(search: Search, resume: Resume) -> None:
    """Whatever keeps the answer from going on, a full queue included, the client is told of the cut."""
    while True:
        cut = await resume.next_cut()
        with contextlib.suppress(Refused):
            if await _find_answer(search, resume.write):
                continue
        search.exchange.fail(cut)
        return
