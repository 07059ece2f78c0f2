"""What the other processes were doing at our last round with the store."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct, field

from rawproxy.quota.names import SEPARATOR, Key
from rawproxy.quota.store.base import PROCESS_SUFFIX_CHARS, Activity, Presence

# A process lists this name in its presence to tell the others that its config has a `rate`.
KEEPS_RATES = SEPARATOR + "keeps rates"

_read_activity = msgspec.json.Decoder(Activity).decode


class Peer(Struct):
    """Another process. Its presence may hold thousands of names, so each is decoded only when it is needed."""

    presence: Presence
    decoded: dict[str, Activity] = field(default_factory=dict)

    def activity(self, name: str) -> Activity:
        """Returns the activity of a name that is in the presence."""
        if name not in self.decoded:
            try:
                self.decoded[name] = _read_activity(self.presence.clients[name])
            except msgspec.ValidationError:
                self.decoded[name] = Activity()  # A damaged entry must not fail the request that happened to read it.
        return self.decoded[name]


class Others(Struct):
    at: float = 0
    everyone: list[Peer] = field(default_factory=list)
    instances: list[Peer] = field(default_factory=list)  # Those that are not workers of this instance.
    clients: set[str] = field(default_factory=set)  # The clients that any of them names.
    instances_with_rates: int = 0

    def recent(self, peers: list[Peer], name: str, now: float) -> list[Activity]:
        """Returns a name's activity at each peer, leaving out peers that are so long silent that they may have died."""
        if not peers or not Presence.is_recent(self.at, now):
            return []
        return [
            peer.activity(name)
            for peer in peers
            if name in peer.presence.clients and Presence.is_recent(peer.presence.at, self.at)
        ]


def sort_presences(presences: Mapping[str, Presence], now: float, instance: str) -> Others:
    """Divides the other processes into our own workers and those of other instances.

    `presences` is keyed by process id, and our own workers' ids start with `instance`.
    """
    others = Others(now)
    with_rates = set()
    for process, presence in presences.items():
        peer = Peer(presence)
        others.everyone.append(peer)
        others.clients.update([name for name in presence.clients if SEPARATOR not in name])
        if not process.startswith(instance):
            others.instances.append(peer)
            if Presence.is_recent(presence.at, now) and KEEPS_RATES in presence.clients:
                with_rates.add(process[:-PROCESS_SUFFIX_CHARS])
    others.instances_with_rates = len(with_rates)
    return others


def counts_at(peers: list[Peer], key: Key) -> dict[int, int]:
    """Adds up a name's REQUESTS or TOKENS for each second."""
    name, unit = key
    counts: dict[int, int] = {}
    for peer in peers:
        if name in peer.presence.clients:
            for second, count in getattr(peer.activity(name), unit).items():
                counts[second] = counts.get(second, 0) + count
    return counts
