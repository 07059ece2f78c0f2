"""The store of a lone process. It keeps only tickets, since there is no other process to share counts with."""

from collections import Counter

from rawproxy.quota.store.base import Put, Room, Ticket


class MemoryStore:
    counts = None
    shelves = None

    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}  # The oldest is first.
        self._held: Counter[str] = Counter()  # How many tickets each client has.
        self._sizes: Counter[str] = Counter()

    def put_ticket(self, digest: str, ticket: Ticket, now: float, for_client: Room, for_all: Room) -> Put:
        self.expire_tickets(now)
        if not for_client.takes(ticket, self._held[ticket.client], self._sizes[ticket.client]):
            return Put.CLIENT_FULL
        if not for_all.takes(ticket, len(self._tickets), self._sizes.total()):
            return Put.STORE_FULL
        self._tickets[digest] = ticket
        self._held[ticket.client] += 1
        self._sizes[ticket.client] += ticket.size
        return Put.KEPT

    def take_ticket(self, digest: str) -> Ticket | None:
        ticket = self._tickets.pop(digest, None)
        if ticket is not None:
            self._held[ticket.client] -= 1
            self._sizes[ticket.client] -= ticket.size
        return ticket

    def drop_tickets(self, client: str) -> None:
        for digest in [digest for digest, ticket in self._tickets.items() if ticket.client == client]:
            self.take_ticket(digest)

    def expire_tickets(self, now: float) -> None:
        while self._tickets:
            digest, oldest = next(iter(self._tickets.items()))
            if oldest.is_good(now):
                return
            self.take_ticket(digest)

    def close(self) -> None:
        pass
