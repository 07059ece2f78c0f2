"""Translated responses that are still being streamed, and how any process reaches one to look at it or cancel it.

A response is stored only when it ends. Until it has been, a note under its key names the process that is writing it.
"""

from typing import Any, NamedTuple, Protocol

from rawproxy.config.schema import MIB
from rawproxy.gateway.state.peers import PeerGone
from rawproxy.gateway.state.responses import StoredResponses, refusing
from rawproxy.gateway.state.shared import SharedState
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.quota.store.shelves import Shelf

RUNNING = Shelf("running", 86_400, 16 * MIB)  # A writer releases its notes, so this lifetime only matters if it dies.
TOPIC = "running response"
REPLY_TIMEOUT_S = 3.0
NOT_STORED_YET = False  # The reply about a response that has ended, but is slow to be stored.


class Snapshot(NamedTuple):
    document: bytes  # The response so far, as JSON.
    input_keys: list[str]


class Writer(Protocol):
    async def snapshot(self) -> Snapshot | None:
        """Returns the response so far. If it has ended, waits until it is stored and returns None.

        Raises TimeoutError if storing it takes too long.
        """

    def cancel(self) -> None: ...


class RunningResponses:
    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._writers: dict[str, Writer] = {}
        state.peers.repliers[TOPIC] = self._reply

    async def add(self, responses: StoredResponses, response_id: str, writer: Writer) -> None:
        """Notes that this process is writing a response. After a StoreError, only this process can reach it."""
        key = responses.key_of(response_id)
        self._writers[key] = writer
        if responses.is_shared:
            self._state.expect_questions()
        await responses.shelves.put(RUNNING, responses.client, {key: self._state.peers.address.encode()})

    async def remove(self, responses: StoredResponses, response_id: str) -> None:
        """Forgets a response that has ended and been stored. Raises StoreError."""
        key = responses.key_of(response_id)
        del self._writers[key]
        await responses.shelves.release(RUNNING, [key])

    async def ask(self, responses: StoredResponses, response_id: str, *, cancel: bool = False) -> Snapshot | None:
        """Returns a running response's snapshot, from whichever process writes it. Raises Refused.

        Returns None if the response is not running. One that has just ended is in the store by then.
        """
        key = responses.key_of(response_id)
        if key in self._writers:
            reply = await self._reply((key, cancel))
        else:
            reply = await self._ask_peer(responses, key, cancel)
        if reply is NOT_STORED_YET:
            raise Refused(Code.OVERLOADED, "this response has ended, and is still being stored", retry_after_s=1)
        return Snapshot(*reply) if reply else None

    async def _ask_peer(self, responses: StoredResponses, key: str, cancel: bool) -> Any:
        try:
            with refusing():
                (owner,) = await responses.shelves.get(RUNNING, [key])
                if owner is None:
                    return None
                return await self._state.peers.ask(owner.decode(), (TOPIC, key, cancel), REPLY_TIMEOUT_S)
        except PeerGone:
            return None
        except TimeoutError:
            message = "the process that is writing this response does not reply"
            raise Refused(Code.OVERLOADED, message, retry_after_s=1) from None

    async def _reply(self, question: Any) -> Any:
        """Returns a snapshot as a plain tuple, NOT_STORED_YET, or None."""
        key, cancel = question
        writer = self._writers.get(key)
        if writer is None:
            return None
        if cancel:
            writer.cancel()
        try:
            snapshot = await writer.snapshot()
        except TimeoutError:
            return NOT_STORED_YET
        return tuple(snapshot) if snapshot else None
