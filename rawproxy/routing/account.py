"""Identifies the vendor account that holds a stored response, by names that last across reloads and restarts."""

import functools
import hashlib
from collections.abc import Iterable, Iterator

from msgspec import Struct

from rawproxy.config.schema import Target
from rawproxy.routing.fleet import Fleet
from rawproxy.routing.lease import Selection


class Account(Struct, frozen=True, array_like=True):
    """One key at one replica. The fields are stored by position, so add new ones only at the end."""

    target: str  # The target's `label`.
    provider: str
    replica: str
    key_digest: str

    @classmethod
    def of(cls, selection: Selection) -> "Account":
        target = selection.target
        return cls(target.label, target.provider.name, selection.replica, _digest(selection.key))

    def find_among(self, fleet: Fleet, targets: Iterable[Target], model: str) -> Selection | None:
        """Returns a selection that reaches this account, or None if its provider, replica or key is gone.

        The selection uses the same target if that is among `targets`, or else another target of the same provider.
        """
        own = [target for target in targets if target.provider.name == self.provider]
        own.sort(key=lambda target: target.label != self.target)
        for selection in each_account(fleet, own[:1], model):
            if selection.replica == self.replica and _digest(selection.key) == self.key_digest:
                return selection
        return None


def each_account(fleet: Fleet, targets: Iterable[Target], model: str) -> Iterator[Selection]:
    """Yields a selection for each replica and key of these targets."""
    for target in targets:
        for replica in fleet.replica_names(target.provider):
            for key in target.provider.keys or ("",):
                yield Selection(target, target.model_for(model), key, replica)


@functools.lru_cache(maxsize=1024)
def _digest(key: str) -> str:
    """Returns a short hash that is stored in place of a key. It need only tell one provider's keys apart."""
    return hashlib.sha256(key.encode()).hexdigest()[:12]
