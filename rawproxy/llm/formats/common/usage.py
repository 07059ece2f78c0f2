"""Reads what each vendor bills for into one `Usage`. Vendors disagree on which counts include which.

Each reader takes the document that holds the counts, since the model, the tier and the searches lie beside those.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, convert

from rawproxy.llm.events import Event, Usage
from rawproxy.llm.formats.common.decode import count
from rawproxy.llm.jsonio import dig

MAX_NAME_CHARS = 256
MAX_REPORTED_DOLLARS = 10**6
MAX_STEPS = 256

_Count = Annotated[int, Meta(ge=0, lt=10**12)]

_TICKS_PER_DOLLAR = 10**10  # xAI reports its cost in ticks.
_STANDARD_TIERS = ("default", "standard", "auto", "on_demand", "unspecified", "traffic_type_unspecified")
_TRAFFIC_TYPE_IN_CHAT = ("extra_properties", "google", "traffic_type")
_OPENAIS_COUNTS = frozenset(
    ("prompt_tokens", "completion_tokens", "total_tokens", "prompt_tokens_details", "completion_tokens_details")
)
_NO_GEOGRAPHY = ("global", "not_available")
_TOOLS_WITH_A_FEE = ("image_generation_call", "code_interpreter_call")
# Claude does not bill a refusal in these categories, or in none, if it comes before any output.
_UNBILLED_REFUSALS = ("", "cyber", "cryptanalysis", "general_harms")
_STEP_COUNTS = ("input", "output", "cached", "cache_write", "cache_write_1h")

# Vertex may give a modality's number in place of its name. A document is billed as images.
_MODALITIES = {
    **dict.fromkeys(("IMAGE", "2", "DOCUMENT", "5"), "image"),
    **dict.fromkeys(("VIDEO", "3"), "video"),
    **dict.fromkeys(("AUDIO", "4"), "audio"),
}


class _Details(Struct, gc=False):
    """The members of `prompt_tokens_details` and `completion_tokens_details` that we read."""

    cached_tokens: _Count = 0
    cache_write_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_creation_tokens: _Count = 0
    reasoning_tokens: _Count = 0
    audio_tokens: _Count = 0
    image_tokens: _Count = 0


class _ChatCounts(Struct, gc=False):
    """The plain counts in a chat completion's `usage`. An absent one is 0."""

    prompt_tokens: _Count = 0
    completion_tokens: _Count = 0
    total_tokens: _Count = 0
    reasoning_tokens: _Count = 0
    cached_tokens: _Count = 0
    prompt_cache_hit_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    num_search_queries: _Count = 0


_Counts = TypeVar("_Counts", _Details, _ChatCounts)
_NO_DETAILS = _Details()


def chat_usage(document: Any, counts: Any) -> Usage:
    document = document if isinstance(document, dict) else {}
    counts = counts if isinstance(counts, dict) else {}
    top = _counts_in(counts, _ChatCounts)
    given = made = _NO_DETAILS
    if isinstance(details := counts.get("prompt_tokens_details"), dict):
        given = _counts_in(details, _Details)
    if isinstance(details := counts.get("completion_tokens_details"), dict):
        made = _counts_in(details, _Details)
    prompt = top.prompt_tokens
    output = top.completion_tokens
    reasoning = made.reasoning_tokens or top.reasoning_tokens
    # Some resellers pass on Claude's cache counts. If only the total includes them, they are added to the prompt's.
    read = top.cache_read_input_tokens
    written = top.cache_creation_input_tokens
    only_in_total = top.total_tokens - prompt - output
    if only_in_total > 0 and only_in_total == read + written:
        prompt += only_in_total
    elif only_in_total > 0 and prompt and "completion_tokens" in counts and reasoning in (0, only_in_total):
        # xAI counts reasoning beside the output, and Gemini counts it only in the total.
        output += only_in_total
        reasoning = only_in_total
    usage = Usage(
        prompt,
        output,
        cached=given.cached_tokens or top.cached_tokens or top.prompt_cache_hit_tokens or read,
        reasoning=reasoning,
        cache_write=given.cache_write_tokens
        or given.cache_creation_input_tokens
        or given.cache_creation_tokens
        or written,
        input_audio=given.audio_tokens,
        output_audio=made.audio_tokens,
        output_image=made.image_tokens,
        model=_as_name(document.get("model")),
    )
    tier = _as_name(document.get("service_tier"))
    if usage.cache_write:
        usage.cache_write_12h = count(counts, "prompt_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens")
    if not counts.keys() <= _OPENAIS_COUNTS:
        usage.cache_write_1h = count(counts, "cache_creation", "ephemeral_1h_input_tokens")
        usage.searches = _counted_searches(counts) or top.num_search_queries
        tier = tier or _name(counts, *_TRAFFIC_TYPE_IN_CHAT)
        with_reported_cost(usage, counts)
    if tier:
        usage.tier = service_tier(tier)
    return usage


def _counts_in(holder: dict[str, Any], kind: type[_Counts]) -> _Counts:
    """Reads all the counts of an object at once, which is much quicker than `count` for each."""
    try:
        return convert(holder, kind)
    except ValueError:  # Some count is null, a fraction or nonsense, or some name holds a lone surrogate.
        return kind(*[count(holder, name) for name in kind.__struct_fields__])


