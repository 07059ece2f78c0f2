"""Whether a client's quotas allow a request, and what the request is charged.

Every decision is made at once from memory: this process's own counts, plus the other processes' as the store last
gave them. Nothing here runs for a token.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from rawproxy.config.schema import Client, Target
from rawproxy.credentials.redactor import Redactor
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Usage
from rawproxy.llm.price import DOLLAR
from rawproxy.net.timers import Timers
from rawproxy.observe.record import Record
from rawproxy.quota.bill import Bill, TargetNames, note_bills
from rawproxy.quota.budgets import Budget, budgets
from rawproxy.quota.instance import Instance
from rawproxy.quota.spent import NO_TARGET, NOTHING, Spent, day_of, end_of, month_of
from rawproxy.quota.status import Spending
from rawproxy.quota.store.base import Store
from rawproxy.quota.tally import Tally

RETRY_S = 1  # nobody knows when a running request will end
MAX_RESERVED_OUTPUT = 4096  # tokens; few answers are longer, and agents ask for ten times that
MAX_RESERVED_COST = 1000 * DOLLAR  # so that their sum fits 64 bits
ANONYMOUS = Client("", ())


@dataclass(slots=True, eq=False)
class Reservation:
    """What one attempt is expected to spend."""

    target: Target
    model: str
    tokens: int = 0
    cost: int = 0


@dataclass(slots=True)
class Admission:
    """What one exchange holds of its client's quota, and what it has been billed."""

    client: Client
    second: int | None  # in which its request was counted
    stream: bool  # it holds a slot
    reservations: list[Reservation] = field(default_factory=list)
    bills: list[Bill] = field(default_factory=list)


