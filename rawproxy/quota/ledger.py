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
from rawproxy.quota.accounts import LATE_DAYS
from rawproxy.quota.admission import Admission, Reservation, line_for_tokens
from rawproxy.quota.bill import (
    MAX_COST,
    MAX_TOKENS,
    Bill,
    Provisional,
    TargetNames,
    note_bills,
    request_billed,
    spent_on,
    with_request,
)
from rawproxy.quota.instance import Instance
from rawproxy.quota.names import COST, REQUESTS, TOKENS
from rawproxy.quota.payers import Payers, Paying
from rawproxy.quota.progress import Progress
from rawproxy.quota.quotas import Quotas
from rawproxy.quota.rates import Rates
from rawproxy.quota.spent import NO_TARGET, NOTHING, Spent, day_of, days_before
from rawproxy.quota.status import Spending, take_spending
from rawproxy.quota.store.base import NOBODY, Store
from rawproxy.quota.tally import Tally
from rawproxy.quota.users import clean_name

# A request that states no output limit reserves this many tokens, and this many more each time its output passes what
# it has reserved.
OUTPUT_STEP = 16_384
ANONYMOUS = Client("", ())

_UNLIMITED = Paying(ANONYMOUS)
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
        """`wake_line` is called with a line's name when the requests that wait in it for a quota may find room."""
        self.now = wall_clock
        self.tally = Tally(timers, store, wall_clock, instance)
        self.progress = Progress(timers)
        self._activities = self.tally.activities
        self._users = self.tally.users
        self._windows = self._activities.windows
        self._payers = Payers(self._windows)
        self._quotas = Quotas(self.tally)
        self._rates = Rates(self._activities)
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
        self._payers.configure(config)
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
        """Raises Refused if the client's own quota would surely keep `admit` from taking a request."""
        if client is not None:
            now = self.now()
            self._quotas.check(self._payers.of(client, None).payers, now, day_of(now), counts_request=True)

    def admit(
        self, client: Client | None, user: str | None = None, *, request: bool = True, stream: bool = True
    ) -> Admission:
        """Counts a request and takes one of its client's `streams`, or raises Refused and counts nothing.

        Call this just before the upstream is called, and call `release` however the exchange ends. A ticket is admitted
        in two halves: its POST counts only as a `request`, and its GET only as a `stream`. `user` comes from
        `user_name`. If the refusal is Unsettled, the request may wait and try again.
        """
        if client is None:
            return Admission(ANONYMOUS, _UNLIMITED)
        now = self.now()
        day = day_of(now)
        is_new_user = False
        if client.users is None:
            user = None
        else:
            user = user or NOBODY
            if is_new_user := not self._users.is_known(day, client.name, user):
                user = self._users.name_to_charge(day, client.name, user)
        paying = self._payers.of(client, user)
        if paying.token_limits:
            self.progress.catch_up()
        # A ticket's POST need not wait for running requests, since its GET will.
        if paying.payers and (unsettled := self._quotas.check(paying.payers, now, day, request)) and stream:
            raise unsettled
        if is_new_user and user is not None:
            # The user is added only after the quota check, so that a refused request does not count towards the day's
            # limit on users.
            self._users.add_user(day, client.name, user)
        if stream:
            self._activities.own_streams[client.name] += 1
        if not request:
            return Admission(client, paying, user, stream)
        second = int(now)
        self._count_request(client, day, second, _ONE_REQUEST)
        return Admission(client, paying, user, stream, day, second)

    def _count_request(self, client: Client, day: str, second: int, change: Spent) -> None:
        is_limited = client.quota.requests_per_minute is not None
        self._windows[client.name, REQUESTS].add(second, change.requests, is_limited)
        self.tally.count(day, client.name, NO_TARGET, change)

    def count_input(self, admission: Admission, tokens: int) -> None:
        """Counts a request's estimated input against `tokens_per_minute`. Call this right after `admit`."""
        if not admission.counts:  # The parts of a split batch share an admission, and the first counts them all.
            second = int(self.now())
            for limit in admission.paying.token_limits:
                admission.counts += (limit.begin(tokens, second),)

    def refund(self, admission: Admission | None) -> None:
        """Takes back the request of an exchange that was admitted, and then refused with no upstream called."""
        if admission is not None and admission.day is not None:
            self._count_request(admission.client, admission.day, admission.second, _ONE_REQUEST_LESS)
            admission.day = None

    def release(self, admission: Admission, record: Record) -> None:
        """Frees all that an exchange holds, and writes in the record what it was billed."""
        client = admission.client
        bills = admission.bills
        if admission.has_slot:
            self._activities.own_streams[client.name] -= 1
        while admission.reservations:
            self.free(admission, admission.reservations[-1])
        if admission.counts:
            self._end_counts(admission)
        if not bills:
            if admission.user is not None and admission.day is not None:
                self._users.charge(admission.day, client.name, admission.user, NO_TARGET, _ONE_REQUEST)
            return
        note_bills(record, bills)
        if len(bills) > 1 or not admission.is_under_first_bill:
            self._move_request(admission)

    def _move_request(self, admission: Admission) -> None:
        """Moves a request's count to the last target that billed for it. It stays on the day of its admission."""
        client = admission.client.name
        user = admission.user
        bills = admission.bills
        day = admission.day or day_of(self.now())
        changes = [(bills[-1].target, request_billed(bills))]
        if admission.is_under_first_bill:
            changes.append((bills[0].target, NOTHING - request_billed(bills[:1])))
        elif admission.client is not ANONYMOUS:
            self.tally.count(day, client, NO_TARGET, _ONE_REQUEST_LESS)
            if user is not None and admission.day is None:
                # An admission that counted no request is a ticket's GET. Its user's was counted when the POST ended.
                self._users.charge(day, client, user, NO_TARGET, _ONE_REQUEST_LESS)
        for target, change in changes:
            self.tally.count(day, client, target, change)
            if user is not None:
                self._users.charge(day, client, user, target, change)

    def _end_counts(self, admission: Admission) -> None:
        second = int(self.now())
        tokens = _billed_tokens(admission)
        for count in admission.counts:
            count.end(tokens, second)
            limit = count.limit
            window = self._windows[limit.key]
            if window.used(second) <= limit.most:
                self._wake_line(line_for_tokens(limit.key[0]))  # Otherwise a newcomer would take the room first.
            elif tokens:
                window.carry_excess(limit.most, tokens, second, limit.guessed(second) * self._activities.processes)
        admission.counts = ()

    # Attempts.

    def fits_rate(self, client: Client, provider: str, key: str, rate: Rate, input_tokens: int) -> bool:
        """Returns whether a call with this key would stay under the vendor's limit."""
        if rate.tokens_per_minute:
            self.progress.catch_up()
        return self._rates.has_room(self._rates.of(provider, key, rate), input_tokens, client.priority, int(self.now()))

    def check_room(self, admission: Admission) -> None:
        """Raises Refused or Crowded if `reserve` would, for lack of room in a budget."""
        self.progress.catch_up()
        now = self.now()
        self._quotas.check_room(admission.paying.with_budgets, now, day_of(now))

    def reserve(self, admission: Admission, reservation: Reservation, key: str, is_provided_for: bool = False) -> None:
        """Reserves what an attempt may spend. Call this before sending the attempt, and `charge` or `free` after.

        Raises Refused if this target must be skipped, and Crowded if the request must wait. `is_provided_for` says that
        another of the exchange's reservations already covers this attempt, so we only check that it has a price.
        """
        now = self.now()
        paying = admission.paying
        if paying.with_budgets:
            expected = reservation.expected
            tokens = min(expected.input + expected.output, MAX_TOKENS)
            cost = self._cost_to_reserve(admission, reservation, now) if paying.cost_keys else 0
            if not is_provided_for:
                # A second attempt beside a running one is a hedge, which is not worth overrunning a budget for.
                must_fit = {TOKENS: tokens, COST: cost} if admission.reservations else None
                self.progress.catch_up()
                with self._table.locked():  # Two workers must not both take the last room.
                    self._quotas.check_room(paying.with_budgets, now, day_of(now), must_fit)
                    self._hold(paying, reservation, tokens, cost)
        provider = reservation.target.provider
        if provider.rates and (rate := provider.rate_for(reservation.model)):
            key_rate = self._rates.of(provider.name, key, rate)
            reservation.rate = self._rates.count(key_rate, reservation.expected.input, int(now))
        admission.reservations.append(reservation)

    def _cost_to_reserve(self, admission: Admission, reservation: Reservation, now: float) -> int:
        """Raises Refused if the model is unpriced, since a quota of cost could not count it."""
        target = reservation.target
        price = target.provider.prices.cost(reservation.model, reservation.expected, now)
        if price is None:
            problem = f"this model has no price, and client {admission.client.name!r} has a quota of cost"
            fix = "set its `price` under the provider's `models`, with both `input` and `output` if it writes text"
            if reservation.expected.unreported:
                fix = "such a call reports no usage, so set `price.request` for it under the provider's `models`"
            raise Refused(Code.FORBIDDEN, f"{target.label}: {problem}; {fix}")
        return min(price.amount, MAX_COST)

    def _hold(self, paying: Paying, reservation: Reservation, tokens: int, cost: int, spent: Spent = NOTHING) -> None:
        """Sets the tokens and cost that a reservation holds in its payers' budgets.

        `spent` is what the attempt was charged, and is given when the reservation ends.
        """
        for key in paying.token_keys:
            self._activities.reserve(key, tokens - reservation.tokens, spent.tokens)
        for key in paying.cost_keys:
            self._activities.reserve(key, cost - reservation.cost, spent.cost)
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
            self._hold(admission.paying, reservation, expected.input + reservation.expected.output, cost)
        if reservation.rate is not None and (rate_count := reservation.rate.tokens) is not None:
            rate_count.raise_to(expected.input + output, int(now))
        if admission.counts:
            running = sum([each.expected.input + each.output_seen for each in admission.reservations])
            for count in admission.counts:
                count.raise_to(_billed_tokens(admission) + running, int(now))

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
        client = admission.client
        if len(admission.bills) == 1 and (admission.day == day or client is ANONYMOUS):
            # A request is counted under NO_TARGET at first, and in the end under the last target that billed for it.
            # Its first bill is nearly always its last, so it moves along with that, and `release` has nothing to do.
            spent = with_request(bill)
            admission.is_under_first_bill = True
            if client is ANONYMOUS:
                admission.day = day  # Such a request is not counted until it is billed.
            else:
                self.tally.count(day, client.name, NO_TARGET, _ONE_REQUEST_LESS)
        self.tally.charge(day, client.name, name, spent)
        if admission.user is not None:
            self._users.charge(day, client.name, admission.user, name, spent)
        self._end(admission, reservation, spent, now)
        return bill

    def free(self, admission: Admission, reservation: Reservation, was_sent: bool = True) -> None:
        """Ends the reservation of an attempt that the vendor will not bill."""
        if reservation not in admission.reservations:
            return
        now = self.now()
        if reservation.rate is not None and not was_sent:
            self._rates.take_back_request(reservation.rate, int(now))
        self._end(admission, reservation, NOTHING, now)

    def _end(self, admission: Admission, reservation: Reservation, spent: Spent, now: float) -> None:
        if reservation in admission.reservations:
            admission.reservations.remove(reservation)
        if reservation.rate is not None and (rate_count := reservation.rate.tokens) is not None:
            rate_count.end(spent.tokens, int(now))
            reservation.rate = None
        paying = admission.paying
        if paying.with_budgets:
            self._hold(paying, reservation, 0, 0, spent)
            for payer in paying.with_budgets:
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
