"""The few changes to a request that is in its target's own dialect. Its other members are sent on unparsed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rawproxy.llm.adapt.own_state import remove_own_state
from rawproxy.llm.adapt.rules import repaired
from rawproxy.llm.adapt.server_tools import without_tools
from rawproxy.llm.errors.failure import Repair
from rawproxy.llm.formats.chat.read_request import refuse_extra_output
from rawproxy.llm.jsonio import dig
from rawproxy.llm.node import JsonNode, Members, peek
from rawproxy.llm.profile import Profile
from rawproxy.llm.traits import Traits

MANY_REPAIRS = 3


def for_target(fields: Members, form: str, profile: Profile, model: str, drop: frozenset[str], marked: bool) -> Members:
    """Returns a copy of `fields` with the target's model, and without the tools that the route drops.

    If `marked`, the body may hold ids or signatures that we made, and those are removed too.
    """
    fields = without_tools(fields, drop) | {"model": model}
    if form == "gemini":
        del fields["model"]  # Gemini takes the model in the URL.
    if marked:
        remove_own_state(fields, form, replace(profile, traits=profile.models.traits(model)))
    return fields


def has_other_tools(fields: Members) -> bool:
    """Whether a request has tools that are not plain functions. Only a translation keeps track of their calls."""
    tools = peek(fields, "tools").value
    return isinstance(tools, list) and any(dig(tool, ("type",)) not in (None, "function") for tool in tools)


def refuse_what_text_cannot_answer(fields: Members) -> None:
    """Refuses a request for more than text, such as tool calls, since the custom dialect brings back only text."""
    refuse_extra_output(JsonNode({name: peek(fields, name).value for name in fields if name != "messages"}))
    tools = peek(fields, "tools")
    if tools.value:
        raise tools.bad("the custom dialect cannot carry tool calls back")


def traits_to_fit(
    fields: Members, profile: Profile, model: str, repairs: Sequence[Repair], is_relayed: bool
) -> Traits | None:
    """Returns the traits that a relayed request is fitted to. It is nearly always None, which means no fitting.

    `is_relayed` is False if the request is in the vendor's form, but we write the client's answer ourselves.
    """
    if is_relayed and not repairs and "max_completion_tokens" not in fields:
        return None
    known = profile.models.traits(model)
    applied: dict[str, Any] = {}
    # Some vendors silently ignore `max_completion_tokens`. No refusal would prompt a repair, so the field is renamed to
    # `max_tokens` from the start.
    if known.ignores_max_completion_tokens:
        applied["max_completion_tokens"] = False
    if not is_relayed and known.think_tags:
        applied["think_tags"] = True
    if not is_relayed and known.reasoning_content == "require" and peek(fields, "tools").value:
        applied["reasoning_content"] = "require"
    if len(repairs) >= MANY_REPAIRS:
        # Vendors name one refused field at a time, and a request may have more such fields than it has attempts. So
        # after a few repairs, every field that the model is known to refuse is removed at once.
        names = "max_completion_tokens", "refuses", "refuses_while_reasoning", "reasons_by_default"
        applied = {name: getattr(known, name) for name in names} | applied
    return repaired(Traits(**applied), repairs) if applied or repairs else None