def responses_usage(response: Any) -> Usage:
    counts = dig(response, ("usage",))
    given = dig(counts, ("input_tokens_details",))
    # Opening a page, or looking for words in one, is not billed as a search.
    calls = Counter(
        _name(item, "type") for item in _list(response, "output") if _name(item, "action", "type") in ("", "search")
    )
    usage = Usage(
        count(counts, "input_tokens"),
        count(counts, "output_tokens"),
        cached=count(given, "cached_tokens"),
        reasoning=count(counts, "output_tokens_details", "reasoning_tokens"),
        cache_write=count(given, "cache_write_tokens"),
        cache_write_12h=count(given, "cache_write_tokens_details", "ttl_12h_tokens"),
        searches=calls["web_search_call"] or _counted_searches(counts),
        file_searches=calls["file_search_call"],
        server_tools=sum(calls[kind] for kind in _TOOLS_WITH_A_FEE),
        model=_name(response, "model"),
        tier=service_tier(_name(response, "service_tier")),
    )
    return with_reported_cost(usage, counts)


def with_reported_cost(usage: Usage, counts: Any) -> Usage:
    """Adds the vendor's own figure for the call to `usage`, if its counts have one."""
    if not isinstance(counts, dict):
        return usage
    cost = _money(counts.get("cost"))
    if "cost_in_usd_ticks" in counts:
        cost = _money(counts["cost_in_usd_ticks"], _TICKS_PER_DOLLAR)
    elif isinstance(counts.get("cost"), dict):  # Perplexity itemises its cost.
        cost = _money(counts["cost"].get("total_cost"))
    elif cost is not None and counts.get("is_byok") is True:
        # With the operator's own key, OpenRouter's `cost` is only its fee, and the model's vendor bills the rest.
        upstream = _money(dig(counts, ("cost_details", "upstream_inference_cost")))
        usage.uncertain = upstream is None
        cost = None if upstream is None else cost + upstream
    if cost is not None:
        usage.reported_cost = cost
    return usage


def service_tier(name: str) -> str:
    """Returns a vendor's name for a tier as the price list has it. The standard tier has the empty name."""
    name = name.lower()
    return "" if name in _STANDARD_TIERS else name.removeprefix("on_demand_")


def _counted_searches(counts: Any) -> int:
    searches = count(counts, "server_tool_use", "web_search_requests")
    return searches or count(counts, "server_tool_use_details", "web_search_requests")


def messages_usage(message: Any, earlier: Usage | None = None, blocks: Sequence[Any] = ()) -> Usage:
    """Returns the usage in a whole message or in a stream's event.

    For an event, `earlier` is the usage so far, and `blocks` has the `fallback` blocks that came before.
    """
    counts = dig(message, ("usage",))
    usage = _messages_counts(counts, earlier or Usage(0, 0))
    usage.model = _name(message, "model") or usage.model
    if iterations := _list(counts, "iterations")[:MAX_STEPS]:
        _split_into_steps(usage, iterations, blocks or _list(message, "content"))
    ending = dig(message, ("delta",)) or message
    if _name(ending, "stop_reason") == "refusal" and usage.output == sum(step.output for step in usage.steps):
        usage.waived = _name(ending, "stop_details", "category") in _UNBILLED_REFUSALS
    return with_reported_cost(usage, counts)


def _messages_counts(counts: Any, earlier: Usage) -> Usage:
    """Reads Claude's counts. A stream's last counts may leave out what its first ones gave, or put zeros there.

    The first count of output covers only the first few tokens, so it never stands in for the last.
    """
    cached = count(counts, "cache_read_input_tokens") or earlier.cached
    written = count(counts, "cache_creation_input_tokens") or earlier.cache_write
    fresh = count(counts, "input_tokens")
    if not fresh:
        fresh = earlier.input - earlier.cached - earlier.cache_write
        # Some vendors first count the whole prompt as fresh, and only say at the end how much of it was cached.
        if fresh == earlier.input and cached + written <= fresh:
            fresh -= cached + written
    geography = _name(counts, "inference_geo")
    return Usage(
        fresh + cached + written,
        count(counts, "output_tokens"),
        cached=cached,
        reasoning=count(counts, "output_tokens_details", "thinking_tokens") or earlier.reasoning,
        cache_write=written,
        cache_write_1h=count(counts, "cache_creation", "ephemeral_1h_input_tokens") or earlier.cache_write_1h,
        searches=_counted_searches(counts) or earlier.searches,
        server_tools=count(counts, "server_tool_use", "code_execution_requests") or earlier.server_tools,
        model=earlier.model,
        tier=service_tier(_name(counts, "speed")) or service_tier(_name(counts, "service_tier")) or earlier.tier,
        geography="" if geography in _NO_GEOGRAPHY else geography or earlier.geography,
    )