class Ledger:
    def __init__(
        self,
        timers: Timers,
        store: Store,
        wall_clock: Callable[[], float],
        redactor: Redactor,
        instance: Instance | None,
    ) -> None:
        self.now = wall_clock
        self._instance = instance or Instance()
        self.tally = Tally(timers, store, wall_clock, self._instance)
        self._activities = self.tally.activities
        self._names = TargetNames(redactor.hide)

    @property
    def store_up(self) -> bool:
        return self.tally.store_up

    async def close(self) -> None:
        await self.tally.close()

    # Exchanges.

    def admit(self, client: Client | None, *, request: bool = True, stream: bool = True) -> Admission:
        """Counts a request and takes a stream's slot, or raises Refused and costs nothing.

        Call it just before the upstream is, and `release` however the exchange ends. A ticket's POST is only a
        `request`, and its GET only a `stream`.
        """
        if client is None:
            return Admission(ANONYMOUS, None, False)
        now = self.now()
        self._check(client, now, request)
        activity, second = self._activities.own[client.name], int(now)
        activity.streams += stream
        if request:
            activity.requests[second] = activity.requests.get(second, 0) + 1
            self.tally.charge(day_of(now), client.name, NO_TARGET, Spent(requests=1))
        return Admission(client, second if request else None, stream)

    def check(self, client: Client | None) -> None:
        """Raises Refused if `admit` would."""
        if client is not None:
            self._check(client, self.now(), True)

    def refund(self, admission: Admission | None) -> None:
        """Takes back the request of an exchange that was admitted, and then refused with no upstream called."""
        if admission is not None and (second := admission.second) is not None:
            admission.second = None
            self.tally.charge(day_of(second), admission.client.name, NO_TARGET, Spent(requests=-1))
            if second in (requests := self._activities.own[admission.client.name].requests):
                requests[second] -= 1

    def release(self, admission: Admission, record: Record) -> None:
        """Frees all that it holds, and writes in the record what it was billed."""
        name = admission.client.name
        if admission.stream:
            self._activities.own[name].streams -= 1
        for reservation in list(admission.reservations):
            self.free(admission, reservation)
        if not admission.bills:
            return
        note_bills(record, admission.bills)
        # It counts as one request, on the day of its admission, under the last target that billed for it.
        day = day_of(admission.second or self.now())
        if admission.client is not ANONYMOUS:
            self.tally.charge(day, name, NO_TARGET, Spent(requests=-1))
        unpriced = any(bill.cost is None for bill in admission.bills)
        request = Spent(1, unpriced_requests=int(unpriced), estimated_requests=int(record.cost_estimated))
        self.tally.charge(day, name, admission.bills[-1].target, request)

    # Attempts.

    def reserve(self, admission: Admission, target: Target, model: str, expected: Usage) -> Reservation:
        """Call it before an attempt is sent, and `free` when that ends. Raises Refused, to skip this target."""
        client, now = admission.client, self.now()
        reservation = Reservation(target, model)
        limits = [budget for budget in budgets(client.quota) if budget.counts_running]
        if not limits:
            return reservation
        _refuse_if_any(client, self._budgets_spent(client, limits, now))  # it may have queued since its admission
        expected = Usage(expected.input, min(expected.output, MAX_RESERVED_OUTPUT))
        reservation.tokens = expected.input + expected.output
        if client.quota.limits_cost:
            price = target.provider.prices.cost(model, expected, now)
            if price is None:
                message = f"{target.label}: this model has no price, and client {client.name!r} has a quota of cost"
                raise Refused(Code.FORBIDDEN, f"{message}; set its `price` under the provider's `models`")
            reservation.cost = min(price.amount, MAX_RESERVED_COST)
        # Taken first and judged after, so that two workers cannot both take the last room.
        admission.reservations.append(reservation)
        self._hold(client, reservation, 1)
        if full := self._without_room(client, limits, reservation, now):
            self.free(admission, reservation)
            message = f"client {client.name!r} has running requests that may use up its {full}; retry in a second"
            raise Refused(Code.CLIENT_LIMIT, message, retry_after_s=RETRY_S)
        return reservation

    def charge(self, admission: Admission, reservation: Reservation, usage: Usage, estimated: bool) -> Bill:
        """For what the vendor will bill."""
        now, target, model = self.now(), reservation.target, reservation.model
        name = self._names.of(target, model, confirmed=not estimated)
        bill = Bill.priced(name, usage, estimated, target.provider.prices.cost(model, usage, now))
        admission.bills.append(bill)
        self.tally.charge(day_of(now), admission.client.name, name, bill.spent)
        return bill

    def _without_room(self, client: Client, limits: list[Budget], own: Reservation, now: float) -> Budget | None:
        """A lone request always has room, or the end of a budget could never be spent."""
        tokens, cost = self._activities.reserved(client.name, now)
        table, ours = self._instance.table, self._activities.own[client.name]
        reserved = Spent(
            input_tokens=tokens - ours.reserved_tokens + table.total(("reserved tokens", client.name)),
            cost=cost - ours.reserved_cost + table.total(("reserved cost", client.name)),
        )
        if reserved.tokens == own.tokens:
            return None
        return next((each for each in limits if each.used(self._spent(client, each, now) + reserved) > each.most), None)

    def _hold(self, client: Client, reservation: Reservation, sign: int) -> None:
        activity = self._activities.own[client.name]
        activity.reserved_tokens += sign * reservation.tokens
        activity.reserved_cost += sign * reservation.cost
        self._instance.table.add(("reserved tokens", client.name), sign * reservation.tokens)
        self._instance.table.add(("reserved cost", client.name), sign * reservation.cost)

    def free(self, admission: Admission, reservation: Reservation) -> None:
        if reservation in admission.reservations:
            admission.reservations.remove(reservation)
            self._hold(admission.client, reservation, -1)

    # Quotas, over all processes.

    def _check(self, client: Client, now: float, request: bool) -> None:
        _refuse_if_any(client, self._limits_reached(client, now, request))

    def _limits_reached(self, client: Client, now: float, request: bool) -> Iterator[tuple[float, str]]:
        """Each with the time until it lifts."""
        name, quota = client.name, client.quota
        if quota.streams is not None and self._activities.streams(name, now) >= quota.streams:
            yield RETRY_S, f"quota.streams of {quota.streams}"
        yield from self._budgets_spent(client, budgets(quota), now)
        per_minute = quota.requests_per_minute if request else None
        if per_minute and (wait_s := self._activities.wait_for_room(name, per_minute, now)):
            yield wait_s, f"quota.requests_per_minute of {per_minute}"

    def _budgets_spent(self, client: Client, limits: Iterable[Budget], now: float) -> Iterator[tuple[float, str]]:
        for budget in limits:
            if budget.used(self._spent(client, budget, now)) >= budget.most:
                end = end_of(budget.period(day_of(now)))
                yield end.timestamp() - now, f"{budget}, which resets at {end:%Y-%m-%d %H:%M} UTC"

    def _spent(self, client: Client, budget: Budget, now: float) -> Spent:
        return self.tally.totals("client", budget.period(day_of(now))).get(client.name, NOTHING)

    def spending(self) -> Spending:
        now = self.now()
        day, totals = day_of(now), self.tally.totals
        periods = [totals(view, period) for view in ("client", "target") for period in (day, month_of(day))]
        return Spending(day, self._activities.summary(now), *periods)


def _refuse_if_any(client: Client, reached: Iterable[tuple[float, str]]) -> None:
    if longest := max(reached, default=None):
        wait_s, limit = longest
        raise Refused(Code.CLIENT_LIMIT, f"client {client.name!r} has reached its {limit}", retry_after_s=wait_s)
