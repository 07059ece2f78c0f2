"""Adaptations of tools' names, calls' ids, and the demand for a tool."""

import hashlib
import re

from rawproxy.llm.adapt.draft import Draft, Slot, slots
from rawproxy.llm.adapt.reasoning import is_reasoning, turn_off
from rawproxy.llm.adapt.turns import instruct
from rawproxy.llm.jsonio import dig, dumps


def respell_names(draft: Draft) -> None:
    if not draft.traits.tool_name:
        return
    layout, pattern = draft.layout, re.compile(draft.traits.tool_name)
    named: list[Slot] = [(each, "name") for each in (*draft.tools(), *draft.each(layout.calls)) if "name" in each]
    for holder, key in (*named, *slots(draft.body, layout.names)):
        name = holder[key]
        if not pattern.fullmatch(name):
            # The start stays, for the model to read. The digest tells `a.b` from `a/b`.
            plain = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])", "_", name[:64])
            holder[key] = _first_fit(pattern, *(f"{plain[:size]}_{_digest(name)[:8]}" for size in (55, 23, 7)))
            draft.undo.names[holder[key]] = name
            draft.note("tool_names")


def respell_ids(draft: Draft) -> None:
    """An answer never names an earlier call, so there is nothing to restore."""
    if not draft.traits.call_id:
        return
    pattern = re.compile(draft.traits.call_id)
    for holder, key in slots(draft.body, draft.layout.ids):
        if not pattern.fullmatch(holder[key]):
            digest = _digest(holder[key])
            holder[key] = _first_fit(pattern, digest[:24], digest[:9])
            draft.note("call_ids")


def keep_forced_tool(draft: Draft) -> None:
    """A client that forces a tool depends on the call, so reasoning gives way first."""
    rule, choice = draft.traits.forced_tool, draft.get("tool_choice")
    if rule == "always" or not choice:
        return
    kind = choice if isinstance(choice, str) else choice.get("type") or choice.get("mode", "")
    if kind.lower() not in ("required", "any", "tool", "function"):
        return
    if rule == "without_reasoning" and "none" in (draft.traits.efforts or ("none",)):
        if is_reasoning(draft):
            turn_off(draft)
        return
    paths = ("name",), ("function", "name"), ("allowedFunctionNames", 0)
    name = next(filter(None, (dig(choice, path) for path in paths)), None)
    draft.put("tool_choice", draft.layout.any_tool)
    if dig(choice, ("disable_parallel_tool_use",)):
        draft.put("tool_choice", draft.layout.any_tool | {"disable_parallel_tool_use": True})
    instruct(draft, f"You must answer by calling {f'the tool `{name}`' if name else 'one of the tools'}.")
    draft.note("tool_choice_by_instruction")


def keep_tools_in_chat(draft: Draft) -> None:
    """The last resort, where the dialect that takes tools with reasoning is missing or cannot carry the request."""
    if draft.form == "openai" and draft.traits.prefers_for_tools and draft.tools() and is_reasoning(draft):
        turn_off(draft)


def _digest(text: str) -> str:
    return hashlib.sha256(dumps(text)).hexdigest()


def _first_fit(pattern: re.Pattern[str], *spellings: str) -> str:
    return next(filter(pattern.fullmatch, spellings), spellings[0])
