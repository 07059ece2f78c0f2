"""Keeps what a later request will need of one answer of the Responses API.

A translated response is stored with its input. Of a relayed one only the origin is kept, since the vendor has the rest.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from rawproxy.gateway.exchange import Exchange
from rawproxy.gateway.gateway import Gateway
from rawproxy.gateway.memory import AnswerShare, Share
from rawproxy.gateway.model.stored_state import Resolved
from rawproxy.gateway.state.origins import ResponseOrigin, note_origin
from rawproxy.gateway.state.responses import StoredResponses
from rawproxy.gateway.state.running_responses import Snapshot
from rawproxy.llm.call import Call
from rawproxy.llm.events import Event, Frame
from rawproxy.llm.formats.responses import stored
from rawproxy.llm.formats.responses.encode import ResponsesEncoder
from rawproxy.llm.formats.responses.write_request import RESPONSES_PATH
from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import peek
from rawproxy.llm.stream.codec import Encoder
from rawproxy.llm.tags import is_ours
from rawproxy.observe.record import CANCELLED
from rawproxy.routing.account import Account
from rawproxy.routing.lease import Selection

# An answer's end waits until the answer has been stored, since the client's next request may reach another process at
# once. If the store is slow, the wait ends after this long.
MAX_WAIT_S = 1.0
MAX_ITEM_IDS = 1000

_ID_PATHS = {
    "response.created": ("response", "id"),
    "response.output_item.added": ("item", "id"),
}

BeforeEnd = Callable[[bytes], asyncio.Future[None]]
Storing = Coroutine[Any, Any, None]


def keeper_for(
    gateway: Gateway, exchange: Exchange, call: Call, body: bytes, resolved: Resolved
) -> "ResponseKeeper | None":
    """Returns a keeper for this request's answer, or None if no later request can refer to the answer."""
    if exchange.endpoint.counts or not (call.asked.stored or peek(call.fields, "background").value):
        return None
    may_store = exchange.endpoint.path == RESPONSES_PATH and exchange.config.responses.keep is not None
    return ResponseKeeper(gateway, exchange, body if may_store else None, resolved.earlier_keys)


