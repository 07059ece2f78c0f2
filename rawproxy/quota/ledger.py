"""Admits requests against their quotas, and charges them.

An exchange is admitted once and released once. In between, each of its attempts reserves what it may spend, and is then
charged or freed. Every decision is made at once from memory, and nothing here runs for a token.
"""

from collections.abc import Callable

from msgspec.structs import replace

from rawproxy.config.schema import Client, Config, Rate
from rawproxy.credentials.redactor import Redactor
from rawproxy.llm.errors.failure import Code, Refused
from rawproxy.llm.events import Usage
from rawproxy.net.timers import Timers
from rawproxy.observe.record import Record
from rawproxy.quota import rates
from rawproxy.quota.accounts import LATE_DAYS
from rawproxy.quota.activity import COST, REQUESTS, TOKENS
from rawproxy.quota.admission import Admission, Reservation, TokenCount
from rawproxy.quota.bill import MAX_COST, MAX_TOKENS, Bill, Provisional, TargetNames, note_bills, spent_on
from rawproxy.quota.budgets import Payers
from rawproxy.quota.instance import Instance
from rawproxy.quota.progress import Progress
from rawproxy.quota.quotas import Quotas
from rawproxy.quota.spent import NO_TARGET, Spent, day_of, days_before
from rawproxy.quota.status import Spending, take_spending
from rawproxy.quota.store.base import NOBODY, WINDOW_S, Store
from rawproxy.quota.tally import Tally
from rawproxy.quota.users import clean_name

# A request that states no output limit reserves this many tokens, and this many more each time its output passes what
# it has reserved.
OUTPUT_STEP = 16_384
ANONYMOUS = Client("", ())

_ONE_REQUEST = Spent(requests=1)
_ONE_REQUEST_LESS = Spent(requests=-1)


