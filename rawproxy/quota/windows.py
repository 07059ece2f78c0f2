"""All of one process's sliding windows. Each is made when it is first needed, and dropped once it is empty."""

import itertools
from collections import OrderedDict

from rawproxy.quota.names import Key, is_client, is_rate
from rawproxy.quota.others import Others, counts_at
from rawproxy.quota.shared_windows import SharedWindows
from rawproxy.quota.store.base import WINDOW_S
from rawproxy.quota.window import Window

# A request reaches the vendor a little after we count it, and we count in whole seconds. So the window of a `rate` is
# longer than the vendor's, or we would send a request just before the vendor had forgotten an earlier one.
RATE_WINDOW_S = WINDOW_S + 2
# There may be a window for each of 10,000 users, which is too many to tidy at once. So each round with the store tidies
# the windows that were used since the last round, and only this many idle ones.
IDLE_WINDOWS_PER_ROUND = 250


class Windows(dict[Key, Window]):
    """`windows[name, unit]` is that name's window. Do not keep it, since an empty window is dropped.

    The dict itself holds only the windows that were used since the last round began.
    """

    def __init__(self, shared: SharedWindows | None) -> None:
        self._shared = shared
        self._all: OrderedDict[Key, Window] = OrderedDict()  # The window that was tidied longest ago is first.
        self._of_clients: set[Key] = set()
        self._others = Others()

    def __missing__(self, key: Key) -> Window:
        window = self._all.get(key)
        if window is None:
            name, _ = key
            window = self._all[key] = Window(key, RATE_WINDOW_S if is_rate(name) else WINDOW_S, self._shared)
            if is_client(name):
                self._of_clients.add(key)
        self._tell_of_others(window)
        self[key] = window
        return window

    def _tell_of_others(self, window: Window) -> None:
        peers = self._others.everyone if window.is_crowded_out else self._others.instances
        window.set_elsewhere(counts_at(peers, window.key))

    def own_counts(self, key: Key) -> dict[int, int]:
        """Returns this process's count for each second, without making a window."""
        return self._all[key].own if key in self._all else {}

    def clients(self) -> set[str]:
        return {name for name, _ in self._of_clients}

    def set_others(self, others: Others) -> None:
        """Takes in the other processes' latest counts. An idle window gets them when it is next used."""
        self._others = others
        for window in self.values():
            self._tell_of_others(window)

    def tidy(self, now: float) -> set[str]:
        """Drops expired counts and empty windows, and returns the names whose counts changed since the last call.

        An expired count in a window that is not tidied does no harm, since readers skip old seconds.
        """
        changed = set()
        for key, window in (dict(itertools.islice(self._all.items(), IDLE_WINDOWS_PER_ROUND)) | self).items():
            if window.forget_old(now) or key in self:
                changed.add(key[0])
            if window.own:
                self._all.move_to_end(key)
            else:
                del self._all[key]
                self._of_clients.discard(key)
        self.clear()
        return changed
