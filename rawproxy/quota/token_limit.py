"""How calls are counted against a limit of tokens a minute, whether it is a payer's quota or a vendor's `rate`.

A call's tokens are known only at its end. If calls were admitted on their input alone, the output of a flood of them
would pass the limit. So from its start a call counts what a typical recent one used, and is corrected later. The part
of a count that we have not seen the call use is its *guess*.
"""

from msgspec import Struct, field

from rawproxy.quota.names import Key
from rawproxy.quota.store.base import WINDOW_S
from rawproxy.quota.windows import Windows

AVERAGED_CALLS = 8  # About this many of the latest calls say what is typical.
# A rise is followed sooner than a fall. A flood's short answers end first, and would make the rest seem short too.
AVERAGED_IN_A_RISE = 4
CONFIRMS_UP_TO = 2  # Answers vary, so a call confirms an average of up to this many times what it used itself.
# If no call has ended in the last minute, nothing says what a rush of new ones will use. Each is then taken to write at
# least this many tokens, or this share of the limit if that is less, which leaves room for a few dozen streams.
OPENING_GUESS = 1000
OPENING_SHARE = 1 / 32


class TokenLimit(Struct, gc=False):
    windows: Windows
    key: Key
    most: int
    most_extra: int  # The most that `typical_extra` may be.
    typical_extra: int = 0  # A moving average of the tokens that calls used beyond our estimate of their input.
    averaged: int = 0  # How many calls are in that average.
    latest_extra: int = 0  # What the latest call to end used beyond its input.
    confirmed_extra: int = 0  # As much of `typical_extra` as both of the two latest calls confirm.
    learned_at: int = 0  # The second in which the latest call ended.
    # The guesses of this process's running calls, added up by the second in which each was counted.
    guesses: dict[int, int] = field(default_factory=dict)

    def learn_from(self, earlier: "TokenLimit | None") -> None:
        """Takes over what is typical, and the guesses, from the limit that this one replaces at a reload."""
        if earlier is not None:
            self.guesses = earlier.guesses  # They are shared, since running calls still report to the earlier limit.
            self.typical_extra = min(earlier.typical_extra, self.most_extra)
            self.averaged = earlier.averaged
            self.learned_at = earlier.learned_at

    def expected(self, input_tokens: int, second: int) -> int:
        """Returns what a call is likely to use. One with no input, such as a count of tokens, will use nothing."""
        extra = self.typical_extra if second - self.learned_at <= WINDOW_S else self._opening_extra()
        return input_tokens + extra if extra > 0 and input_tokens else input_tokens

    def _opening_extra(self) -> int:
        return max(self.typical_extra, min(OPENING_GUESS, int(self.most * OPENING_SHARE)))

    def learn(self, extra: int, second: int) -> None:
        """Takes in a call that has ended, and used this many tokens beyond our estimate of its input."""
        if second - self.learned_at > WINDOW_S:
            self.typical_extra = self._opening_extra()
        self.learned_at = second
        if self.averaged < AVERAGED_CALLS:
            self.averaged += 1
        error = min(extra, self.most_extra) - self.typical_extra
        self.typical_extra += error // (min(self.averaged, AVERAGED_IN_A_RISE) if error > 0 else self.averaged)
        self.confirmed_extra = min(self.typical_extra, CONFIRMS_UP_TO * min(self.latest_extra, extra))
        self.latest_extra = extra

    def guessed(self, second: int) -> int:
        """Returns how much of the window's total is this process's guesses. A long call's guess has left the window."""
        return sum([guess for counted_in, guess in self.guesses.items() if 0 <= second - counted_in < WINDOW_S])

    def add_guess(self, second: int, amount: int) -> None:
        if total := self.guesses.pop(second, 0) + amount:
            self.guesses[second] = total

    def begin(self, input_tokens: int, second: int) -> "TokenCount":
        total = self.expected(input_tokens, second)
        guess = total - input_tokens
        self.add_guess(second, guess)
        self.windows[self.key].add(second, total)
        return TokenCount(self, input_tokens, total, guess, second, {second: total})


class TokenCount(Struct, gc=False):
    """The tokens that one call has put in a limit's window."""

    limit: TokenLimit
    input: int  # Our estimate of the call's input.
    total: int
    guess: int
    guessed_in: int  # The latest second in which the total rose. What is still a guess was counted then.
    by_second: dict[int, int]

    def raise_to(self, tokens: int, second: int) -> None:
        """Notes what the call has used so far, or what is typical if that has risen since the call began.

        Only a confirmed rise counts here, or one huge answer would be counted again for every running call.
        """
        limit = self.limit
        more = max(tokens, self.input + limit.confirmed_extra) - self.total
        limit.add_guess(self.guessed_in, -self.guess)
        if more > 0:
            self.total += more
            self.guessed_in = second
            self.by_second[second] = self.by_second.get(second, 0) + more
            limit.windows[limit.key].add(second, more)
        self.guess = self.total - tokens
        limit.add_guess(self.guessed_in, self.guess)

    def end(self, tokens: int, second: int) -> None:
        """Replaces the count with the tokens that the call was billed for, which are 0 if it failed. Call this once."""
        limit = self.limit
        limit.add_guess(self.guessed_in, -self.guess)
        if tokens > self.total:
            limit.windows[limit.key].add(second, tokens - self.total)
        elif tokens < self.total:
            self._take_off(self.total - tokens, second)
        if tokens:
            limit.learn(tokens - self.input, second)

    def _take_off(self, surplus: int, second: int) -> None:
        """Takes tokens off the earliest seconds, since that is where the estimate was counted."""
        window = self.limit.windows[self.limit.key]
        for counted_in, count in self.by_second.items():
            taken = min(count, surplus)
            if taken and abs(second - counted_in) < window.span:
                window.add(counted_in, -taken)
            surplus -= taken
