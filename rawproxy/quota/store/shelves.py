"""Shelves: small tables of keys and values, each with a lifetime for its entries and a bound on their bytes.

They hold what must outlive a request: stored responses, the origins of relayed ones, and which process has a browser's
answer. This module has the interface and the version in memory. SQLite and Redis each have one that behaves the same.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

# About what an entry takes beside its value. Without it, many tiny entries would get round a shelf's bound.
ENTRY_OVERHEAD_BYTES = 320
# Entries that are written together get expiry times this far apart, so that the first of them is evicted first.
ORDER_STEP_S = 1e-5
SWEEP_S = 1.0  # Looking for expired entries takes time for each client, so it is done only this often.


class Shelf(Struct, frozen=True):
    name: str
    keep_s: float  # An entry lasts this long after its last use.
    max_bytes: int  # When the shelf holds more than this, the client with the most bytes loses its oldest entries.


class Shelves(Protocol):
    """The interface of a store's shelves. Each method may raise StoreError, and `now` is Unix time."""

    def put(self, shelf: Shelf, now: float, client: str, entries: Mapping[str, bytes]) -> None:
        """Stores entries, which count against this client. Each put of a key adds one to its number of holders."""

    def get(self, shelf: Shelf, now: float, keys: Sequence[str], renew: bool) -> list[bytes | None]:
        """Returns each key's value, or None where it has none. With `renew`, their lifetimes start again."""

    def renew(self, shelf: Shelf, now: float, keys: Sequence[str]) -> None:
        """Starts the lifetimes of these entries again, without reading them."""

    def release(self, shelf: Shelf, now: float, keys: Sequence[str]) -> int:
        """Takes one holder from each entry, and deletes those that have none left. Returns how many it deleted."""


@dataclass(slots=True)
class _Entry:
    client: str
    value: bytes
    expires_at: float
    holders: int

    @property
    def size(self) -> int:
        return len(self.value) + ENTRY_OVERHEAD_BYTES


class _MemoryShelf:
    def __init__(self) -> None:
        self.entries: dict[str, _Entry] = {}
        # The next two tables are keyed by client.
        self.keys_by_age: defaultdict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        self.sizes: Counter[str] = Counter()
        self.size = 0
        self.swept_at = 0.0

    def find(self, key: str, now: float) -> _Entry | None:
        entry = self.entries.get(key)
        return entry if entry is not None and entry.expires_at > now else None

    def add(self, key: str, entry: _Entry) -> None:
        self.entries[key] = entry
        self.keys_by_age[entry.client][key] = None
        self.sizes[entry.client] += entry.size
        self.size += entry.size

    def remove(self, key: str) -> None:
        entry = self.entries.pop(key)
        del self.keys_by_age[entry.client][key]
        self.sizes[entry.client] -= entry.size
        self.size -= entry.size
        if not self.keys_by_age[entry.client]:
            del self.keys_by_age[entry.client], self.sizes[entry.client]

    def oldest_of(self, client: str) -> str:
        return next(iter(self.keys_by_age[client]))

    def expire(self, now: float) -> None:
        self.swept_at = now
        for client in list(self.sizes):
            while client in self.sizes and self.entries[self.oldest_of(client)].expires_at <= now:
                self.remove(self.oldest_of(client))


class MemoryShelves:
    def __init__(self) -> None:
        self._shelves: defaultdict[str, _MemoryShelf] = defaultdict(_MemoryShelf)

    @property
    def size(self) -> int:
        """The bytes on all shelves together."""
        return sum(held.size for held in self._shelves.values())

    def put(self, shelf: Shelf, now: float, client: str, entries: Mapping[str, bytes]) -> None:
        held = self._shelves[shelf.name]
        if abs(now - held.swept_at) >= SWEEP_S:
            held.expire(now)
        for key, value in entries.items():
            earlier = held.find(key, now)
            holders = 1 + (earlier.holders if earlier else 0)
            if key in held.entries:
                held.remove(key)
            held.add(key, _Entry(client, value, now + shelf.keep_s, holders))
        while held.size > shelf.max_bytes:
            [(largest_client, _)] = held.sizes.most_common(1)
            held.remove(held.oldest_of(largest_client))

    def get(self, shelf: Shelf, now: float, keys: Sequence[str], renew: bool) -> list[bytes | None]:
        if renew:
            self.renew(shelf, now, keys)
        found = (self._shelves[shelf.name].find(key, now) for key in keys)
        return [entry.value if entry else None for entry in found]

    def renew(self, shelf: Shelf, now: float, keys: Sequence[str]) -> None:
        held = self._shelves[shelf.name]
        for key in keys:
            if entry := held.find(key, now):
                entry.expires_at = now + shelf.keep_s
                held.keys_by_age[entry.client].move_to_end(key)

    def release(self, shelf: Shelf, now: float, keys: Sequence[str]) -> int:
        held = self._shelves[shelf.name]
        deleted = 0
        for key in keys:
            if entry := held.find(key, now):
                entry.holders -= 1
                if not entry.holders:
                    held.remove(key)
                    deleted += 1
        return deleted

    def expire(self, now: float) -> None:
        for name, held in list(self._shelves.items()):
            held.expire(now)
            if not held.entries:
                del self._shelves[name]  # A dict never shrinks, so a rush would otherwise leave its table behind.
