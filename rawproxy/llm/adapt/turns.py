"""Fits the order of turns to vendors and chat templates that insist on one. No text is lost or reworded."""

from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any

from rawproxy.llm.adapt.draft import Draft, is_content, made_slot, slots
from rawproxy.llm.formats.common.layout import Layout
from rawproxy.llm.request import Json

SYSTEM = ("system", "developer")
LATER_SYSTEM = "<system>\n{}\n</system>"
NEUTRAL_USER = "Continue."
NEUTRAL_ASSISTANT = "Understood."

_RESULT_MEMBERS = {"toolResult", "functionResponse", "function_response"}


def instruct(draft: Draft, text: str) -> bool:
    """Appends `text` to the system prompt. Returns False, and adds nothing, if the prompt or a turn is malformed."""
    layout = draft.layout
    if layout.system:
        found = slots(draft.body, layout.system)
        system = found[0][0][found[0][1]] if found else None
        if not is_content(system):
            return False
        holder, key = found[0] if found else made_slot(draft.body, layout.system)
        holder[key] = joined_content(layout, system or ("" if layout.bare_text else []), text)
        return True
    prompt = draft.body.get(layout.turns)
    if isinstance(prompt, str):  # Responses allows a bare string as its input, which must first become a turn.
        draft.body[layout.turns] = [_turn(layout, "user", prompt)]
    turns = draft.turns()
    if turns and turns[0].get("role") in SYSTEM:
        turns[0] = turns[0] | {"content": joined_content(layout, turns[0].get("content"), text)}
    elif turns:
        turns.insert(0, _turn(layout, "system", text))
    return bool(turns)


def order_turns_for_form(draft: Draft) -> None:
    """Applies to a translation the rules of turn order that hold for every model of its form.

    This is needed because a writer leaves each turn where the client had it.
    """
    if draft.is_translation:
        _apply(draft, draft.layout.turn_rules)


def order_turns(draft: Draft) -> None:
    _apply(draft, draft.traits.turns)


def _apply(draft: Draft, names: Collection[str]) -> None:
    turns = draft.turns() if names else []
    for name, rule in RULES.items():
        if turns and name in names and (ordered := rule(draft, turns)) != turns:
            turns[:] = ordered
            draft.note(name)


def _no_developer(draft: Draft, turns: list[Json]) -> list[Json]:
    return [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in turns]


def _system_first(draft: Draft, turns: list[Json]) -> list[Json]:
    """Leaves one system turn, at the start. A later one becomes the user's, under a label.

    A later turn is not moved, so that each request still starts with the previous request, which the vendor has cached.
    """
    layout = draft.layout
    opening = [] if layout.system else list(takewhile(lambda turn: turn.get("role") in SYSTEM, turns))
    some_may_stay = draft.traits.system_turns and draft.form == "anthropic" and "system_first" not in draft.traits.turns
    ordered = list(turns)
    for at in range(len(opening), len(turns)):
        if turns[at].get("role") in SYSTEM and not (some_may_stay and _is_before_answer(turns, at)):
            ordered[at] = _as_users(layout, turns[at])
    if len(opening) > 1:
        content = joined_content(layout, *(turn.get("content") for turn in opening))
        ordered[: len(opening)] = [opening[0] | {"content": content}]
    return ordered


def _is_before_answer(turns: list[Json], at: int) -> bool:
    """Whether a system turn lies between the user's turn and the assistant's, where Anthropic allows one."""
    follows_user = at > 0 and turns[at - 1]["role"] == "user"
    return follows_user and (at + 1 == len(turns) or turns[at + 1]["role"] == "assistant")


def _no_system(draft: Draft, turns: list[Json]) -> list[Json]:
    layout = draft.layout
    for holder, key in slots(draft.body, layout.system or ""):
        if layout.system and is_content(holder[key]):
            turns = [{"role": "system", layout.content: holder[key]}, *turns]
            del draft.body[layout.system.partition(".")[0]]
    return [_as_users(layout, turn) if turn.get("role") in SYSTEM else turn for turn in turns]


