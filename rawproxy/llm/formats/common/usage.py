"""Reads what vendors bill for into one `Usage`. They disagree on which counts include which, so here they are together.

Each reader takes the document that holds the counts, since the model, the tier and the searches lie beside those.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rawproxy.llm.events import Event, Usage
from rawproxy.llm.formats.common.decode import count
from rawproxy.llm.jsonio import dig

MAX_NAME_CHARS = 256

_BILLED_APART = ("compaction", "advisor_message")  # steps of Claude's that its totals leave out

# Vertex may give a modality's number. A document is billed as images.
_MODALITIES = {
    **dict.fromkeys(("IMAGE", "2", "DOCUMENT", "5"), "image"),
    **dict.fromkeys(("VIDEO", "3"), "video"),
    **dict.fromkeys(("AUDIO", "4"), "audio"),
}


def chat_usage(document: Any, counts: Any) -> Usage:
    prompt, output = count(counts, "prompt_tokens"), count(counts, "completion_tokens")
    given, made = dig(counts, ("prompt_tokens_details",)), dig(counts, ("completion_tokens_details",))
    reasoning = count(made, "reasoning_tokens") or count(counts, "reasoning_tokens")
    # Claude's cache counts, as some resellers pass them on: within the prompt's, or beside it.
    read, written = count(counts, "cache_read_input_tokens"), count(counts, "cache_creation_input_tokens")
    apart = count(counts, "total_tokens") - prompt - output
    if apart > 0 and apart == read + written:
        prompt += apart
    elif apart > 0 and prompt and "completion_tokens" in counts and reasoning in (0, apart):
        output, reasoning = output + apart, apart  # xAI counts reasoning apart, and Gemini only in the total
    cached = count(given, "cached_tokens") or count(counts, "cached_tokens") or count(counts, "prompt_cache_hit_tokens")
    return Usage(
        prompt,
        output,
        cached=cached or read,
        reasoning=reasoning,
        cache_write=count(given, "cache_write_tokens") or count(given, "cache_creation_input_tokens") or written,
        searches=count(counts, "server_tool_use", "web_search_requests") or count(counts, "num_search_queries"),
        input_audio=count(given, "audio_tokens"),
        output_audio=count(made, "audio_tokens"),
        model=_name(document, "model"),
        tier=_name(document, "service_tier"),
    )


def responses_usage(response: Any) -> Usage:
    counts = dig(response, ("usage",))
    # Opening a page, or looking in one, is no search.
    calls = Counter(
        _name(item, "type") for item in _list(response, "output") if _name(item, "action", "type") in ("", "search")
    )
    return Usage(
        count(counts, "input_tokens"),
        count(counts, "output_tokens"),
        cached=count(counts, "input_tokens_details", "cached_tokens"),
        reasoning=count(counts, "output_tokens_details", "reasoning_tokens"),
        cache_write=count(counts, "input_tokens_details", "cache_write_tokens"),
        searches=calls["web_search_call"],
        file_searches=calls["file_search_call"],
        model=_name(response, "model"),
        tier=_name(response, "service_tier"),
    )


def messages_usage(message: Any, earlier: Usage | None = None) -> Usage:
    counts = dig(message, ("usage",))
    usage = _messages_counts(counts, earlier or Usage(0, 0))
    usage.model = _name(message, "model") or usage.model
    for step in _list(counts, "iterations"):
        if _name(step, "type") in _BILLED_APART:
            more = _messages_counts(step, Usage(0, 0))
            for part in "input", "output", "cached", "cache_write", "cache_write_1h":
                setattr(usage, part, getattr(usage, part) + getattr(more, part))
    return usage


def _messages_counts(counts: Any, earlier: Usage) -> Usage:
    """A stream's last counts may leave out what its first ones gave, or put zeros there.

    Its first count of output is only of the first few tokens, so that one never stands in.
    """
    fresh = count(counts, "input_tokens") or earlier.input - earlier.cached - earlier.cache_write
    cached = count(counts, "cache_read_input_tokens") or earlier.cached
    written = count(counts, "cache_creation_input_tokens") or earlier.cache_write
    return Usage(
        fresh + cached + written,
        count(counts, "output_tokens"),
        cached=cached,
        reasoning=count(counts, "output_tokens_details", "thinking_tokens") or earlier.reasoning,
        cache_write=written,
        cache_write_1h=count(counts, "cache_creation", "ephemeral_1h_input_tokens") or earlier.cache_write_1h,
        searches=count(counts, "server_tool_use", "web_search_requests") or earlier.searches,
        model=earlier.model,
        tier=_name(counts, "speed") or earlier.tier,
    )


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
    cached, made = _media(_list(counts, "cacheTokensDetails")), _media(_list(counts, "candidatesTokensDetails"))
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
        tier=_name(counts, "serviceTier"),
    )


class GeminiUsage:
    """A stream names its searches once, and not always with its last counts."""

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


def _list(holder: Any, *path: str | int) -> list[Any]:
    value = dig(holder, path)
    return value if isinstance(value, list) else []


def _name(holder: Any, *path: str) -> str:
    value = dig(holder, path)
    return value[:MAX_NAME_CHARS] if isinstance(value, str) else ""
