"""Fits tools' names, calls' ids, and the demand for a tool."""

import hashlib
import re

from rawproxy.llm.adapt.draft import Draft, Slot, slots
from rawproxy.llm.adapt.reasoning import is_reasoning, turn_off
from rawproxy.llm.adapt.turns import instruct
from rawproxy.llm.jsonio import dig, dumps

# Where each form's `tool_choice` names the tool.
_CHOSEN_NAMES = (("name",), ("function", "name"), ("tool", "name"), ("allowedFunctionNames", 0))


def respell_names(draft: Draft) -> None:
    if not draft.traits.tool_name:
        return
    pattern = re.compile(draft.traits.tool_name)
    if draft.request and all(map(pattern.fullmatch, draft.request.tool_names())):
        return  # Checking the common request is much quicker than a walk through the JSON.
    named: list[Slot] = [(each, "name") for each in (*draft.tools(), *draft.each(draft.layout.calls)) if "name" in each]
    for holder, key in (*named, *slots(draft.body, draft.layout.names)):
        name = holder[key]
        if isinstance(name, str) and not pattern.fullmatch(name):
            # The new name keeps the start of the old one, so that the model can still read it. A digest keeps names
            # such as `a.b` and `a/b` apart.
            plain = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])", "_", name[:64])
            holder[key] = _first_fit(pattern, *(f"{plain[:size]}_{_digest(name)[:8]}" for size in (55, 23, 7)))
            draft.undo.names[holder[key]] = name
            draft.note("tool_names")


def respell_ids(draft: Draft) -> None:
    """Replaces the call ids that the model refuses. Nothing needs undoing, as an answer never names an old call."""
    if not draft.traits.call_id:
        return
    pattern = re.compile(draft.traits.call_id)
    if draft.request and all(pattern.fullmatch(call.id) for call in draft.request.calls):
        return  # Checking the common request is much quicker than a walk through the JSON.
    for holder, key in slots(draft.body, draft.layout.ids):
        if isinstance(holder[key], str) and not pattern.fullmatch(holder[key]):
            digest = _digest(holder[key])
            holder[key] = _first_fit(pattern, digest[:24], digest[:9])
            draft.note("call_ids")


def keep_forced_tool(draft: Draft) -> None:
    """Keeps a forced tool call working on a model that restricts forcing.

    The client depends on getting the call. If the model can be forced only while it does not reason, reasoning is
    turned off. Otherwise the demand is moved from `tool_choice` into the system prompt.
    """
    rule = draft.traits.forced_tool
    if rule == "always" or not draft.forces_tool():
        return
    if rule == "without_reasoning" and "none" in (draft.traits.efforts or ("none",)):
        if is_reasoning(draft):
            turn_off(draft)
        return
    choice = draft.get("tool_choice")
    name = next(filter(None, (dig(choice, path) for path in _CHOSEN_NAMES)), None)
    if not instruct(draft, f"You must answer by calling {f'the tool `{name}`' if name else 'one of the tools'}."):
        return
    any_tool = draft.layout.any_tool
    if any_tool is None:
        draft.pop("tool_choice")
    elif draft.form == "anthropic" and dig(choice, ("disable_parallel_tool_use",)):
        draft.put("tool_choice", any_tool | {"disable_parallel_tool_use": True})
    else:
        draft.put("tool_choice", any_tool)
    draft.note("tool_choice_by_instruction")


def keep_tools_in_chat(draft: Draft) -> None:
    """Turns reasoning off for a model that cannot both reason and use tools in chat."""
    if draft.form == "openai" and draft.traits.prefers_for_tools and draft.tools() and is_reasoning(draft):
        turn_off(draft)


def _digest(text: str) -> str:
    return hashlib.sha256(dumps(text)).hexdigest()


def _first_fit(pattern: re.Pattern[str], *spellings: str) -> str:
    return next(filter(pattern.fullmatch, spellings), spellings[0])