def _plain_text(draft: Draft, turns: list[Json]) -> list[Json]:
    def flat(turn: Json) -> Json:
        parts = turn.get("content")
        if isinstance(parts, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            return turn | {"content": "\n\n".join(part.get("text", "") for part in parts)}
        return turn

    return [flat(turn) for turn in turns]


def _user_first(draft: Draft, turns: list[Json]) -> list[Json]:
    at = len(list(takewhile(lambda turn: turn.get("role") in SYSTEM, turns)))
    if at < len(turns) and not _is_assistants(draft.layout, turns[at]) and turns[at].get("role") != "tool":
        return turns
    return [*turns[:at], _turn(draft.layout, "user", NEUTRAL_USER), *turns[at:]]


def _is_assistants(layout: Layout, turn: Json) -> bool:
    """Whether the turn is the assistant's. In Responses, calls and reasoning count too, though they have no role."""
    return turn.get("role") == layout.assistant or str(turn.get("type")).endswith(("_call", "reasoning"))


def _single_calls(draft: Draft, turns: list[Json]) -> list[Json]:
    """Splits a turn with parallel calls into one turn for each call, each followed by its result.

    Some chat templates allow only one call in a turn.
    """
    ordered: list[Json] = []
    later: list[Json] = []  # The latest turn's calls that are still waiting for a turn of their own.
    for turn in turns:
        calls = turn.get("tool_calls")
        if turn.get("role") == "tool" and later:
            call = next((each for each in later if each.get("id") == turn.get("tool_call_id")), later[0])
            later.remove(call)
            if ordered[-1].get("role") == "tool":
                ordered.append({"role": "assistant", "content": ""})
            ordered[-1] = ordered[-1] | {"tool_calls": [call]}
        elif later:
            return turns  # A result is missing, so the history must first be made sound.
        elif isinstance(calls, list) and len(calls) > 1 and all(isinstance(call, dict) for call in calls):
            later = list(calls)
        ordered.append(turn)
    return turns if later else ordered


def _assistant_after_tool(draft: Draft, turns: list[Json]) -> list[Json]:
    layout = draft.layout
    ordered: list[Json] = []
    for turn in turns:
        if ordered and ordered[-1].get("role") == "tool" and turn.get("role") not in ("tool", "assistant"):
            ordered.append(_turn(layout, layout.assistant, NEUTRAL_ASSISTANT))
        first, *rest = _split_after_results(layout, turn)
        ordered += [first, _turn(layout, layout.assistant, NEUTRAL_ASSISTANT), *rest] if rest else [first]
    return ordered


def _results_apart(draft: Draft, turns: list[Json]) -> list[Json]:
    """Puts tool results in a turn of their own. Gemini at Vertex mistakes a mixed turn for one of the model's."""
    if draft.form != "gemini":
        return turns
    return [each for turn in turns for each in _split_after_results(draft.layout, turn)]


def _split_after_results(layout: Layout, turn: Json) -> list[Json]:
    """Splits a Gemini or Converse turn into its tool results and its other blocks, if it has both."""
    blocks = turn.get(layout.content)
    if not isinstance(blocks, list) or len(blocks) < 2:
        return [turn]
    results = [block for block in blocks if block.keys() & _RESULT_MEMBERS]
    others = [block for block in blocks if not block.keys() & _RESULT_MEMBERS]
    if not results or all("cachePoint" in block for block in others):
        return [turn]
    return [turn | {layout.content: results}, turn | {layout.content: others}]


def _alternate(draft: Draft, turns: list[Json]) -> list[Json]:
    layout = draft.layout
    ordered = turns[:1]
    for turn in turns[1:]:
        last = ordered[-1]
        role = turn.get("role")
        if role != last.get("role") or role not in ("user", layout.assistant):
            ordered.append(turn)
        elif all(name == layout.content or turn.get(name) == value for name, value in last.items()):
            content = joined_content(layout, last.get(layout.content), turn.get(layout.content))
            ordered[-1] = turn | {layout.content: content}
        elif draft.form == "responses":  # In Responses one answer may be several messages with ids, so they stay apart.
            ordered.append(turn)
        elif role == "user":  # Joining would lose members of the earlier turn, so a filler turn goes between the two.
            ordered += [_turn(layout, layout.assistant, NEUTRAL_ASSISTANT), turn]
        else:
            ordered += [_turn(layout, "user", NEUTRAL_USER), turn]
    return ordered


def _user_last(draft: Draft, turns: list[Json]) -> list[Json]:
    last = turns[-1]
    is_to_be_continued = last.get("prefix") or last.get("partial") or draft.body.get("continue_final_message")
    if last.get("role") != draft.layout.assistant or last.get("tool_calls") or is_to_be_continued:
        return turns
    return [*turns, _turn(draft.layout, "user", NEUTRAL_USER)]


def _trimmed_prefill(draft: Draft, turns: list[Json]) -> list[Json]:
    """Adds a user turn after a last assistant turn that ends in whitespace.

    The vendor refuses to continue such a turn, and trimming it would change the client's text.
    """
    content = turns[-1].get(draft.layout.content)
    text = content[-1].get("text") if content and isinstance(content, list) else content
    return _user_last(draft, turns) if text and text[-1].isspace() else turns


def _turn(layout: Layout, role: str, text: str) -> Json:
    return {"role": role, layout.content: text if layout.bare_text else [layout.text(text)]}


def _as_users(layout: Layout, turn: Json) -> Json:
    """Returns a system turn as a user turn, with its text wrapped in <system> tags."""
    content = turn.get(layout.content) or ""
    if isinstance(content, str):
        content = LATER_SYSTEM.format(content)
    else:
        content = [part | {"text": LATER_SYSTEM.format(part["text"])} if "text" in part else part for part in content]
    return turn | {"role": "user", layout.content: content}


def joined_content(layout: Layout, *contents: Any) -> str | list[Json]:
    """Joins the contents of several turns. The result is a text if all of them are, and otherwise a list of blocks."""
    if all(isinstance(content, str | None) for content in contents):
        return "\n\n".join(filter(None, contents))
    lists = ([layout.text(content)] if isinstance(content, str) else content for content in contents if content)
    return [part for parts in lists for part in parts]


# The rules run in this order.
RULES: dict[str, Callable[[Draft, list[Json]], list[Json]]] = {
    "no_developer": _no_developer,
    "system_first": _system_first,
    "no_system": _no_system,
    "plain_text": _plain_text,
    "user_first": _user_first,
    "single_calls": _single_calls,
    "assistant_after_tool": _assistant_after_tool,
    "alternate": _alternate,
    "results_apart": _results_apart,
    "user_last": _user_last,
    "trimmed_prefill": _trimmed_prefill,
}
