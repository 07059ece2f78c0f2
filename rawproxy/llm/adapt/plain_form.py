"""The last-resort repair, for a refusal whose words no rule knows: it rewrites the request in its plainest form.

The plain form has a sound history (see `sound_history.py`), turns that alternate, portable schemas (see `portable.py`),
and no empty fields. So the repair works without knowing how a vendor words its refusals.
"""

from dataclasses import replace

from rawproxy.llm.adapt import flaws, limits, members, reasoning, schemas, signatures, turns
from rawproxy.llm.adapt.draft import Draft, slots
from rawproxy.llm.adapt.own_history import mend_own_history
from rawproxy.llm.jsonio import dumps

_TURN_RULES = ("user_first", "alternate", "results_apart", "user_last")
# These rules are not applied to Responses, which accepts system turns anywhere. Turned into user turns, they would
# carry less weight with the model.
_SYSTEM_RULES = ("no_developer", "system_first")
# The members by which a request continues a history that the vendor holds.
_STORED = ("previous_response_id", "conversation", "prompt", "cachedContent", "cached_content")


def make_history_plain(draft: Draft) -> None:
    """Mends a relayed request's history, and corrects its small flaws.

    This is the first pass of `fit`, so that the other passes see the calls that will really be sent.
    """
    if "history" not in draft.traits.plain_form or draft.is_translation or _is_held_by_vendor(draft):
        return
    inner = draft.with_own_notes(draft.traits)
    flaws.make_results_text(inner)
    flaws.complete_items(inner)
    mend_own_history(inner)
    members.drop_void_members(inner)
    flaws.correct_media_types(inner)
    flaws.correct_cache_marks(inner)
    reasoning.stop_unsigned_thinking(inner)
    if draft.form == "gemini":
        signatures.add_stand_in_signatures(inner)
    _report(draft, inner, "history")


def make_rest_plain(draft: Draft) -> None:
    """Orders the turns, drops empty fields and makes schemas portable.

    It runs last, so that `plain_form` is reported only for changes that no other pass would have made.
    """
    if "history" in draft.traits.plain_form and not _is_held_by_vendor(draft):
        rules = _TURN_RULES if draft.form == "responses" else _TURN_RULES + _SYSTEM_RULES
        inner = draft.with_own_notes(replace(draft.traits, turns=rules))
        turns.order_turns(inner)
        limits.drop_void_fields(inner)
        flaws.replace_lone_surrogates(inner)
        _report(draft, inner, "history")
    if "schemas" in draft.traits.plain_form:
        inner = draft.with_own_notes(replace(draft.traits, schemas=("portable",)))
        _drop_repeated_tools(inner)
        schemas.make_portable(inner)
        _report(draft, inner, "schemas")


def _drop_repeated_tools(draft: Draft) -> None:
    """Drops exact repeats of a tool, which a client gets from two MCP servers, or from one that is loaded twice."""
    for holder, key in slots(draft.body, "tools tools.*.functionDeclarations"):
        if isinstance(holder[key], list):
            unique = list({dumps(tool): tool for tool in holder[key]}.values())
            if len(unique) < len(holder[key]):
                holder[key] = unique
                draft.note("repeated_tools")


def _report(draft: Draft, inner: Draft, part: str) -> None:
    """Reports any changes to `inner` as the one adaptation `plain_form`, and adds `part` to `made_plain`."""
    if inner.adapted:
        draft.note("plain_form")
        draft.written.made_plain.add(part)


def _is_held_by_vendor(draft: Draft) -> bool:
    """Whether the request continues a history that the vendor stores.

    Such a history must not be mended, since a call that seems to be missing may be in the stored part.
    """
    if any(map(draft.body.get, _STORED)):
        return True
    items = draft.each("input.*") if draft.form == "responses" else []
    return any(item.get("type") == "item_reference" or not item.keys() & {"type", "role"} for item in items)
