"""What a model's usage costs at given rates. Money is a whole number of picodollars, so that sums are exact."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from msgspec import Struct

from rawproxy.llm.events import Usage

DOLLAR = 10**12

# The kinds of token that can have a rate. A kind with no rate takes that of the first kind listed for it that has one.
TOKEN_PARTS = {
    "input": (),
    "output": (),
    "cache_read": ("input",),
    "cache_write": ("input",),
    "cache_write_1h": ("cache_write", "input"),
    "cache_write_12h": ("cache_write", "input"),
    "reasoning": ("output",),
    "input_audio": ("input",),
    "input_image": ("input",),
    "input_video": ("input",),
    "cache_read_audio": ("cache_read", "input_audio", "input"),
    "cache_read_image": ("cache_read", "input_image", "input"),
    "output_audio": ("output",),
    "output_image": ("output",),
}
# Each thing that can have a rate, and how many units of it a quoted price is for. Audio is counted in seconds and
# quoted by the hour.
QUOTED_PER = {
    **dict.fromkeys(TOKEN_PARTS, 10**6),
    **dict.fromkeys(("search", "file_search", "server_tool", "request"), 10**3),
    "audio_hour": 3600,
}
_OUTPUT_PARTS = frozenset(("output", "reasoning", "output_audio", "output_image"))

# Maps a number of input tokens to the rates that apply above it. Each rate is in dollars, keyed by a name in
# QUOTED_PER. The rates under 0 are the basic ones.
Quotes = Mapping[int, Mapping[str, Decimal]]
# The picodollars for one unit of each part. Nearly all are whole, and are kept as ints, which are quicker to multiply.
_Each = Mapping[str, int | Decimal]
FREE: Quotes = {0: dict.fromkeys(QUOTED_PER, Decimal(0))}


class Cost(Struct, frozen=True, gc=False):
    amount: int  # The cost in picodollars.
    exact: bool  # False if the vendor bills for something whose rate we lack or had to guess.


def dollars(amount: int) -> Decimal:
    return Decimal(amount) / DOLLAR


class _Rates(Struct, frozen=True):
    above: int  # These rates apply to the whole of a request that has more input tokens than this.
    each: _Each
    stated: frozenset[str]  # The parts whose rate was quoted, and not borrowed from another part.


@dataclass(frozen=True, slots=True)
class Price:
    by_length: tuple[_Rates, ...]  # The rates for the shortest prompts come first.
    is_free: bool

    @classmethod
    def quoted(cls, quotes: Quotes) -> "Price":
        """Makes a price from rates in dollars. A rate that is not restated for longer prompts carries over to them."""
        stated: dict[str, int | Decimal] = {}
        by_length = []
        for above, changes in sorted(quotes.items()):
            for part, quote in changes.items():
                rate = quote * DOLLAR / QUOTED_PER[part]
                stated[part] = int(rate) if rate == int(rate) else rate
            by_length.append(_Rates(above, _borrowed_rates(stated) | stated, frozenset(stated)))
        return cls(tuple(by_length), is_free=quotes == FREE)

    def has_rate(self, part: str) -> bool:
        return part in self.by_length[0].each

    def is_by_the_token(self) -> bool:
        """Whether a text call with no media, long-lived cache writes or tools is priced by `text_cost`."""
        return all("output" in rates.each and "input" in rates.each for rates in self.by_length) and not any(
            "request" in rates.each for rates in self.by_length
        )

    def text_cost(self, usage: Usage) -> int:
        """Returns the cost of a call that used only text tokens. It is five times as quick as `cost`."""
        each = self.by_length[0].each
        for longer in self.by_length[1:]:
            if usage.input > longer.above:
                each = longer.each
        amount = each["input"] * usage.input + each["output"] * usage.output
        if usage.cached or usage.reasoning or usage.cache_write:
            # These tokens were just priced as plain input and output, so only the difference is added.
            amount += (each["cache_read"] - each["input"]) * usage.cached
            amount += (each["cache_write"] - each["input"]) * usage.cache_write
            amount += (each["reasoning"] - each["output"]) * usage.reasoning
        return round(amount)

    def cost(self, usage: Usage) -> Cost | None:
        """Returns the usage's cost, or None if there is no rate for a main part of the bill, such as the output."""
        rates = next((each for each in reversed(self.by_length) if usage.input > each.above), self.by_length[0])
        used = _billed_parts(usage, rates.each)
        if used is None:
            return None
        amount = sum(rates.each.get(part, 0) * count for part, count in used.items())
        exact = used.keys() <= rates.each.keys()
        if usage.cache_write_12h and "cache_write_12h" not in rates.stated:
            exact = False  # The 12-hour cache write was priced as an ordinary one, which costs less.
        return Cost(round(amount), exact)


def _borrowed_rates(stated: _Each) -> dict[str, int | Decimal]:
    borrowed = {}
    for part, lenders in TOKEN_PARTS.items():
        if lender := next((each for each in lenders if each in stated), None):
            borrowed[part] = stated[lender]
    return borrowed


def _billed_parts(usage: Usage, rates: _Each) -> dict[str, int] | None:
    """Counts what a call is billed for. Returns None if these rates cannot price it.

    A text model is always billed by the token. Other calls, such as for speech or images, are billed by the token, by
    the second or by the request, whichever the price has a rate for.
    """
    tokens = {part: count for part, count in _token_parts(usage).items() if count > 0}
    fees = {"search": usage.searches, "file_search": usage.file_searches, "server_tool": usage.server_tools}
    fees = {part: count for part, count in fees.items() if count > 0}
    if "request" in rates:
        fees["request"] = usage.requests or 1
    lacks_output = any(part in _OUTPUT_PARTS and part not in rates for part in tokens)
    if not usage.requests:
        return None if lacks_output or "input" not in rates else tokens | fees

    measured = {}
    if not usage.unreported:
        if "input" in rates:
            measured = tokens
        if usage.audio_seconds and "audio_hour" in rates:
            measured["audio_hour"] = usage.audio_seconds
    if "request" not in rates and (not measured or ("input" in rates and lacks_output)):
        return None
    return measured | fees


def _token_parts(usage: Usage) -> dict[str, int]:
    """Splits a call's tokens by their rate, so that each token is in exactly one part."""
    cached_media = usage.cached_audio + usage.cached_image
    fresh_media = usage.input_audio + usage.input_image + usage.input_video - cached_media
    return {
        "input": usage.input - usage.cached - usage.cache_write - fresh_media,
        "output": usage.output - usage.reasoning - usage.output_audio - usage.output_image,
        "cache_read": usage.cached - cached_media,
        "cache_write": usage.cache_write - usage.cache_write_1h - usage.cache_write_12h,
        "cache_write_1h": usage.cache_write_1h,
        "cache_write_12h": usage.cache_write_12h,
        "reasoning": min(usage.reasoning, usage.output),  # Some vendors claim more reasoning than there was output.
        "input_audio": usage.input_audio - usage.cached_audio,
        "input_image": usage.input_image - usage.cached_image,
        "input_video": usage.input_video,
        "cache_read_audio": usage.cached_audio,
        "cache_read_image": usage.cached_image,
        "output_audio": usage.output_audio,
        "output_image": usage.output_image,
    }