class ResponseKeeper:
    def __init__(self, gateway: Gateway, exchange: Exchange, body: bytes | None, earlier_keys: Sequence[str]) -> None:
        """`body` is the request with stored items filled in, or None if a translated answer is not to be stored."""
        self.vendor_id = ""  # The id of a relayed response, once it is known.
        self._gateway = gateway
        self._exchange = exchange
        self._client = exchange.record.client or ""
        self._responses = StoredResponses(gateway.state, exchange.config, self._client)
        self._body = body
        self._earlier_keys = earlier_keys
        self._input_keys: list[str] | None = None  # The keys of the input's entries, once they have been stored.
        self._task: asyncio.Task[None] | None = None  # The task that stores the input.
        # The encoder of a stream that is to be stored, until that stream ends.
        self._encoder: ResponsesEncoder | None = None
        self._announcing: asyncio.Task[None] | None = None  # The task that notes which process has the response.
        self._storing: asyncio.Task[None] | None = None  # The task that stores the response at its end.
        self._was_cancelled = False
        self._origin: ResponseOrigin | None = None  # The origin of a relayed stream.
        self._ids: list[str] = []  # The ids in a relayed stream whose origin has yet to be noted.
        self._ids_left = MAX_ITEM_IDS
        self._noting: asyncio.Task[None] | None = None  # The latest task that notes origins.

    # A whole document.

    async def keep_document(self, selection: Selection, document: bytes) -> None:
        ids = await self._gateway.work.run(len(document), stored.ids_in, document)
        if ids and not is_ours(ids[0]):
            self.vendor_id = ids[0]
            origin = ResponseOrigin(self._client, Account.of(selection))
            await _wait_briefly(self._gateway.state.start(note_origin(self._gateway.state, ids[:MAX_ITEM_IDS], origin)))
        elif ids and self._start_storing_input():
            self._storing = self._start_storing_answer(self._store_response, document)
            await _wait_briefly(self._storing)
            if not self._storing.done():
                # The client gets the id before the response is stored, and must not be told that it is unknown.
                self._announce(ids[0])
                self._gateway.state.start(self._withdraw(ids[0]))

    # A stream.

    def begin_stream(self, selection: Selection, encoder: Encoder | None) -> BeforeEnd | None:
        """Starts keeping a stream, and lets go of the prompt. `encoder` is None if the stream is relayed.

        Returns a hook to call before the stream's last events are sent, or None.
        """
        if not isinstance(encoder, ResponsesEncoder):
            self._origin = ResponseOrigin(self._client, Account.of(selection))
            self._body = None
            return self._wait_for_origins
        if self._body is None:
            return None
        self._announce(encoder.response_id)
        self._start_storing_input()
        self._encoder = encoder
        return self._keep_end

    def watch(self, events: list[Event]) -> None:
        """Notes the origin of each id in a relayed stream as it appears, since the stream may not reach its end."""
        if self._origin is None:
            return
        for event in events:
            if isinstance(event, Frame) and (path := _ID_PATHS.get(str(dig(event.json, ("type",))))):
                self._note_id(dig(event.json, path))

    def _note_id(self, vendor_id: object) -> None:
        if isinstance(vendor_id, str) and self._ids_left > 0:
            self._ids_left -= 1
            self.vendor_id = self.vendor_id or vendor_id  # The response's own id comes before those of its items.
            if not self._ids:
                self._noting = self._gateway.state.start(self._note_origins())
            self._ids.append(vendor_id)

    async def _note_origins(self) -> None:
        assert self._origin is not None
        ids, self._ids = self._ids, []
        await note_origin(self._gateway.state, ids, self._origin)

    def _wait_for_origins(self, last_events: bytes) -> asyncio.Future[None]:
        return self._gateway.state.start(_wait_briefly(self._noting))

    def _keep_end(self, last_events: bytes) -> asyncio.Future[None]:
        """Stores a translated stream's response. The future is done once its last events may be sent."""
        self._end_stream(self._start_storing_answer(self._store_streamed, last_events))
        return self._gateway.state.start(_wait_briefly(self._storing))

    def _end_stream(self, storing: asyncio.Task[None]) -> None:
        assert self._encoder is not None
        self._storing = storing
        self._gateway.state.start(self._withdraw(self._encoder.response_id))
        self._encoder = None

    def _announce(self, response_id: str) -> None:
        running = self._gateway.running_responses
        self._announcing = self._gateway.state.start(running.add(self._responses, response_id, self))

    async def _withdraw(self, response_id: str) -> None:
        """Stops announcing the response as running, but only once it is stored, so that it can always be found."""
        assert self._announcing is not None and self._storing is not None
        await asyncio.wait([self._announcing, self._storing])
        await self._gateway.running_responses.remove(self._responses, response_id)

    async def _store_streamed(self, last_events: bytes) -> None:
        await self._store_response(await self._gateway.work.run(len(last_events), stored.response_in, last_events))

    # What another request can do with a translated stream.

    async def snapshot(self) -> Snapshot | None:
        await _wait_briefly(self._task)
        if self._encoder is not None:
            return Snapshot(self._encoder.so_far("in_progress"), self._input_keys or [])
        await _wait_briefly(self._storing)
        if self._storing is not None and not self._storing.done():
            raise TimeoutError
        return None

    def cancel(self) -> None:
        """Ends the client's stream, and closes the vendor's call."""
        if self._encoder is not None:
            self._was_cancelled = True
            self._exchange.outlet.end(self._encoder.cancel())
            self._exchange.finish(CANCELLED)

    # For documents and streams alike.

    def close(self) -> None:
        """Stores what there is of a stream that was interrupted, since its client may refer to the items so far."""
        self._body = None
        if self._encoder is not None:
            document = self._encoder.so_far("cancelled" if self._was_cancelled else "incomplete")
            self._end_stream(self._start_storing_answer(self._store_response, document))

    def _start_storing_input(self) -> bool:
        body, self._body = self._body, None
        if body is not None:
            self._task = self._start_holding(self._exchange.share.outlasting(len(body)), self._store_input(body))
        return body is not None

    def _start_storing_answer(self, store: Callable[[bytes], Storing], answer: bytes) -> asyncio.Task[None]:
        share = self._exchange.share.for_answer()
        share.add(len(answer))
        return self._start_holding(share, store(answer))

    def _start_holding(self, share: Share | AnswerShare, storing: Storing) -> asyncio.Task[None]:
        """Starts to store what `share` counts. It may wait for the child process or the store, after the request."""
        task = self._gateway.state.start(storing)
        task.add_done_callback(lambda _: share.close())
        return task

    async def _store_input(self, body: bytes) -> None:
        keys, entries = await self._gateway.work.run(len(body), stored.input_entries, body)
        await self._responses.put(entries)
        self._input_keys = keys

    async def _store_response(self, document: bytes) -> None:
        assert self._task is not None
        await self._task
        if (input_keys := self._input_keys) is None:
            return
        work = self._gateway.work
        await self._responses.renew([*self._earlier_keys, *input_keys])
        await self._responses.put(
            await work.run(len(document), stored.response_entries, document, input_keys, self._earlier_keys)
        )


async def _wait_briefly(task: asyncio.Task[None] | None) -> None:
    """Waits for a task for up to MAX_WAIT_S. The task goes on after that, or if the client leaves."""
    if task is not None and not task.done():
        await asyncio.wait([task], timeout=MAX_WAIT_S)
