"""Adaptations of the output limit, sampling hints and stop sequences."""

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.reasoning import is_reasoning

_ENCRYPTED = "reasoning.encrypted_content"
_PARTS = (
    "system.* tools.* messages.* messages.*.content.* messages.*.content.*.content.* input.*.content.* input.*.output.*"
)
# The hints that lie deeper in a body, and the objects that may hold each.
_INNER_HINTS = {
    "cache_control": _PARTS,
    "prompt_cache_breakpoint": _PARTS,
    "scope": " ".join(f"{path}.cache_control" for path in _PARTS.split()),
    **dict.fromkeys(("strict", "defer_loading", "eager_input_streaming"), "tools.* tools.*.function"),
}


def clamp_limit(draft: Draft) -> None:
    asked = draft.get("max_tokens")
    if not isinstance(asked, int):
        return
    least = draft.traits.min_output if draft.form == "responses" else 0  # only there is a small one refused
    limit = max(least, min(asked, draft.traits.max_output or asked))
    if limit != asked and asked > 0:
        draft.put("max_tokens", limit)
        draft.note("max_tokens")


def rename_limit(draft: Draft) -> None:
    if draft.form != "openai" or draft.traits.max_completion_tokens is None:
        return
    old, new = "max_tokens", "max_completion_tokens"
    wrong, right = (old, new) if draft.traits.max_completion_tokens else (new, old)
    if wrong in draft.body:
        limit = draft.body.pop(wrong)
        draft.body[right] = draft.body.get(right) or limit
        draft.note("max_tokens_name")


def take_over_stops(draft: Draft) -> None:
    """The vendor keeps those that it can, since it alone can save the tokens after one."""
    traits, asked = draft.traits, draft.get("stop")
    stops = [asked] if isinstance(asked, str) else asked or []
    most = 0 if "stop" in (*traits.refuses, *draft.layout.lacks) else traits.max_stops
    kept = [stop for stop in stops if traits.blank_stops or stop.strip()][:most]
    if kept == stops:
        return
    draft.put("stop", kept) if kept else draft.pop("stop")
    draft.undo.stops = [stop for stop in stops if stop and stop not in kept]
    draft.note("stop")


def drop_hints(draft: Draft) -> None:
    traits = draft.traits
    refused = list(traits.refuses)
    if traits.refuses_while_reasoning and is_reasoning(draft):
        # A temperature of 1 is what they use then, and they take it.
        refused += [name for name in traits.refuses_while_reasoning if (name, draft.get(name)) != ("temperature", 1)]
    for name in refused:
        inner = [holder.pop(name) for holder in draft.each(_INNER_HINTS.get(name, "")) if name in holder]
        if draft.pop(name) is not None or inner:
            draft.note(name)
    if "encrypted_reasoning" in refused and _ENCRYPTED in draft.body.get("include", ()):
        draft.body["include"] = [each for each in draft.body["include"] if each != _ENCRYPTED]
        draft.note("encrypted_reasoning")


def clamp_temperature(draft: Draft) -> None:
    temperature, most = draft.get("temperature"), draft.traits.max_temperature
    if temperature is None:
        return
    if most is not None and temperature > most:
        draft.put("temperature", most)
        draft.note("temperature")
    if draft.traits.temperature_or_top_p and draft.pop("top_p") is not None:
        draft.note("top_p")
