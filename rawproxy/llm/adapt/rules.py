"""Rules that read a vendor's refusal: which traits it reveals, and whether another target might do better."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rawproxy.llm.errors.failure import Repair
from rawproxy.llm.traits import EFFORTS, Traits

# A refusal can make us leave out only these fields, since a request means the same without them.
HINTS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "stop", "verbosity", "summary", "prediction", "service_tier", "store", "stream_options", "user"),
    *("metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("client_metadata", "context_management", "parallel_tool_calls", "enable_thinking", "chat_template_kwargs"),
    *("cache_control", "scope", "prompt_cache_breakpoint", "strict", "defer_loading", "eager_input_streaming"),
    *("safeguards", "diagnostics", "speed", "truncation", "include", "reasoning_split", "promptCacheKey"),
    "display",
)
# The members of turns and tools that the model reads, or that the next turn needs. No refusal can have us drop these.
ESSENTIAL = (
    *("role", "content", "text", "type", "parts", "source", "data", "url", "image_url", "input_audio", "file"),
    *("file_id", "file_data", "file_url", "filename", "video_url", "audio_url", "document_url", "inlineData"),
    *("inline_data", "fileData", "audio", "refusal", "title", "context", "summary", "tool_calls", "tool_call_id"),
    *("tool_use_id", "call_id", "function", "custom", "function_call", "functionCall", "functionResponse"),
    *("function_response", "arguments", "args", "input", "output", "response", "is_error", "action", "namespace"),
    *("tool_name", "author", "recipient", "thinking", "signature", "thought", "thoughtSignature"),
    *("thought_signature", "encrypted_content", "prefix", "partial", "description", "parameters", "input_schema"),
    *("parametersJsonSchema", "format", "tools", "functionDeclarations", "function_declarations", "allowed_domains"),
    *("blocked_domains", "filters", "allowed_tools", "allowed_callers", "require_approval", "max_uses", "server_url"),
)
# A refusal can make us move only these schema keywords into a description, since none of them affects the shape of a
# value.
KEYWORDS = (
    *("pattern", "format", "default", "title", "deprecated", "readOnly", "writeOnly", "contentEncoding"),
    *("contentMediaType", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)
# The named groups that a rule may have. The top of config/repairs.yaml explains them.
GROUPS = (
    *("refuses", "efforts", "max_output", "below_output", "max_stops", "min_budget", "max_budget", "max_temperature"),
    *("name_length", "id_length", "context", "input", "too_many", "tool_keywords", "strict_keywords"),
    "extra_members",
)
MAX_SEARCHED = 800  # Only this many characters of a message are searched, since the search blocks the event loop.
# The output limit is never lowered below this to fit the context. The client should shorten its history instead.
MIN_ROOM = 256

# A repair that involves one of these groups or traits is not remembered, since it describes one request and not the
# model.
_OF_ONE_REQUEST = {"context", "too_many", "signatures", "media_in_results"}
# A repair adds to these traits, which are lists. It replaces any other trait.
_ADDED_TO = (
    *("refuses", "refuses_while_reasoning", "turns", "schemas", "tool_keywords", "strict_keywords"),
    *("plain_form", "extra_members"),
)


def _letters(word: str) -> str:
    """Returns the word without case or underscores, so that `top_p` and `topP` compare equal."""
    return word.replace("_", "").lower()


def _by_letters(words: Iterable[str]) -> dict[str, str]:
    return {_letters(word): word for word in words}


_WORDS = {
    "refuses": _by_letters(HINTS) | {"stopsequences": "stop"},
    "efforts": _by_letters(EFFORTS),
    "tool_keywords": _by_letters(KEYWORDS),
    "strict_keywords": _by_letters(KEYWORDS),
}


@dataclass(frozen=True, slots=True)
class Rule:
    when: str  # A regular expression, which is sought in the message in any letter case.
    traits: Mapping[str, Any] = field(default_factory=dict)
    moves_on: bool = False


def read_refusal(rules: Sequence[Rule], message: str) -> tuple[Repair | None, bool]:
    """Returns the repair from the first rule that matches, and whether to try the next target if no repair works."""
    for rule in rules:
        matches = list(re.finditer(rule.when, message[:MAX_SEARCHED], re.IGNORECASE | re.DOTALL))
        traits: dict[str, Any] = dict(rule.traits) if matches else {}
        for match in matches:
            traits = merged(traits, _revealed({name: text for name, text in match.groupdict().items() if text}))
        if traits or (matches and rule.moves_on):
            lasting = _OF_ONE_REQUEST.isdisjoint((*matches[0].groupdict(), *traits))
            return Repair(tuple(sorted(traits.items())), lasting) if traits else None, rule.moves_on
    return None, False


def repaired(traits: Traits, repairs: Iterable[Repair]) -> Traits:
    """Returns the traits, overridden by what these repairs have revealed."""
    for repair in repairs:
        known = {name: getattr(traits, name) for name, _ in repair.traits}
        traits = replace(traits, **merged(known, dict(repair.traits)))
    return traits


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    added = {name: tuple(dict.fromkeys((*old.get(name, ()), *new[name]))) for name in new if name in _ADDED_TO}
    return {**old, **new, **added}


def _revealed(groups: dict[str, str]) -> dict[str, Any]:
    """Returns the traits that a rule's named groups reveal.

    Each value is checked strictly, since the vendor's message may echo text that a client chose.
    """
    digits = {name: text.replace(",", "") for name, text in groups.items()}
    traits = _limits({name: int(text) for name, text in digits.items() if re.fullmatch("[1-9][0-9]{0,8}", text)})
    if most := re.match(r"[0-9]{1,2}(?:\.[0-9])?", groups.get("max_temperature", "")):
        # In a range such as [0, 2), the maximum itself is not allowed.
        is_excluded = groups["max_temperature"].endswith(")")
        traits["max_temperature"] = round(float(most[0]) - 0.01, 2) if is_excluded else float(most[0])
    if (member := groups.get("extra_members")) and member not in ESSENTIAL:
        traits["extra_members"] = (member,)
    for name, known in _WORDS.items():
        said = {_letters(word) for word in re.findall(r"\w+", groups.get(name, ""))}
        if found := tuple(dict.fromkeys(word for letters, word in known.items() if letters in said)):
            traits[name] = found
    return traits


def _limits(numbers: dict[str, int]) -> dict[str, Any]:
    traits: dict[str, Any] = {
        name: numbers[name] for name in ("max_output", "max_stops", "min_budget", "max_budget") if name in numbers
    }
    if numbers.get("below_output", 0) > 1:
        traits["max_output"] = numbers["below_output"] - 1
    room = numbers.get("context", 0) - numbers["input"] if "input" in numbers else numbers.get("too_many", 0) // 4
    if room >= MIN_ROOM:
        traits["max_output"] = room
    if "name_length" in numbers:
        traits["tool_name"] = f"[A-Za-z0-9_-]{{1,{numbers['name_length']}}}"
    if "id_length" in numbers:
        traits["call_id"] = f".{{1,{numbers['id_length']}}}"
    return traits
