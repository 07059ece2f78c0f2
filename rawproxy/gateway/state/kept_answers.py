"""All the answers that a process keeps for browsers, and how any process finds an answer and asks its owner.

Two notes lead to an answer. The first is written when its ticket is issued, and the second, which names the owner,
when the ticket is redeemed. Neither holds any of the prompt or the answer, and both are filed under the digest of the
ticket's id. The answer itself leaves its owner only when another process asks for it.
"""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import msgspec

from rawproxy.config.schema import MIB, Client
from rawproxy.gateway.heap import return_free_memory
from rawproxy.gateway.memory import Memory, Share
from rawproxy.gateway.state.kept_answer import POLL_S, KeptAnswer, TicketNote, VendorCall
from rawproxy.gateway.state.peers import PeerGone
from rawproxy.gateway.state.shared import SharedState
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.net.timers import Timed, Timers
from rawproxy.quota.store.base import TICKET_LIFETIME_S, StoreError
from rawproxy.quota.store.shelves import Shelf

ISSUED = Shelf("issued", TICKET_LIFETIME_S, 16 * MIB)
OWNERS = Shelf("owners", 600, 64 * MIB)  # An owner releases its notes, so this lifetime only matters if it dies.
RENEW_S = OWNERS.keep_s / 3
STORE_CHECK_S = 0.25  # How often a process checks whether the store may have lost its notes.

MEMORY_PART = 1 / 2  # Kept answers take at most this much of limits.bodies, so that requests seldom have to evict them.
ANSWER_OVERHEAD_BYTES = 1024
RETURN_STEP_BYTES = 8 * MIB  # Each time that kept answers have shrunk by this much, the memory goes back to the system.
# The most ended answers that are kept. A limit in bytes is not enough, since one whose log is forgotten counts none.
MAX_ENDED_ANSWERS = 50_000

TOPIC = "kept answer"
REPLY_TIMEOUT_S = POLL_S + 1
# A failed question to an owner is retried for this long, since messages are lost while a process resubscribes to Redis.
RETRY_FOR_S = 0.6
RETRY_EVERY_S = 0.2

_decode_note = msgspec.msgpack.Decoder(TicketNote).decode


class AnswerGone(Exception):
    """The owning process replied, but no longer has the answer."""


def store_is_down() -> Refused:
    return Refused(Code.OVERLOADED, "tickets need the `store`, which is not answering", retry_after_s=1)