class Ledger:
    def __init__(
        self,
        timers: Timers,
        config: Config,
        store: Store,
        wall_clock: Callable[[], float],
        redactor: Redactor,
        instance: Instance,
        wake_line: Callable[[str], None],
    ) -> None:
        """`wake_line` is called with a payer's name when the requests that wait for its budgets may find room."""
        self.now = wall_clock
        self.tally = Tally(timers, store, wall_clock, instance)
        self.progress = Progress(timers)
        self._activities = self.tally.activities
        self._users = self.tally.users
        self._payers = Payers()
        self._quotas = Quotas(self.tally)
        self._rates = rates.Rates(self._activities)
        self._table = instance.table
        self._hide = redactor.hide
        self._names = TargetNames(redactor.hide)
        self._wake_line = wake_line
        self._config = config
        self.configure(config)
        self.tally.start()

    def configure(self, config: Config) -> None:
        self._config = config
        self._rates.configure(config)
        self._users.is_in_use = any(client.users for client in config.clients.values())

    @property
    def store_up(self) -> bool:
        return self.tally.store_up

    def spending(self, client: str | None = None) -> Spending:
        """Returns what has been spent. With `client`, the other clients' present activity is left out, to save time."""
        self.progress.catch_up()
        return take_spending(self.tally, self.now(), client)

    async def close(self) -> None:
        self.progress.close()
        await self.tally.close()

    # Exchanges.

    def user_name(self, client: Client, written: str) -> str | None:
        """Returns the name that a client gave for its user, made safe to log and store, or None if it is empty."""
        if self._users.is_known(day_of(self.now()), client.name, written):
            return written or None  # A known name is already safe, and cleaning it again would be slow.
        return clean_name(written, self._hide) or None

    def check(self, client: Client | None) -> None:
        """Raises Refused if the client's own quota would keep `admit` from taking a request."""
        if client is not None:
            self._quotas.check(self._payers.of(client, None).payers, self.now(), counts_request=True)

    def admit(
        self, client: Client | None, user: str | None = None, *, request: bool = True, stream: bool = True
    ) -> Admission:
        """Counts a request and takes one of its client's `streams`, or raises Refused and counts nothing.

        Call this just before the upstream is called, and call `release` however the exchange ends. A ticket is admitted
        in two halves: its POST counts only as a `request`, and its GET only as a `stream`. `user` comes from
        `user_name`.
        """
        if client is None:
            return Admission(ANONYMOUS)
        now = self.now()
        is_new_user = False
        if client.users is None:
            user = None
        else:
            user = user or NOBODY
            day = day_of(now)
            if is_new_user := not self._users.is_known(day, client.name, user):
                user = self._users.name_to_charge(day, client.name, user)
        paying = self._payers.of(client, user)
        admission = Admission(client, user, None, stream, paying.with_budgets, paying.units)
        for name, most in paying.per_minute:
            admission.counts += ((TokenCount(self._activities, name, WINDOW_S), most),)
        if admission.counts:
            self.progress.catch_up()
        if paying.payers:
            self._quotas.check(paying.payers, now, request)
        if is_new_user and user is not None:
            # The user is added only after the quota check, so that a refused request does not count towards the day's
            # limit on users.
            self._users.add_user(day, client.name, user)
        if stream:
            self._activities.own_streams[client.name] += 1
        if request:
            admission.second = int(now)
            self._count_request(client, admission.second, _ONE_REQUEST)
        return admission

    def _count_request(self, client: Client, second: int, change: Spent) -> None:
        is_limited = client.quota.requests_per_minute is not None
        self._activities.window(client.name, REQUESTS).add(second, change.requests, shared=is_limited)
        self.tally.count(day_of(second), client.name, NO_TARGET, change)

    def count_input(self, admission: Admission, tokens: int) -> None:
        """Counts a request's estimated input against `tokens_per_minute`. Call this right after `admit`."""
        for count, _ in admission.counts:
            count.set(max(tokens, count.total), self.now())

    def refund(self, admission: Admission | None) -> None:
        """Takes back the request of an exchange that was admitted, and then refused with no upstream called."""
        if admission is not None and admission.second is not None:
            self._count_request(admission.client, admission.second, _ONE_REQUEST_LESS)
            admission.second = None

    def release(self, admission: Admission, record: Record) -> None:
        """Frees all that an exchange holds, and writes in the record what it was billed."""
        client = admission.client
        bills = admission.bills
        if admission.has_slot:
            self._activities.own_streams[client.name] -= 1
        while admission.reservations:
            self.free(admission, admission.reservations[-1])
        if admission.counts:
            self._correct_counts(admission)
        if not bills:
            if admission.user is not None and admission.second is not None:
                self._users.charge(day_of(admission.second), client.name, admission.user, NO_TARGET, _ONE_REQUEST)
            return
        note_bills(record, bills)
        # The request was counted under NO_TARGET when it was admitted. It now moves to the last target that billed for
        # it, and stays on the day of its admission.
        day = day_of(admission.second or self.now())
        is_unpriced = record.cost is None or None in [bill.cost for bill in bills]
        request = Spent(1, 0, 0, int(is_unpriced), int(record.cost_estimated))
        self.tally.count(day, client.name, bills[-1].target, request)
        if client is not ANONYMOUS:
            self.tally.count(day, client.name, NO_TARGET, _ONE_REQUEST_LESS)
        if admission.user is not None:
            self._users.charge(day, client.name, admission.user, bills[-1].target, request)
            # An admission that counted no request is a ticket's GET. The user's request was already counted when the
            # POST ended, so that count is taken back.
            if admission.second is None:
                self._users.charge(day, client.name, admission.user, NO_TARGET, _ONE_REQUEST_LESS)

    def _correct_counts(self, admission: Admission) -> None:
        now = self.now()
        tokens = _billed_tokens(admission)
        for count, most in admission.counts:
            count.set(tokens, now)
            if tokens:
                self._activities.window(count.name, TOKENS).carry_excess(most, tokens, now)

    # Attempts.

    def fits_rate(self, client: Client, provider: str, key: str, rate: Rate, input_tokens: int) -> bool:
        """Returns whether a call with this key would stay under the vendor's limit."""
        if rate.tokens_per_minute:
            self.progress.catch_up()
        name = rates.name_of(provider, key, rate.name)
        return self._rates.has_room(name, rate, input_tokens, client.priority, self.now())

    def check_room(self, admission: Admission) -> None:
        """Raises Refused or Crowded if `reserve` would, for lack of room in a budget."""
        self.progress.catch_up()
        self._quotas.check_room(admission.payers, self.now())

    def reserve(self, admission: Admission, reservation: Reservation, key: str, is_provided_for: bool = False) -> None:
        """Reserves what an attempt may spend. Call this before sending the attempt, and `charge` or `free` after.

        Raises Refused if this target must be skipped, and Crowded if the request must wait. `is_provided_for` says that
        another of the exchange's reservations already covers this attempt, so we only check that it has a price.
        """
        provider = reservation.target.provider
        if admission.units:
            tokens, cost = self._amounts(admission, reservation)
            if not is_provided_for:
                # A second attempt beside a running one is a hedge, which is not worth overrunning a budget for.
                must_fit = {TOKENS: tokens, COST: cost} if admission.reservations else None
                self.progress.catch_up()
                with self._table.locked():  # Two workers must not both take the last room.
                    self._quotas.check_room(admission.payers, self.now(), must_fit)
                    self._hold(admission, reservation, tokens, cost)
        if provider.rates and (rate := provider.rate_for(reservation.model)):
            name = rates.name_of(provider.name, key, rate.name)
            reservation.rate = self._rates.count(name, rate, reservation.expected.input, self.now())
        admission.reservations.append(reservation)

    def _amounts(self, admission: Admission, reservation: Reservation) -> tuple[int, int]:
        """Returns the tokens and the cost to reserve. Raises Refused if a cost quota meets an unpriced model."""
        expected = reservation.expected
        tokens = min(expected.input + expected.output, MAX_TOKENS)
        if COST not in admission.units:
            return tokens, 0
        target = reservation.target
        price = target.provider.prices.cost(reservation.model, expected, self.now())
        if price is None:
            problem = f"this model has no price, and client {admission.client.name!r} has a quota of cost"
            fix = "set its `price` under the provider's `models`, with both `input` and `output` if it writes text"
            if expected.unreported:
                fix = "such a call reports no usage, so set `price.request` for it under the provider's `models`"
            raise Refused(Code.FORBIDDEN, f"{target.label}: {problem}; {fix}")
        return tokens, min(price.amount, MAX_COST)

    def _hold(
        self, admission: Admission, reservation: Reservation, tokens: int, cost: int, spent: Spent | None = None
    ) -> None:
        """Sets the tokens and cost that a reservation holds in its payers' budgets.

        `spent` is what the attempt was charged, and is given when the reservation ends.
        """
        for payer in admission.payers:
            for unit in payer.limits.units:
                if unit == COST:
                    self._activities.reserve(payer.name, COST, cost - reservation.cost, spent.cost if spent else 0)
                else:
                    change = tokens - reservation.tokens
                    self._activities.reserve(payer.name, TOKENS, change, spent.tokens if spent else 0)
        reservation.tokens = tokens
        reservation.cost = cost

    def note_output(self, admission: Admission, reservation: Reservation, output: int) -> None:
        """Updates a running attempt's reservation and per-minute counts, given its estimated output tokens so far."""
        if output <= reservation.output_seen:
            return
        now = self.now()
        reservation.output_seen = output
        expected = reservation.expected
        if output > expected.output and reservation.tokens:
            reservation.expected = replace(expected, output=(output // OUTPUT_STEP + 1) * OUTPUT_STEP)
            price = reservation.target.provider.prices.cost(reservation.model, reservation.expected, now)
            cost = min(price.amount, MAX_COST) if price else reservation.cost
            self._hold(admission, reservation, expected.input + reservation.expected.output, cost)
        if reservation.rate is not None and (rate_count := reservation.rate.tokens) is not None:
            rate_count.set(max(expected.input + output, rate_count.total), now)
        if admission.counts:
            running = sum([each.expected.input + each.output_seen for each in admission.reservations])
            for count, _ in admission.counts:
                count.set(_billed_tokens(admission) + running, now)

    def charge(
        self, admission: Admission, reservation: Reservation, usage: Usage, estimated: bool, is_cost_exact: bool = False
    ) -> Bill:
        """Ends a reservation, and charges what the vendor will bill in its place.

        `is_cost_exact` says that the usage is an estimate only in parts that the price does not depend on.
        """
        now = self.now()
        day = day_of(now)
        target = reservation.target
        price = target.provider.prices.cost(reservation.model, usage, now)
        cost = None if price is None else price.amount
        exact = price is not None and price.exact and (is_cost_exact or not estimated)
        if cost is None and reservation.cost:
            # The answer has a part that we cannot price. We charge what was reserved, so that a cost quota still counts
            # it.
            cost = reservation.cost
        spent = spent_on(usage, cost)
        name = self._names.of(target, reservation.model, confirmed=not estimated)
        bill = Bill(name, usage, estimated, cost, exact, spent)
        admission.bills.append(bill)
        self.tally.charge(day, admission.client.name, name, spent)
        if admission.user is not None:
            self._users.charge(day, admission.client.name, admission.user, name, spent)
        if reservation.rate is not None:
            self._rates.correct(reservation.rate, reservation.expected.input, spent.tokens, now)
        self._end(admission, reservation, spent)
        return bill

    def free(self, admission: Admission, reservation: Reservation, was_sent: bool = True) -> None:
        """Ends the reservation of an attempt that the vendor will not bill."""
        if reservation not in admission.reservations:
            return
        if reservation.rate is not None:
            if was_sent:
                self._rates.correct(reservation.rate, reservation.expected.input, 0, self.now())
            else:
                self._rates.take_back(reservation.rate, self.now())
        self._end(admission, reservation, None)

    def _end(self, admission: Admission, reservation: Reservation, spent: Spent | None) -> None:
        if reservation in admission.reservations:
            admission.reservations.remove(reservation)
        if admission.units:
            self._hold(admission, reservation, 0, 0, spent)
            for payer in admission.payers:
                self._wake_line(payer.name)

    # Background responses, which are charged their reservation until their usage is seen.

    def provisional(self, admission: Admission, reservation: Reservation, bill: Bill) -> Provisional:
        """Returns what `correct` will need to know of a bill that has just been charged."""
        is_priced = bill.cost is not None
        spent = replace(bill.spent, unpriced_requests=int(not is_priced), estimated_requests=int(is_priced))
        provider = reservation.target.provider.name
        day = day_of(self.now())
        return Provisional(day, admission.client.name, admission.user, provider, reservation.model, bill.target, spent)

    def correct(self, charged: Provisional, usage: Usage) -> None:
        """Replaces a provisional charge with the vendor's count, under the charge's own day. Call this only once."""
        now = self.now()
        provider = self._config.providers.get(charged.provider)
        if provider is None or charged.day < days_before(day_of(now), LATE_DAYS):
            return  # The provider has left the config, or the day is so old that we may no longer hold its account.
        price = provider.prices.cost(charged.model, usage, now)
        if price is None:
            spent = replace(charged.spent, input_tokens=usage.input, output_tokens=usage.output)
        else:
            spent = replace(spent_on(usage, price.amount), estimated_requests=int(not price.exact))
        change = spent - charged.spent
        self.tally.charge(charged.day, charged.client, charged.target, change)
        if charged.user is not None:
            self._users.charge(charged.day, charged.client, charged.user, charged.target, change)


def _billed_tokens(admission: Admission) -> int:
    tokens = 0
    for bill in admission.bills:
        tokens += bill.spent.input_tokens + bill.spent.output_tokens
    return tokens