def _split_into_steps(usage: Usage, iterations: list[Any], blocks: Sequence[Any]) -> None:
    """Adds the steps of Claude's work to `usage`, so that each is priced by its own model and its own prompt's length.

    Claude's totals cover only the turns of the model that answered. They leave out compaction, an adviser, and the
    models that declined before a fallback answered.
    """
    kinds = [_name(iteration, "type") for iteration in iterations]
    steps = [_messages_counts(iteration, Usage(0, 0, model=_name(iteration, "model"))) for iteration in iterations]
    turns = [step for kind, step in zip(kinds, steps, strict=True) if kind in ("message", "fallback_message")]
    extras = [step for kind, step in zip(kinds, steps, strict=True) if kind not in ("message", "fallback_message")]
    asked_model = usage.model
    if "fallback_message" in kinds:
        usage.model = turns[-1].model
        usage.other_model = True
        asked_model = turns[0].model if turns[0].model != usage.model else ""
        _waive_unbilled_refusals([turn for turn in turns if turn.model != usage.model], blocks)
    elif sum(turn.input for turn in turns) != usage.input or len(turns) < 2:
        turns = [usage]  # The turns add nothing to the totals, or disagree with them, so the totals are used.
    separate = [*extras, *turns[:-1]]
    for step in separate:
        step.model = step.model or asked_model
        step.other_model = step.model != asked_model
    for name in _STEP_COUNTS:
        setattr(usage, name, getattr(turns[-1], name) + sum(getattr(step, name) for step in separate))
    usage.steps = tuple(separate)


def _waive_unbilled_refusals(declined: list[Usage], blocks: Sequence[Any]) -> None:
    """Marks the models that declined before any output and are not billed. `fallback` blocks give their reasons."""
    fallbacks = [block for block in blocks if _name(block, "type") == "fallback"]
    models = dict.fromkeys(turn.model for turn in declined)
    for index, model in enumerate(models):
        turns = [turn for turn in declined if turn.model == model]
        if any(turn.output for turn in turns):
            continue
        for turn in turns:
            if index < len(fallbacks):
                turn.waived = _name(fallbacks[index], "trigger", "category") in _UNBILLED_REFUSALS
            else:
                turn.uncertain = True


def dashscope_usage(counts: Any) -> Usage:
    return Usage(
        count(counts, "input_tokens"),
        count(counts, "output_tokens"),
        cached=count(counts, "prompt_tokens_details", "cached_tokens"),
        reasoning=count(counts, "output_tokens_details", "reasoning_tokens"),
        cache_write=count(counts, "prompt_tokens_details", "cache_creation_input_tokens"),
        searches=count(counts, "plugins", "search", "count"),
    )


def gemini_usage(document: Any) -> Usage:
    counts = dig(document, ("usageMetadata",))
    thoughts = count(counts, "thoughtsTokenCount")
    given = _media([*_list(counts, "promptTokensDetails"), *_list(counts, "toolUsePromptTokensDetails")])
    cached = _media(_list(counts, "cacheTokensDetails"))
    made = _media(_list(counts, "candidatesTokensDetails"))
    return Usage(
        count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount"),
        count(counts, "candidatesTokenCount") + thoughts,
        cached=count(counts, "cachedContentTokenCount"),
        reasoning=thoughts,
        searches=len(_list(document, "candidates", 0, "groundingMetadata", "webSearchQueries")),
        input_audio=given["audio"],
        input_image=given["image"],
        input_video=given["video"] - min(cached["video"], given["video"]),
        cached_audio=cached["audio"],
        cached_image=cached["image"],
        output_audio=made["audio"],
        output_image=made["image"],
        model=_name(document, "modelVersion"),
        tier=service_tier(_name(counts, "serviceTier")) or _traffic_type(dig(counts, ("trafficType",))),
    )


def _traffic_type(value: Any) -> str:
    """Returns Vertex's service tier. It may give the tier's number, where 1 is the standard one."""
    return "" if value in (None, 0, 1) else service_tier(str(value)[:MAX_NAME_CHARS])


class GeminiUsage:
    """Reads a Gemini stream's usage. It remembers the number of searches, which the last chunk may not repeat."""

    __slots__ = ("_searches",)

    def __init__(self) -> None:
        self._searches = 0

    def events(self, chunk: Any) -> list[Event]:
        usage = gemini_usage(chunk)
        usage.searches = self._searches = max(usage.searches, self._searches)
        return [usage] if usage.input or usage.output else []


def _media(details: Iterable[Any]) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for detail in details:
        tokens[_MODALITIES.get(str(dig(detail, ("modality",))), "text")] += count(detail, "tokenCount")
    return tokens


def _money(value: Any, per_dollar: int = 1) -> Decimal | None:
    """Returns an amount in dollars, or None for anything but a sane number."""
    if type(value) in (int, float) and 0 <= value < MAX_REPORTED_DOLLARS * per_dollar:
        return Decimal(repr(value)) / per_dollar
    return None


def _list(holder: Any, *path: str | int) -> list[Any]:
    value = dig(holder, path)
    return value if isinstance(value, list) else []


def _name(holder: Any, *path: str) -> str:
    return _as_name(dig(holder, path))


def _as_name(value: Any) -> str:
    return value[:MAX_NAME_CHARS] if isinstance(value, str) else ""
