"""One attempt's choice of target, replica and key, and its hold on them until it ends."""

from msgspec import Struct

from rawproxy.config.schema import ProviderDialect, Target
from rawproxy.llm.errors.failure import Failure
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.health import KEY_COOLDOWN_S, REPLICA_FAULTS, KeyUse, ReplicaHealth


class Selection(Struct, frozen=True):
    target: Target
    model: str
    key: str  # empty where the provider needs none
    replica: str = ""  # empty where the provider has none

    @property
    def name(self) -> str:
        """As the client is told it."""
        return f"{self.target.provider.name}/{self.model}"

    @property
    def key_use(self) -> KeyUse:
        return self.target.provider.name, self.key, self.model, self.replica

    def dialect(self, name: str) -> ProviderDialect:
        return self.target.provider.dialect_at(self.replica, name)


class Lease:
    """Counts as an open stream, and holds a slot if there is a limit. It must be closed, and may be twice."""

    __slots__ = ("_conversation", "_fleet", "_open", "_opened_at", "replica", "selection")

    def __init__(
        self, fleet: Fleet, selection: Selection, replica: ReplicaHealth, conversation: int | None, now: float
    ) -> None:
        self.selection = selection
        self.replica = replica
        self._fleet = fleet
        self._conversation = conversation
        self._opened_at = now
        self._open = True
        replica.last_selection = next(fleet.selections)
        replica.opened(self, conversation, now)

    def answered(self, now: float) -> None:
        """Its first output has come."""
        self._fleet.keys.answered(self.selection.key_use, now)
        self.replica.answered(now - self._opened_at, now)

    def succeeded(self) -> None:
        self.replica.failures = 0
        self.close()

    def failed(self, failure: Failure, now: float) -> None:
        if failure.code in KEY_COOLDOWN_S:
            self._fleet.keys.refused(self.selection.key_use, failure, now)
        elif failure.code in REPLICA_FAULTS:
            self.replica.failed(now)
        self.close()

    def abandoned(self, now: float) -> None:
        """The client left, or a hedge won. A target with no replicas is judged by our own timeouts alone."""
        if self._open and self.selection.replica:
            self.replica.abandoned(self, now)
        self.close()

    def close(self) -> None:
        if self._open:
            self._open = False
            self.replica.closed(self, self._conversation)
            if self.replica.slots > self.replica.open_streams:
                self.replica.slots -= 1
                self._fleet.slots.give_back(self.selection.target.provider.name, self.selection.replica)