class KeptAnswers(Timed):
    def __init__(self, timers: Timers, memory: Memory, state: SharedState) -> None:
        self._timers = timers
        self._memory = memory
        self._state = state
        self._answers: dict[str, KeptAnswer] = {}  # The key is the hash of the ticket's id.
        self._ended: OrderedDict[KeptAnswer, None] = OrderedDict()  # The oldest is first.
        # For each client, the answers that hold memory, the oldest first, with the bytes of each.
        self._holding: defaultdict[str, OrderedDict[KeptAnswer, int]] = defaultdict(OrderedDict)
        self._client_sizes: Counter[str] = Counter()
        self._size = 0
        self._largest_size = 0  # The most that `_size` has been since memory was last returned.
        self._expired: list[str] = []  # The notes of these digests are about to be released, all in one call.
        self._renew_at = 0.0
        self._store_mishaps = 0  # The store's count of outages when our notes were last known to be there.
        state.peers.repliers[TOPIC] = self._reply

    def __len__(self) -> int:
        return len(self._answers)

    def get(self, digest: str) -> KeptAnswer | None:
        return self._answers.get(digest)

    @property
    def awaited(self) -> int:
        """The number of answers that have ended while their browsers were away, and that may yet be fetched."""
        return sum(answer.is_awaited for answer in self._ended)

    # Notes.

    async def note_issued(self, digest: str, note: TicketNote) -> None:
        """Records that a ticket has been issued, for any process to find. Raises Refused."""
        try:
            await self._state.widest.put(ISSUED, note.client, {digest: msgspec.msgpack.encode(note)})
        except StoreError:
            raise store_is_down() from None

    async def find(self, digest: str) -> TicketNote | None:
        """Returns the latest note about a ticket, or None if the ticket is unknown or over. Raises Refused."""
        if answer := self._answers.get(digest):
            return answer.note
        state = self._state
        try:
            note = await state.find_note(OWNERS, [digest])
            # The ticket may be redeemed between our two lookups. Its OWNERS note is written before its ISSUED note is
            # removed, so a second look at OWNERS is enough.
            note = note or (await state.widest.get(ISSUED, [digest]))[0] or await state.find_note(OWNERS, [digest])
        except StoreError:
            raise store_is_down() from None
        return _decode_note(note) if note else None

    def own(self, digest: str, note: TicketNote, client: Client | None, call: VendorCall) -> KeptAnswer:
        """Makes this process the owner of the answer to a ticket that it has just taken."""
        state = self._state
        note = msgspec.structs.replace(note, owner=state.peers.address)
        share = Share(self._memory)
        share.belongs_to(client)
        if not self._answers:
            self._renew_at = self._timers.now() + RENEW_S
            self._store_mishaps = state.store_mishaps
            self._timers.set_alarm(self, self._timers.now() + (STORE_CHECK_S if state.in_store else RENEW_S))
        answer = self._answers[digest] = KeptAnswer(self, digest, note, call, share, self._timers)
        state.expect_questions()
        state.start(self._publish(digest, note))
        return answer

    async def _publish(self, digest: str, note: TicketNote) -> None:
        await self._state.put_notes(OWNERS, note.client, {digest: msgspec.msgpack.encode(note)})
        await self._state.widest.release(ISSUED, [digest])

    def on_alarm(self, now: float) -> None:
        state = self._state
        self._timers.set_alarm(self, now + (STORE_CHECK_S if state.in_store else RENEW_S))
        if now >= self._renew_at:
            self._renew_at = now + RENEW_S
            state.start(state.renew_notes(OWNERS, list(self._answers)))
        if self._store_mishaps != state.store_mishaps and not state.is_store_down:
            self._store_mishaps = state.store_mishaps
            state.start(self._publish_missing())

    async def _publish_missing(self) -> None:
        """Writes again any notes that the store has lost. Other instances need them to read or stop an answer."""
        store = self._state.widest
        digests = list(self._answers)
        missing: defaultdict[str, dict[str, bytes]] = defaultdict(dict)  # By client.
        for digest, found in zip(digests, await store.get(OWNERS, digests), strict=True):
            if found is None and (answer := self._answers.get(digest)):
                missing[answer.note.client][digest] = msgspec.msgpack.encode(answer.note)
        for client, notes in missing.items():
            await store.put(OWNERS, client, notes)

    async def _release_expired(self) -> None:
        digests, self._expired = self._expired, []
        if self._largest_size - self._size >= RETURN_STEP_BYTES:
            self._largest_size = self._size
            return_free_memory()
        await self._state.release_notes(OWNERS, digests)

    # What an answer reports.

    def on_growth(self, answer: KeptAnswer, size: int) -> None:
        """Counts more of an answer's log. If there is no room, the client that holds most loses its oldest log."""
        client = answer.note.client
        if answer not in self._holding.get(client, ()):
            size += ANSWER_OVERHEAD_BYTES
        while self._size + size > self._memory.limit * MEMORY_PART or not _try_to_take(answer.share, size):
            oldest = self._oldest_of_largest_client() or answer
            oldest.share.drop()
            if oldest is answer:
                return
        holding = self._holding[client]
        holding[answer] = holding.get(answer, 0) + size
        self._client_sizes[client] += size
        self._size += size
        self._largest_size = max(self._largest_size, self._size)

    def _oldest_of_largest_client(self) -> KeptAnswer | None:
        for client, _ in self._client_sizes.most_common(1):
            return next(iter(self._holding[client]))
        return None

    def on_log_forgotten(self, answer: KeptAnswer) -> None:
        client = answer.note.client
        holding = self._holding[client]
        size = holding.pop(answer, 0)
        self._size -= size
        self._client_sizes[client] -= size
        if not holding:
            del self._holding[client], self._client_sizes[client]

    def on_ended(self, answer: KeptAnswer) -> None:
        self._ended[answer] = None
        if len(self._ended) > MAX_ENDED_ANSWERS:
            self.on_expired(next(iter(self._ended)))

    def on_expired(self, answer: KeptAnswer) -> None:
        del self._answers[answer.digest], self._ended[answer]
        self._timers.clear_alarm(answer)
        answer.share.close()
        self.on_log_forgotten(answer)
        if not self._expired:
            self._state.start(self._release_expired())
        self._expired.append(answer.digest)
        if not self._answers:
            self._timers.clear_alarm(self)
            # The dicts are empty already, but only `clear` frees the large tables that a rush of answers leaves behind.
            self._answers.clear()
            self._ended.clear()

    # Questions.

    async def ask(self, note: TicketNote, digest: str, verb: str, *arguments: Any) -> Any:
        """Asks an answer's owner, which may be this process. Raises Refused or AnswerGone.

        Every question can be repeated without harm.
        """
        question = (digest, verb, *arguments)
        is_own = note.owner == self._state.peers.address
        code, result = await (self._reply(question) if is_own else self._ask_peer(note.owner, question))
        if code == Code.NOT_FOUND:
            raise AnswerGone
        if code is not None:
            raise Refused(Code(code), result)
        return result

    async def _ask_peer(self, owner: str, question: tuple[Any, ...]) -> Any:
        state = self._state
        first_failed_at = None
        while True:
            try:
                return await state.peers.ask(owner, (TOPIC, *question), REPLY_TIMEOUT_S)
            except (PeerGone, TimeoutError):
                refusal = Refused(Code.TRUNCATED, "the process that had this answer has ended, or does not reply")
            except StoreError:
                refusal = store_is_down()
            if state.is_store_down and not state.peers.is_in_this_instance(owner):
                raise store_is_down()
            first_failed_at = first_failed_at or time.monotonic()
            if time.monotonic() - first_failed_at >= RETRY_FOR_S:
                raise refusal
            await asyncio.sleep(RETRY_EVERY_S)

    async def _reply(self, question: Any) -> tuple[str | None, Any]:
        """Returns None and the result, or an error's code and message."""
        digest, verb, *arguments = question
        answer = self._answers.get(digest)
        if answer is None:
            return Code.NOT_FOUND.value, ""
        try:
            return None, await _do(answer, verb, arguments)
        except Refused as refusal:
            return refusal.failure.code.value, refusal.failure.message


async def _do(answer: KeptAnswer, verb: str, arguments: list[Any]) -> Any:
    match verb:
        case "begin":
            return tuple(answer.begin_remote(*arguments))
        case "read":
            return tuple(await answer.read_remote(*arguments))
        case "stay":
            return answer.stay_remote(*arguments)
        case "leave":
            return answer.leave_remote(*arguments)
        case "stop":
            return answer.stop()
        case "transcript":
            return await answer.transcript()
    raise Refused(Code.INTERNAL, f"the process that has this answer does not know the question {verb!r}")


def _try_to_take(share: Share, size: int) -> bool:
    try:
        share.take(size)
    except Refused:
        return False
    return True
