"""Adaptations of the order of turns, for chat templates that insist on one. No text is lost or reworded."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from rawproxy.llm.adapt.draft import Draft, made_slot, slots
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.request import LATER_SYSTEM, Json

SYSTEM = ("system", "developer")
NEUTRAL_USER = "Continue."
NEUTRAL_ASSISTANT = "Understood."


def instruct(draft: Draft, text: str) -> None:
    """Adds to the end of the system prompt."""
    layout = draft.layout
    if layout.system:
        holder, key = (slots(draft.body, layout.system) or [made_slot(draft.body, layout.system)])[0]
        holder[key] = _joined(layout, holder.get(key) or ("" if layout.bare_text else []), text)
        return
    holder, key = slots(draft.body, layout.turns)[0]
    turns = [_turn(layout, "user", holder[key])] if isinstance(holder[key], str) else holder[key]
    if turns and turns[0].get("role") in SYSTEM:
        holder[key] = [turns[0] | {"content": _joined(layout, turns[0]["content"], text)}, *turns[1:]]
    else:
        holder[key] = [_turn(layout, "system", text), *turns]


def order_turns(draft: Draft) -> None:
    for holder, key in slots(draft.body, draft.layout.turns):
        for name, rule in RULES.items():
            if name in draft.traits.turns and isinstance(holder[key], list) and holder[key]:
                turns = rule(draft, holder[key])
                if turns != holder[key]:
                    holder[key] = turns
                    draft.note(name)


def _no_developer(draft: Draft, turns: list[Json]) -> list[Json]:
    return [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in turns]


def _system_first(draft: Draft, turns: list[Json]) -> list[Json]:
    """A later one keeps its place, so that each request still starts with the one before, for the vendor's cache."""
    layout = draft.layout
    opening = [] if layout.system else list(takewhile(lambda turn: turn.get("role") in SYSTEM, turns))
    rest = [_as_users(layout, turn) for turn in turns[len(opening) :]]
    if len(opening) > 1:
        opening = [opening[0] | {"content": _joined(layout, *(turn["content"] for turn in opening))}]
    return opening + rest


def _no_system(draft: Draft, turns: list[Json]) -> list[Json]:
    layout = draft.layout
    if layout.system and (system := slots(draft.body, layout.system)):
        holder, key = system[0]
        turns = [{"role": "system", layout.content: holder[key]}, *turns]
        del draft.body[layout.system.partition(".")[0]]
    return [_as_users(layout, turn) for turn in turns]


def _plain_text(draft: Draft, turns: list[Json]) -> list[Json]:
    def flat(turn: Json) -> Json:
        parts = turn.get("content")
        if isinstance(parts, list) and all(part.get("type") == "text" for part in parts):
            return turn | {"content": "\n\n".join(part["text"] for part in parts)}
        return turn

    return [flat(turn) for turn in turns]


def _user_first(draft: Draft, turns: list[Json]) -> list[Json]:
    at = len(list(takewhile(lambda turn: turn.get("role") in SYSTEM, turns)))
    if at < len(turns) and turns[at].get("role", "user") == "user":
        return turns
    return [*turns[:at], _turn(draft.layout, "user", NEUTRAL_USER), *turns[at:]]


def _assistant_after_tool(draft: Draft, turns: list[Json]) -> list[Json]:
    ordered = turns[:1]
    for turn in turns[1:]:
        if ordered[-1].get("role") == "tool" and turn.get("role") not in ("tool", "assistant"):
            ordered.append(_turn(draft.layout, "assistant", NEUTRAL_ASSISTANT))
        ordered.append(turn)
    return ordered


def _alternate(draft: Draft, turns: list[Json]) -> list[Json]:
    layout, ordered = draft.layout, turns[:1]
    for turn in turns[1:]:
        last, role = ordered[-1], turn.get("role")
        if role != last.get("role") or role not in ("user", layout.assistant):
            ordered.append(turn)
        elif last.keys() == {"role", layout.content}:
            ordered[-1] = turn | {layout.content: _joined(layout, last[layout.content], turn.get(layout.content))}
        else:  # it has members that joining would lose
            between = (layout.assistant, NEUTRAL_ASSISTANT) if role == "user" else ("user", NEUTRAL_USER)
            ordered += [_turn(layout, *between), turn]
    return ordered


def _user_last(draft: Draft, turns: list[Json]) -> list[Json]:
    last = turns[-1]
    if last.get("role") != draft.layout.assistant or any(map(last.get, ("tool_calls", "prefix", "partial"))):
        return turns
    return [*turns, _turn(draft.layout, "user", NEUTRAL_USER)]


def _trimmed_prefill(draft: Draft, turns: list[Json]) -> list[Json]:
    """A last turn that ends in whitespace cannot be continued. To trim it would reword it, so it is answered."""
    content = turns[-1].get("content")
    text = content[-1].get("text") if content and isinstance(content, list) else content
    return _user_last(draft, turns) if text and text[-1].isspace() else turns


def _turn(layout: Layout, role: str, text: str) -> Json:
    return {"role": role, layout.content: text if layout.bare_text else [layout.text(text)]}


def _as_users(layout: Layout, turn: Json) -> Json:
    if turn.get("role") not in SYSTEM:
        return turn
    content = turn[layout.content]
    if isinstance(content, str):
        content = LATER_SYSTEM.format(content)
    else:
        content = [part | {"text": LATER_SYSTEM.format(part["text"])} if "text" in part else part for part in content]
    return turn | {"role": "user", layout.content: content}


def _joined(layout: Layout, *contents: Any) -> str | list[Json]:
    if all(isinstance(content, str | None) for content in contents):
        return "\n\n".join(filter(None, contents))
    lists = ([layout.text(content)] if isinstance(content, str) else content for content in contents if content)
    return [part for parts in lists for part in parts]


# In the order in which they apply.
RULES: dict[str, Callable[[Draft, list[Json]], list[Json]]] = {
    "no_developer": _no_developer,
    "system_first": _system_first,
    "no_system": _no_system,
    "plain_text": _plain_text,
    "user_first": _user_first,
    "assistant_after_tool": _assistant_after_tool,
    "alternate": _alternate,
    "user_last": _user_last,
    "trimmed_prefill": _trimmed_prefill,
}
