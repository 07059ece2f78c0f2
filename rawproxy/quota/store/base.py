"""What every store does, and the values that pass through one.

The field names of `Activity` and `Presence` are part of the stored formats (docs/quotas.md): add to them, and never
rename one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import Enum
from typing import Any, Protocol

from msgspec import Raw, Struct, field

from rawproxy.quota.accounts import Account, AccountKey
from rawproxy.quota.spent import Spent
from rawproxy.quota.store.shelves import Shelves

KEEP_DAYS = 400  # How long the history is kept.
PROCESS_PREFIX = "v2-"  # Every process's id starts with this. In a store, an id without it is one of release 0.1.
PROCESS_SUFFIX_CHARS = 8  # A process's id is its instance's name, followed by this many random characters.
WINDOW_S = 60  # The length of the sliding window of a limit per minute.
SLOT_LIFETIME_S = 10  # A process that has been silent for this long is taken to have no streams.
PRESENCE_LIFETIME_S = 2 * WINDOW_S
TICKET_LIFETIME_S = 60
# A ticket that expires further ahead than this was made before the clock was set back, and is void.
TICKET_HORIZON_S = 2 * TICKET_LIFETIME_S


MAX_USERS = 10_000  # How many of a client's users are told apart in one day.
OTHER_USERS = "(others)"  # The name under which a day's users beyond MAX_USERS are counted together.
NOBODY = ""  # The user of a request that names none.


class StoreError(Exception):
    """A store has failed. The message is safe to log: it holds no password and no prompt."""


class Activity(Struct, omit_defaults=True, gc=False):
    """What one client or user is doing now, or what is being sent with one key of a vendor."""

    streams: int = 0
    requests: dict[int, int] = field(default_factory=dict)  # How many began in each second of Unix time.
    reserved_tokens: int = 0
    reserved_cost: int = 0
    tokens: dict[int, int] = field(default_factory=dict)  # How many were counted in each second.


class Presence(Struct):
    """What one process's clients were doing at a moment."""

    at: float
    # Each name's Activity, as JSON. Encoding or decoding those of 10,000 users in every round would hold up the loop.
    clients: dict[str, Raw]

    @staticmethod
    def is_recent(at: float, now: float) -> bool:
        """Whether a presence that was written at `at` is recent enough for its streams and reservations to count.

        A presence from far in the future does not count either. Otherwise, after the clock was set back, a dead
        process's streams would go on counting against their clients.
        """
        return abs(now - at) < SLOT_LIFETIME_S


# A row of the history holds a client, a target, requests, input tokens, output tokens, unpriced requests, estimated
# requests, microdollars and picodollars.
Row = tuple[Any, ...]
Sums = dict[tuple[str, str], list[Row]]  # The key is a view and a period.


class Write(Struct):
    """A new revision of an account, with the rows that it adds to the history.

    The store writes both or neither. It writes neither unless the stored account's revision is still `replaces`.
    """

    day: str
    process: str
    replaces: int
    account: Account
    sums: Sums


def add_rows(rows: Iterable[Row]) -> list[Row]:
    """Adds up the rows of each client and target. Summing columns is several times quicker than adding row by row."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[:2]].append(row[2:])
    return [(*names, *map(sum, zip(*group, strict=True))) for names, group in groups.items()]


def v1_spent(requests: int, input_tokens: int, output_tokens: int) -> Spent:
    """Converts counts that release 0.1 stored. It knew no prices, so all of its requests are unpriced."""
    return Spent(requests, input_tokens, output_tokens, unpriced_requests=requests)


class UserBatch(Struct):
    """What one process has charged to users since its last batch."""

    process: str
    number: int  # It rises with each of the process's batches.
    at: float
    rows: list[Row]  # A day, a client, a user and a target, and then the counts.


class UserCounts(Protocol):
    """The part of a store that holds what each user spent. Each method may raise StoreError.

    It has each user's total for every day and month. A write gives the totals that it changes a higher version.
    """

    def add(self, batch: UserBatch) -> tuple[int, int]:
        """Adds a batch, unless it was added before. Returns the store's newest version before and after the call.

        A day's users after the first MAX_USERS are counted as OTHER_USERS.
        """

    def write_back(self, rows: Sequence[Row], at: float) -> None:
        """Restores lost totals: each row replaces the stored total if that has fewer requests.

        A row holds a period, a client, a user and the counts.
        """

    def changed(self, period: str, since: int) -> tuple[int, list[Row]]:
        """Returns a period's newest version, and the client, user and counts of each total newer than `since`."""

    def history(self, periods: Sequence[str], by_target: bool) -> list[Row]:
        """Returns a client, user, target and counts in each row, added up over the periods.

        Targets are only kept by day. Without `by_target`, the target is empty and a period may also be a month.
        """


