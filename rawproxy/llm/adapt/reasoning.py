"""Fits the fields that ask a model to reason. For a translation, `effort.py` has already chosen how much."""

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.adapt.effort import budget_within
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import BUDGETS, Json
from rawproxy.llm.traits import EFFORTS


def is_reasoning(draft: Draft) -> bool:
    """Whether the model would reason if it got the request as it now stands."""
    if draft.traits.reasoning == "none":
        return False
    if kind := _thinking_type(draft):
        return kind != "disabled"
    if (switch := draft.get("enable_thinking")) is not None:
        return bool(switch)
    # In Anthropic's form, an effort alone does not turn thinking on.
    if (effort := draft.get("effort")) and draft.form != "anthropic":
        return bool(effort != "none")
    return draft.traits.reasons_by_default


def turn_off(draft: Draft) -> None:
    draft.pop("effort")
    draft.pop("budget")
    if draft.form == "anthropic" or (draft.form == "bedrock" and _thinking_type(draft)):
        draft.put("thinking", {"type": "disabled"})
        # `context_management` may ask to clear old thinking, which is refused when thinking is off.
        draft.pop("context_management")
    elif draft.traits.reasoning_switch and draft.form != "responses":
        _set_switch(draft, on=False)
    else:
        draft.put("effort", "none")
    draft.note("reasoning_off")


def drop_reasoning(draft: Draft) -> None:
    """Removes the reasoning settings, for a model that cannot reason or cannot be told how much to."""
    if draft.traits.reasoning != "none" or _thinking_type(draft) == "disabled":
        return
    for name in "effort", "reasoning":
        if draft.pop(name) is not None:
            draft.pop("context_management")
            draft.note("reasoning_left_out")


def switch_reasoning(draft: Draft) -> None:
    """Turns the effort into an on/off switch, for chat vendors that have one in place of the effort `none`."""
    if draft.form != "openai" or draft.traits.reasoning_switch in (None, "reasoning_effort"):
        return
    effort = draft.get("effort")
    if not effort:
        return
    if effort == "none" or draft.traits.reasoning == "switch":
        draft.pop("effort")
    elif draft.traits.reasons_by_default:
        return
    _set_switch(draft, on=effort != "none")
    draft.note("reasoning_switch")


def restyle_thinking(draft: Draft) -> None:
    """Turns a thinking budget into an effort or the reverse, whichever the model takes.

    For a model that always thinks, `disabled` becomes its lowest effort.
    """
    if draft.form not in ("anthropic", "gemini"):
        return
    traits = draft.traits
    kind = _thinking_type(draft)
    effort = str(draft.get("effort")).lower()
    if draft.form == "gemini":
        if traits.reasoning != "budget" or effort not in BUDGETS:
            return
        draft.pop("effort")
        draft.put("budget", BUDGETS[effort])
    elif kind == "disabled" and traits.efforts and "none" not in traits.efforts:
        draft.pop("thinking")
        draft.put("effort", traits.effort("none"))
    elif kind == "enabled" and traits.reasoning == "adaptive" and (budget := draft.get_typed("budget", int)):
        draft.pop("budget")
        draft.put("thinking", {"display": "summarized"} | draft.get("thinking") | {"type": "adaptive"})
        nearest = next((each for each in ("low", "medium") if budget <= BUDGETS[each]), "high")
        draft.put("effort", draft.get("effort") or nearest)
    elif kind == "adaptive" and traits.reasoning == "budget" and not traits.efforts:
        draft.pop("effort")
        draft.put("thinking", {"type": "enabled"})
        _set_claudes_budget(draft, BUDGETS.get(effort, BUDGETS["high"]))
        stop_unsigned_thinking(draft)
    else:
        return
    draft.note("thinking")


def clamp_effort(draft: Draft) -> None:
    if draft.traits.efforts is None:
        return
    asked = (draft.get_typed("effort", str) or "").lower()
    if asked and not draft.traits.efforts:
        draft.pop("effort")
        draft.note("effort_clamped")
    elif asked in EFFORTS and (effort := draft.traits.effort(asked)) != asked:
        draft.put("effort", effort.upper() if draft.form == "gemini" else effort)
        draft.note("effort_clamped")


def clamp_budget(draft: Draft) -> None:
    traits = draft.traits
    asked = draft.get_typed("budget", int)
    may_be_off = "none" in (traits.efforts or ("none",))
    if asked is None or asked < 0 or (asked == 0 and may_be_off):
        return
    budget = traits.budget(asked)
    limit = draft.get_typed("max_tokens", int)
    # Claude's budget must be below the output limit. That is enforced here if the model has a minimum budget, or if an
    # earlier pass has lowered the limit.
    must_leave_room = draft.form == "anthropic" and (traits.min_budget or "max_tokens" in draft.adapted)
    if must_leave_room and limit is not None and budget >= limit:
        _set_claudes_budget(draft, budget)
    else:
        draft.put("budget", budget)
    if draft.get("budget") not in (None, asked):
        draft.note("budget_clamped")


def _set_claudes_budget(draft: Draft, wanted: int) -> None:
    budget = budget_within(draft.get_typed("max_tokens", int) or 2 * wanted, wanted, draft.traits)
    if budget is None:
        turn_off(draft)
    else:
        draft.put("budget", budget)


def drop_unusable_budget(draft: Draft) -> None:
    """Drops a translation's thinking budget where Claude refuses one: with a forced tool, or after unsigned calls."""
    if not draft.is_translation or draft.form not in ("anthropic", "bedrock") or not draft.get("budget"):
        return
    if draft.forces_tool() or not may_think(draft.turns()):
        draft.pop("thinking")
        draft.note("reasoning_left_out")


def stop_unsigned_thinking(draft: Draft) -> None:
    """Turns Claude's thinking off if its current turn has lost the signed thinking that it opened with."""
    if draft.form in ("anthropic", "bedrock") and draft.get("budget") and not may_think(draft.turns()):
        turn_off(draft)


def may_think(messages: list[Json]) -> bool:
    """Whether Claude accepts a thinking budget with this history.

    If Claude is in the middle of calling tools, its current turn must have opened with a signed thinking block.
    """
    opening = None
    for message in reversed(messages):
        content = message.get("content")
        # In Converse a block has no `type`. The name of its only member says what it is.
        kinds = [block.get("type") or next(iter(block), None) for block in content] if isinstance(content, list) else []
        if message.get("role") == "assistant":
            opening = kinds[:1]
        elif message.get("role") == "user" and "tool_result" not in kinds and "toolResult" not in kinds:
            break
    return opening in (None, ["thinking"], ["redacted_thinking"], ["reasoningContent"])


def _thinking_type(draft: Draft) -> str | None:
    return dig(draft.get("thinking"), ("type",)) or None


def _set_switch(draft: Draft, on: bool) -> None:
    match draft.traits.reasoning_switch:
        case "thinking":
            draft.put("thinking", {"type": "enabled" if on else "disabled"})
        case "enable_thinking":
            draft.put("enable_thinking", on)
        case _ if not on:
            draft.put("effort", "none")
