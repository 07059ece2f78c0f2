"""One attempt's choice of target, replica and key, and its hold on them until it ends."""

from msgspec import Struct

from rawproxy.config.schema import ProviderDialect, Target
from rawproxy.llm.errors.failure import Failure
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.health import KEY_COOLDOWN_S, REPLICA_FAULTS, KeyUse, ReplicaHealth
from rawproxy.routing.slots import Slot, slot_at


class Selection(Struct, frozen=True, gc=False):
    """Where one attempt goes."""

    target: Target
    model: str
    key: str  # The key is empty if the provider needs none.
    replica: str = ""  # The name is empty if the provider has no replicas.

    @property
    def name(self) -> str:
        """The provider and model, as the client sees them in X-Rawproxy-Target and in errors."""
        return f"{self.target.provider.name}/{self.model}"

    @property
    def key_use(self) -> KeyUse:
        return self.target.provider.name, self.key, self.model, self.replica

    def dialect(self, name: str) -> ProviderDialect:
        return self.target.provider.dialect_at(self.replica, name)


class Lease:
    """An attempt's hold on a replica. It counts as an open stream, and has a slot if there is a limit.

    It must be closed. Closing it twice does no harm.
    """

    __slots__ = ("_conversation", "_fleet", "_open", "_opened_at", "_slot", "replica", "selection")

    def __init__(
        self,
        fleet: Fleet,
        selection: Selection,
        replica: ReplicaHealth,
        slot: Slot | None,
        conversation: int | None,
        now: float,
    ) -> None:
        self.selection = selection
        self.replica = replica
        self._fleet = fleet
        self._slot = slot
        self._conversation = conversation
        self._opened_at = now
        self._open = True
        replica.last_selection = next(fleet.selections)
        replica.opened(self, conversation, now)
        if slot is None:
            fleet.without_slots.add(self)

    def take_slot_if_limited(self) -> None:
        """Counts this running stream against a `max_streams` that a reload has just given its provider."""
        provider = self.selection.target.provider
        slot = slot_at(provider, self.selection.replica)
        if self._fleet.max_streams(provider) and self._fleet.slots.take_regardless(slot):
            self._slot = slot
            self._fleet.without_slots.remove(self)

    def answered(self, now: float) -> None:
        """Reports the attempt's first output."""
        keys = self._fleet.keys
        if keys.cooldowns or keys.dead:
            keys.answered(self.selection.key_use, now)
        self.replica.answered(now - self._opened_at, now)

    def succeeded(self) -> None:
        self.replica.failures = 0
        self.close()

    def failed(self, failure: Failure, now: float) -> None:
        if failure.code in KEY_COOLDOWN_S and failure.cools_key:
            self._fleet.keys.refused(self.selection.key_use, failure, now)
        elif failure.code in REPLICA_FAULTS and failure.cools_target:
            self.replica.failed(now)
        self.close()

    def abandoned(self, now: float) -> None:
        """Reports that the client left or a hedge won.

        After a long silence, that counts against a replica. A target with no replicas is judged by our timeouts alone.
        """
        if not self._open:
            return
        if self.selection.replica:
            self.replica.abandoned(self, now)
        self.close()

    def close(self) -> None:
        if self._open:
            self._open = False
            self.replica.closed(self, self._conversation)
            if self._slot is None:
                self._fleet.without_slots.remove(self)
            else:
                self._fleet.slots.give_back(self._slot)