class Counts(Protocol):
    """The part of a store that holds what was spent. Each method may raise StoreError."""

    @property
    def users(self) -> UserCounts: ...

    def has_changed(self) -> bool:
        """Returns whether another process may have changed the store since the last call."""

    def revisions(self, month: str) -> dict[AccountKey, int]:
        """Returns the revision of each account of this month."""

    def accounts(self, keys: Sequence[AccountKey]) -> dict[AccountKey, Account]:
        """Returns those of these accounts that exist."""

    def write(self, write: Write) -> bool:
        """Stores a revision of an account. Returns False if the stored revision is no longer `write.replaces`."""

    def history(self, view: str, periods: Sequence[str]) -> list[Row]:
        """Returns one row for each client and target, added up over the periods."""

    def exchange_presence(self, process: str, presence: Presence) -> dict[str, Presence]:
        """Stores this process's presence, and returns that of each other process."""

    def keep_accounts(self, months: Collection[str]) -> None:
        """Keeps these months' accounts from expiring while a process has copies of them. Call this once a day.

        The process would write an expired account back, and the history, which lasts longer, would count it twice.
        """

    def prune(self, today: str) -> None:
        """Deletes what is too old to keep."""

    # Only the migration from release 0.1 uses the next two methods.

    def v1_days(self, today: str) -> list[str]:
        """Returns the days for which there are counts in the format of release 0.1."""

    def v1_spending(self, day: str, skipped: Collection[str]) -> dict[str, dict[str, Spent]]:
        """Returns a day's counts in release 0.1's format, by process and client, without the `skipped` processes."""


class Ticket(Struct, frozen=True):
    client: str  # It is empty where the gateway has no clients.
    expires_at: float
    headers: dict[str, str]  # What the GET needs to know of the POST, such as its trace.
    body: bytes

    @property
    def size(self) -> int:
        return len(self.body) + sum(map(len, self.headers.values()))

    def is_good(self, now: float) -> bool:
        return now < self.expires_at <= now + TICKET_HORIZON_S


class Room(Struct, frozen=True):
    """A limit on unused tickets: how many there may be, and how many bytes they may hold together."""

    tickets: int
    size: int

    def takes(self, ticket: Ticket, held: int, held_size: int) -> bool:
        return held < self.tickets and held_size + ticket.size <= self.size


class Put(Enum):
    KEPT = "kept"
    CLIENT_FULL = "client full"
    STORE_FULL = "store full"


class Store(Protocol):
    """What every store does. Each method may raise StoreError. Counts and tickets each use their own thread."""

    @property
    def counts(self) -> Counts | None:
        """The shared counts, or None for the store in memory, whose one process has nobody to share them with."""

    @property
    def shelves(self) -> Shelves | None:
        """The shared shelves, or None for the store in memory, in which case the instance uses its own."""

    def put_ticket(self, digest: str, ticket: Ticket, now: float, for_client: Room, for_all: Room) -> Put: ...

    def take_ticket(self, digest: str) -> Ticket | None:
        """Removes and returns a ticket, which may have expired. Of all who ask, in any process, only one gets it."""

    def drop_tickets(self, client: str) -> None: ...

    def expire_tickets(self, now: float) -> None: ...

    def close(self) -> None: ...
