"""A model's `rate`, which keeps all our processes together under a vendor's own limit for each key."""

import functools
import hashlib

from rawproxy.config.schema import Config, Rate
from rawproxy.quota.activity import REQUESTS, SEPARATOR, TOKENS, Activities
from rawproxy.quota.admission import RateUse, TokenCount
from rawproxy.quota.store.base import WINDOW_S

# A request reaches the vendor a little after we count it, and we count in whole seconds. So our window is longer than
# the vendor's, or we would send a request just before the vendor had forgotten an earlier one.
SPAN_S = WINDOW_S + 2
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

LEARNING_RATE = 1 / 8  # The weight of each new answer in the moving average of a call's tokens.
MAX_LEARNED = 4096


class Rates:
    def __init__(self, activities: Activities) -> None:
        self._activities = activities
        self._top_priority = 0
        # By the rate's name: how many tokens a typical call uses beyond our estimate of its input. A call counts these
        # from its start. Otherwise a flood of calls would be admitted on input alone, and their output would pass the
        # limit.
        self._typical_extra: dict[str, float] = {}

    def configure(self, config: Config) -> None:
        self._top_priority = max((client.priority for client in config.clients.values()), default=0)
        self._activities.keeps_rates = any(provider.rates for provider in config.providers.values())
        if len(self._typical_extra) > MAX_LEARNED:
            self._typical_extra.clear()

    def has_room(self, name: str, rate: Rate, input_tokens: int, priority: int, now: float) -> bool:
        """Returns whether a call fits under a rate now. `name` is from `name_of`."""
        outranked = priority < self._top_priority
        if rate.requests_per_minute and not self._fits(name, REQUESTS, 1, rate.requests_per_minute, outranked, now):
            return False
        if not rate.tokens_per_minute:
            return True
        return self._fits(name, TOKENS, self._expected(name, input_tokens), rate.tokens_per_minute, outranked, now)

    def _fits(self, name: str, unit: str, amount: int, limit: int, outranked: bool, now: float) -> bool:
        window = self._activities.window(name, unit, SPAN_S)
        used = window.used(now)
        if amount > limit:
            # A call larger than the whole limit could never fit, and would block those that wait behind it. Our
            # estimate of its size may be wrong, so it is sent while any room is left, and the vendor decides.
            return used < limit
        if used <= 0:
            return True
        if outranked:
            pace = max(limit * PACE_S / WINDOW_S, LEAST_PACE)
            pace_s = min(round(pace * WINDOW_S / limit), LONGEST_PACE_S)
            if used >= pace and window.latest(pace_s) >= pace:
                return False
            limit -= int(limit * KEPT_FREE)
        if instances := self._activities.others.instances_with_rates:
            # The other instances may be using the same room right now, unseen. So we assume that each has just sent as
            # much as we have.
            used += instances * window.latest(UNSEEN_S, only_here=True)
        return used + amount <= limit

    def _expected(self, name: str, input_tokens: int) -> int:
        extra = self._typical_extra.get(name, 0)
        return input_tokens + round(extra) if extra > 0 else input_tokens

    def count(self, name: str, rate: Rate, input_tokens: int, now: float) -> RateUse:
        """Counts a call that is about to be sent."""
        use = RateUse(name, None, None)
        if rate.requests_per_minute:
            use.second = int(now)
            self._activities.window(name, REQUESTS, SPAN_S).add(use.second, 1)
        if rate.tokens_per_minute:
            use.tokens = TokenCount(self._activities, name, SPAN_S)
            use.tokens.set(self._expected(name, input_tokens), now)
        return use

    def correct(self, use: RateUse, input_estimate: int, tokens: int, now: float) -> None:
        """Replaces a call's estimate with the tokens that it was billed for, which are 0 if it failed."""
        if use.tokens is not None:
            use.tokens.set(tokens, now)
            if tokens:
                typical = self._typical_extra.get(use.name, 0)
                self._typical_extra[use.name] = typical + (tokens - input_estimate - typical) * LEARNING_RATE

    def take_back(self, use: RateUse, now: float) -> None:
        """Undoes `count`, for a call that was never sent."""
        if use.second is not None and abs(now - use.second) < SPAN_S:
            self._activities.window(use.name, REQUESTS, SPAN_S).add(use.second, -1)
        if use.tokens is not None:
            use.tokens.set(0, now)


@functools.lru_cache(maxsize=1024)
def name_of(provider: str, key: str, rate_name: str) -> str:
    """Returns the name under which one key's use of a rate is counted. It goes to the store, so the key is hashed."""
    digest = hashlib.sha256(key.encode()).hexdigest()[:12]
    return f"{SEPARATOR}rate {provider} {digest} {rate_name}"
