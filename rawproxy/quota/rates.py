"""A model's `rate`, which keeps all our processes together under a vendor's own limit for each key."""

from msgspec import Struct

from rawproxy.config.schema import Config, Rate
from rawproxy.quota.activity import Activities
from rawproxy.quota.names import REQUESTS, TOKENS, Key, rate_name
from rawproxy.quota.store.base import WINDOW_S
from rawproxy.quota.token_limit import TokenCount, TokenLimit
from rawproxy.quota.windows import RATE_WINDOW_S

UNSEEN_S = 2  # We may not have heard yet of what another instance sent in this many of the latest seconds.

# A request is *outranked* if some client has a higher priority than its own. A flood of these must not use up a whole
# minute's limit at once, since a more urgent request would then wait for longer than `timeouts.queue`. So they are
# spread evenly over the minute, and they leave a part of the limit free.
PACE_S = 5
LEAST_PACE = 5  # This many outranked requests may always be sent together, however low the limit.
# Under a low limit, groups of outranked requests are more than PACE_S apart. They are at most this far apart, which is
# less than the default `timeouts.queue`.
LONGEST_PACE_S = 25
KEPT_FREE = 0.05

MAX_REMEMBERED = 4096


class KeyRate(Struct, gc=False):
    """A rate as it applies to one key."""

    rate: Rate
    requests: Key  # The window of its requests.
    tokens: TokenLimit | None


class RateUse(Struct, gc=False):
    """What one attempt has counted against a rate."""

    key_rate: KeyRate
    second: int
    tokens: TokenCount | None


class Rates:
    def __init__(self, activities: Activities) -> None:
        self._activities = activities
        self._windows = activities.windows
        self._top_priority = 0
        self._remembered: dict[tuple[str, str, str], KeyRate] = {}  # By provider, key and the rate's name.

    def configure(self, config: Config) -> None:
        self._top_priority = max((client.priority for client in config.clients.values()), default=0)
        self._activities.keeps_rates = any(provider.rates for provider in config.providers.values())
        if len(self._remembered) > MAX_REMEMBERED:
            self._remembered.clear()

    def of(self, provider: str, key: str, rate: Rate) -> KeyRate:
        known = self._remembered.get((provider, key, rate.name))
        if known is None or known.rate is not rate:  # A reload makes new rates.
            known = self._remembered[provider, key, rate.name] = self._make(provider, key, rate, known)
        return known

    def _make(self, provider: str, key: str, rate: Rate, earlier: KeyRate | None) -> KeyRate:
        name = rate_name(provider, key, rate.name)
        tokens = None
        if most := rate.tokens_per_minute:
            tokens = TokenLimit(self._windows, (name, TOKENS), most, most_extra=most)
            tokens.learn_from(earlier.tokens if earlier else None)
        return KeyRate(rate, (name, REQUESTS), tokens)

    def has_room(self, key_rate: KeyRate, input_tokens: int, priority: int, second: int) -> bool:
        """Returns whether a call fits under a rate now."""
        outranked = priority < self._top_priority
        most_requests = key_rate.rate.requests_per_minute
        if most_requests and not self._fits(key_rate.requests, 1, most_requests, outranked, second):
            return False
        tokens = key_rate.tokens
        if tokens is None:
            return True
        return self._fits(tokens.key, tokens.expected(input_tokens, second), tokens.most, outranked, second)

    def _fits(self, key: Key, amount: int, limit: int, outranked: bool, second: int) -> bool:
        window = self._windows[key]
        used = window.used(second)
        if amount > limit:
            # A call larger than the whole limit could never fit, and would block those that wait behind it. Our
            # estimate of its size may be wrong, so it is sent while any room is left, and the vendor decides.
            return used < limit
        if used <= 0:
            return True
        if outranked:
            pace = max(limit * PACE_S / WINDOW_S, LEAST_PACE)
            pace_s = min(round(pace * WINDOW_S / limit), LONGEST_PACE_S)
            if used >= pace and window.total_in(_latest(pace_s, second)) >= pace:
                return False
            limit -= int(limit * KEPT_FREE)
        if instances := self._activities.others.instances_with_rates:
            # The other instances may be using the same room right now, unseen. So we assume that each has just sent as
            # much as we have.
            used += instances * window.total_in(_latest(UNSEEN_S, second), only_here=True)
        return used + amount <= limit

    def count(self, key_rate: KeyRate, input_tokens: int, second: int) -> RateUse:
        """Counts a call that is about to be sent."""
        if key_rate.rate.requests_per_minute:
            self._windows[key_rate.requests].add(second, 1)
        return RateUse(key_rate, second, key_rate.tokens.begin(input_tokens, second) if key_rate.tokens else None)

    def take_back_request(self, use: RateUse, second: int) -> None:
        """Stops counting a call that was never sent as a request. Its tokens are left to `TokenCount.end`."""
        if use.key_rate.rate.requests_per_minute and abs(second - use.second) < RATE_WINDOW_S:
            self._windows[use.key_rate.requests].add(use.second, -1)


def _latest(seconds: int, present: int) -> range:
    return range(present - seconds + 1, present + 1)
