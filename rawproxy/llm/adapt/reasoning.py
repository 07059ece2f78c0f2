"""Adaptations of how a model is asked to reason."""

from rawproxy.llm.adapt.draft import Draft
from rawproxy.llm.formats.messages.write_request import may_think
from rawproxy.llm.jsonio import dig
from rawproxy.llm.request import BUDGETS
from rawproxy.llm.traits import EFFORTS


def is_reasoning(draft: Draft) -> bool:
    if draft.traits.reasoning == "none":
        return False
    if kind := _thinking(draft):
        return kind != "disabled"
    if (switch := draft.get("enable_thinking")) is not None:
        return bool(switch)
    if (effort := draft.get("effort")) and draft.form != "anthropic":  # there an effort turns nothing on
        return bool(effort != "none")
    return draft.traits.reasons_by_default


def turn_off(draft: Draft) -> None:
    draft.pop("effort")
    draft.pop("budget")
    if draft.form == "anthropic" or (draft.form == "bedrock" and _thinking(draft)):
        draft.put("thinking", {"type": "disabled"})
        draft.pop("context_management")  # its clearing of thinking is refused when there is none
    elif draft.traits.reasoning_switch and draft.form != "responses":
        _switch(draft, on=False)
    else:
        draft.put("effort", "none")
    draft.note("reasoning_off")


def drop_reasoning(draft: Draft) -> None:
    """For a model that cannot reason, or cannot be told how much to."""
    if draft.traits.reasoning != "none" or _thinking(draft) == "disabled":
        return
    for name in "effort", "reasoning":
        if draft.pop(name) is not None:
            draft.pop("context_management")
            draft.note("reasoning_left_out")


def switch_reasoning(draft: Draft) -> None:
    """For vendors of the chat form that have a switch where OpenAI has the effort `none`."""
    effort = draft.get("effort")
    if not (effort and draft.form == "openai" and draft.traits.reasoning_switch):
        return
    if effort == "none" or draft.traits.reasoning == "switch":
        draft.pop("effort")
    elif draft.traits.reasons_by_default:
        return
    _switch(draft, on=effort != "none")
    draft.note("reasoning_switch")


def restyle_thinking(draft: Draft) -> None:
    """Between a budget and an effort, and from off to the least, for a model that always thinks."""
    traits, kind, effort = draft.traits, _thinking(draft), str(draft.get("effort")).lower()
    if draft.form == "gemini" and traits.reasoning == "budget" and effort in BUDGETS:
        draft.pop("effort")
        draft.put("budget", BUDGETS[effort])
    elif draft.form != "anthropic":
        return
    elif kind == "disabled" and traits.efforts and "none" not in traits.efforts:
        draft.pop("thinking")
        draft.put("effort", traits.effort("none"))
    elif kind == "enabled" and traits.reasoning == "adaptive":
        budget = draft.pop("budget")
        draft.put("thinking", {"display": "summarized"} | draft.get("thinking") | {"type": "adaptive"})
        draft.put("effort", draft.get("effort") or next((e for e in ("low", "medium") if budget <= BUDGETS[e]), "high"))
    elif kind == "adaptive" and traits.reasoning == "budget" and not traits.efforts:
        draft.pop("effort")
        budget = min(BUDGETS.get(effort, BUDGETS["high"]), draft.get("max_tokens") // 2)
        draft.put("thinking", {"type": "enabled", "budget_tokens": budget})
        if not may_think(draft.body["messages"]):
            turn_off(draft)
    else:
        return
    draft.note("thinking")


def clamp_effort(draft: Draft) -> None:
    asked = draft.get("effort")
    if draft.traits.efforts == () and draft.pop("effort"):
        draft.note("effort_clamped")
    elif str(asked).lower() in EFFORTS and asked and (effort := draft.traits.effort(asked.lower())) != asked.lower():
        draft.put("effort", effort.upper() if draft.form == "gemini" else effort)
        draft.note("effort_clamped")


def clamp_budget(draft: Draft) -> None:
    traits, asked = draft.traits, draft.get("budget")
    if not isinstance(asked, int) or asked < 0 or (asked == 0 and "none" in (traits.efforts or ("none",))):
        return
    budget, limit = traits.budget(asked), draft.get("max_tokens")
    # Anthropic's must leave room for the answer, also where we have just lowered the limit.
    if draft.form == "anthropic" and (traits.min_budget or "max_tokens" in draft.adapted) and budget >= limit:
        budget = traits.budget(limit // 2)
        if budget >= limit:
            turn_off(draft)
            return
    if budget != asked:
        draft.put("budget", budget)
        draft.note("budget_clamped")


def _thinking(draft: Draft) -> str | None:
    return dig(draft.get("thinking"), ("type",)) or None


def _switch(draft: Draft, on: bool) -> None:
    if draft.traits.reasoning_switch == "thinking":
        draft.put("thinking", {"type": "enabled" if on else "disabled"})
    else:
        draft.put("enable_thinking", on)
