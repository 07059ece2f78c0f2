"""Fits the output limit, the sampling settings and the stop sequences."""

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.reasoning import is_reasoning

# An output limit of at least this many tokens is dropped for a model that refuses `large_limit`. Agents send such a
# limit only because some APIs demand one, whereas a smaller limit is meant to cut the answer.
LARGE_LIMIT = 4000

_ENCRYPTED = "reasoning.encrypted_content"
_BLOCKS = (
    "system.* tools.* messages.* messages.*.content.* messages.*.content.*.content.* input.*.content.* input.*.output.*"
)
# The optional fields that lie deeper in a body, and the objects that may hold each.
_INNER_HINTS = {
    "cache_control": _BLOCKS,
    "prompt_cache_breakpoint": _BLOCKS,
    "display": "thinking",
    "scope": " ".join(f"{path}.cache_control" for path in _BLOCKS.split()),
    **dict.fromkeys(("strict", "defer_loading", "eager_input_streaming"), "tools.* tools.*.function"),
}
_MAY_BE_EMPTY = ("tools", "functions", "stop", "stop_sequences", "logit_bias", "metadata", "system", "user")
_FALSE_BY_DEFAULT = ("strict", "defer_loading", "eager_input_streaming")
_NEEDS = {"tool_choice": "tools", "parallel_tool_calls": "tools", "stream_options": "stream"}


def clamp_limit(draft: Draft) -> None:
    least = draft.traits.min_output if draft.form == "responses" else 0  # Only the Responses API refuses a small limit.
    if not (least or draft.traits.max_output):
        return
    asked = draft.get_typed("max_tokens", int)
    if asked is None or asked <= 0:
        return
    limit = max(least, min(asked, draft.traits.max_output or asked))
    if limit != asked:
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
    """Takes the stop sequences that the vendor refuses out of the request, and watches for them in the answer.

    The vendor still gets the stop sequences that it accepts, since only the vendor can stop the model's generation.
    """
    traits = draft.traits
    asked = draft.get("stop")
    stops = [asked] if isinstance(asked, str) else asked
    if not stops or not isinstance(stops, list) or not all(isinstance(stop, str) for stop in stops):
        return
    most = 0 if "stop" in (*traits.refuses, *draft.layout.lacks) else traits.max_stops
    kept = [stop for stop in stops if traits.blank_stops or stop.strip()][:most]
    if kept == stops:
        return
    if kept:
        draft.put("stop", kept)
    else:
        draft.pop("stop")
    draft.undo.stops = [stop for stop in stops if stop and stop not in kept]
    draft.note("stop")


def drop_hints(draft: Draft) -> None:
    """Leaves out the optional fields that the model refuses."""
    traits = draft.traits
    refused = list(traits.refuses)
    if traits.refuses_while_reasoning and is_reasoning(draft):
        # A temperature of 1 is kept, since such a model runs at that temperature while it reasons, and so accepts it.
        refused += [name for name in traits.refuses_while_reasoning if (name, draft.get(name)) != ("temperature", 1)]
    for name in refused:
        inner = [holder.pop(name) for holder in draft.each(_INNER_HINTS.get(name, "")) if name in holder]
        if draft.pop(name) is not None or inner:
            draft.note(name)
    included = draft.body.get("include")
    if "encrypted_reasoning" in refused and isinstance(included, list) and _ENCRYPTED in included:
        draft.body["include"] = [each for each in included if each != _ENCRYPTED]
        draft.note("encrypted_reasoning")
    if "large_limit" in refused and (draft.get_typed("max_tokens", int) or 0) >= LARGE_LIMIT:
        draft.pop("max_tokens")
        draft.note("max_tokens_left_out")
    if "unforced_tool_choice" in refused and draft.body.get("tool_choice") in ("auto", "none"):
        if draft.body.pop("tool_choice") == "none":  # A model that is shown no tools can call none.
            draft.body.pop("tools", None)
            draft.body.pop("parallel_tool_calls", None)
        draft.note("tool_choice")
    if "void_fields" in refused:
        drop_void_fields(draft)


def drop_void_fields(draft: Draft) -> None:
    """Removes empty fields, such as `tools: []`, and fields that depend on a missing one, such as `tool_choice`."""
    body = draft.body
    void = {name for name, value in body.items() if value is None or (name in _MAY_BE_EMPTY and not value)}
    for name, needed in _NEEDS.items():
        # A `tool_choice` that forces a call is kept even with no tools. Dropping it would change the request's meaning,
        # so the vendor is left to refuse it.
        if name in body and not body.get(needed) and not (name == "tool_choice" and draft.forces_tool()):
            void.add(name)
    # This request declares tools in its history, so its tool settings still apply.
    if draft.form == "responses" and draft.each("input.*additional_tools"):
        void -= {"tool_choice", "parallel_tool_calls"}
    for name in void:
        del body[name]
        draft.note("void_fields")
    for tool in draft.tools():
        for name in _FALSE_BY_DEFAULT:
            # `strict: false` is kept in Responses, where a tool is strict by default.
            if name in tool and not tool[name] and (name, draft.form) != ("strict", "responses"):
                del tool[name]
                draft.note("void_fields")


def clamp_temperature(draft: Draft) -> None:
    temperature = draft.get("temperature")
    if not isinstance(temperature, int | float):
        return
    most = draft.traits.max_temperature
    if most is not None and temperature > most:
        draft.put("temperature", most)
        draft.note("temperature")
    if draft.traits.temperature_or_top_p and draft.pop("top_p") is not None:
        draft.note("top_p")
